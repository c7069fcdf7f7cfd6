"""What a loader and a corpus that is read by ranges tell each other."""

from contextvars import ContextVar
from typing import Protocol

from shardeck import _core


class ReadError(OSError):
    """Storage gave no bytes. It may give them later, so a loader keeps the batch."""


class FileMissing(ReadError, FileNotFoundError):
    pass


class ReadRefused(ReadError, PermissionError):
    pass


class StoreUnreachable(ReadError, ConnectionError):
    pass


class Ticket(Protocol):
    """Keeps reads that were started early, and their bytes. Dropping it cancels them."""

    @property
    def is_ready(self) -> bool:
        """Whether all of them have ended."""

    @property
    def was_used(self) -> bool:
        """Whether anybody else, such as a fill, has asked for one of its sequences."""


#: Where the reads that this thread starts are counted.
COUNTED: ContextVar[_core.ReadCounts | None] = ContextVar("counted", default=None)
