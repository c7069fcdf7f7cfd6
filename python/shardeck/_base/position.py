"""Where a run stands in its order, and a process among its ranks."""

from typing import NamedTuple, Protocol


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


class Shard(NamedTuple):
    replicas: int
    rank: int


class Topology(Protocol):
    def resolve(self) -> Shard: ...

    def adopt(self, replicas: int, rank: int, *, is_binding: bool) -> None:
        """Takes the job's data-parallel topology from a host, unless the user chose one."""

    def alone(self) -> Shard:
        """For one pass under a host that has only this process, unless the user chose."""

    def has_peers(self, replicas: int) -> bool:
        """Whether several processes share each of so many data-parallel ranks."""
