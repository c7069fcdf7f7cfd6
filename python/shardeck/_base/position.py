"""Where a run stands in its order."""

from typing import NamedTuple


class Bookmark(NamedTuple):
    """What windowed batches need, beside a position, to resume without recounting the epoch."""

    window: int
    first_batch: int
    end: int  # where `steps_per_epoch` ends this epoch, or 0
    digest: int  # of the window's lengths, which decide what its earlier batches held


class Position(NamedTuple):
    """A position in the order of one epoch."""

    epoch: int
    #: How far into the epoch. Saved state calls it the position.
    offset: int = 0
    finished: bool = False
    bookmark: Bookmark | None = None
    #: What an offset other than 0 counts.
    unit: str = "samples"
    #: In a scheduled run, how many of those belong to an update that is not over.
    into_update: int = 0
