"""Defines `StageError`, the base of every exception that stages raise on purpose."""

from collections.abc import Sequence

from quantcal_api.outcome import Cause, Failure


class StageError(Exception):
    """The message says what is wrong, where, and what to do. The cause decides the exit code."""

    def __init__(self, cause: Cause, message: str) -> None:
        # Both go into `args`, so that the error survives the trip from a Ray actor.
        super().__init__(cause, message)
        self.cause = cause
        self.message = message
        self.progressed: bool | None = None
        """Whether the stage stored any work before it failed. Only stages on Ray set it."""

    @property
    def failure(self) -> Failure:
        return Failure(cause=self.cause, message=self.message)

    def __str__(self) -> str:
        return self.message


def and_more(names: Sequence[str]) -> str:
    """Shortens a list of names for a message, as in `a and 3 more`."""
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
