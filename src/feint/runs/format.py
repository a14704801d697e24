"""The format of run folders. Each has its rule for the verdict, and all can be read."""

#: The one that this Feint writes.
FORMAT = 2
