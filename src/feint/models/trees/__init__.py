"""Tree ensembles from any library, in one form."""


class Unreadable(Exception):
    """Trees that cannot be read exactly. Its text follows "because", and names the fix."""


#: Why trees that give several labels at once are `Unreadable`.
SEVERAL_LABELS = "they give several labels at once; audit a classifier for each label in turn"
