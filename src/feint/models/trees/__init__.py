"""Tree ensembles from any library, in one form."""
