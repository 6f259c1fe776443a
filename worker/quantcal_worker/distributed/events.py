"""Defines the events that the actor pool reports about each rank. They do not depend on Ray."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankFailure:
    reason: str
    cannot_start: bool = False
    """The rank itself raised an error at its start, with all its nodes alive, and would again."""
    out_of_memory: bool = False
    """The node ran out of main memory, as opposed to GPU memory."""


@dataclass(frozen=True)
class RankEvent:
    """A rank has started, has finished what it was last sent, or has failed."""

    rank: int
    failure: RankFailure | None = None


@dataclass(frozen=True)
class UnitProgress:
    """A rank has run this many tokens of its unit, and is still running it."""

    rank: int
    tokens: int
