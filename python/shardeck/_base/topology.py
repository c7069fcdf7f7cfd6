"""A process's place among the data-parallel ranks, as the layers without torch see it."""

from typing import NamedTuple, Protocol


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
