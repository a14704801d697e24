"""The format of run folders. Each format has its own rule for the verdict; all can be read."""

from typing import Final

#: The format that this Feint writes.
FORMAT: Final = 2
#: Inside `--out`, where a run is put together. A finished run has none.
STAGE = ".feint-partial"
