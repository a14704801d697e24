"""What the command line and the jobs both need to know, without importing PyTorch."""

from contextvars import ContextVar

#: The command line that is being run, for its report to repeat.
COMMAND: ContextVar[str] = ContextVar("command", default="")
#: The options of that command that came from a `pyproject.toml`, and that file, in words.
FROM_PROJECT: ContextVar[str] = ContextVar("from_project", default="")
