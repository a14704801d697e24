"""The command line that is being run, for its report to repeat."""

from contextvars import ContextVar

COMMAND: ContextVar[str] = ContextVar("command", default="")
