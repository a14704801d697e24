"""How the running command was invoked, for its report. It does not import PyTorch."""

from contextvars import ContextVar

#: The command line that is being run, for its report to repeat.
COMMAND: ContextVar[str] = ContextVar("command", default="")
#: The options of that command that came from a `pyproject.toml`, and that file, in words.
FROM_PROJECT: ContextVar[str] = ContextVar("from_project", default="")
