"""What the command line and the jobs both need to know, without importing PyTorch."""

from contextvars import ContextVar

#: The command line that is being run, for its report to repeat.
COMMAND: ContextVar[str] = ContextVar("command", default="")
#: Inside `--out`, where a run is put together. A finished run has none.
STAGE = ".feint-partial"
