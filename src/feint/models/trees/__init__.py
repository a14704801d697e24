"""Tree ensembles from any library, in one form."""


class Unreadable(Exception):
    """Trees that cannot be read exactly. Its text follows "because", and names the fix."""
