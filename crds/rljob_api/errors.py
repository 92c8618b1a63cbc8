"""How a command ends."""

from enum import IntEnum


class ExitCode(IntEnum):
    """The exit code of an `rljob` command, by which the operator decides whether to retry."""

    DONE = 0
    CRASHED = 1
    USER_ERROR = 2  # never retried
    INTERRUPTED = 75  # safe to resume


class UserError(Exception):
    """The user's mistake. The message names the field or row, the value and the remedy."""
