"""The format of run folders. Each has its rule for the verdict, and all can be read."""

#: The one that this Feint writes.
FORMAT = 2
#: Inside `--out`, where a run is put together. A finished run has none.
STAGE = ".feint-partial"
