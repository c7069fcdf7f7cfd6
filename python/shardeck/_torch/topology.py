"""How many data-parallel ranks there are, and which one this process is."""

import math
from typing import Any, cast

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardeck._base import Shard, checks, show
from shardeck._implicit import Hosted, call_site, check_alone, dealer_of
from shardeck._torch.held_group import HeldGroup, given_group
from shardeck._torch.meshes import check_data_parallel, check_no_model_parallelism, with_peers


def default_group() -> tuple[int, int] | None:
    """The default process group's size and this process's rank, if there is one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size(), dist.get_rank()
    return None


class Topology:
    """Resolved at first use, since scripts often build samplers before the process group."""

    #: The default group under which a host's topology was adopted, and for which it holds.
    _adopted_in: tuple[int, int] | None = None

    def __init__(self, num_replicas: int | None, rank: int | None, group: Any) -> None:
        if group is not None and (num_replicas is not None or rank is not None):
            raise ValueError(
                "pass either group, or num_replicas and rank, not both: "
                f"got num_replicas={show(num_replicas)}, rank={show(rank)} and a group"
            )
        if num_replicas is not None:
            num_replicas = checks.integer("num_replicas", num_replicas, 1)
        if rank is not None:
            rank = checks.whole("rank", rank)
            _check_rank(rank, num_replicas or checks.MAX_SIZE)
        self.num_replicas, self.rank = num_replicas, rank
        self.group: HeldGroup | None = None
        self._fixed: tuple[int, int] | None = None
        self.built_at = () if default_group() is None else call_site()
        if (group := given_group(group)) is not None:
            self._fixed = _place_in(group)
            check_data_parallel(group)
            self.group, self._sharers = HeldGroup(group), with_peers(group)
        elif num_replicas == 1 or (num_replicas is not None and rank is not None):
            self._fixed = (num_replicas, rank or 0)
        elif default_group() is not None:
            self._from_default_group()  # for a prompt error
        self._used: tuple[int, int] | None = None
        self._adopted: tuple[int, int] | None = None

    def resolve(self) -> Shard:
        if self._adopted is not None and default_group() not in (None, self._adopted_in):
            self._adopted = None
        if known := self._fixed or self._adopted:
            return Shard(*known)
        if self._used is None:
            self._used = self._from_default_group()
        elif default_group() is not None and (now := self._from_default_group()) != self._used:
            raise RuntimeError(
                f"the topology changed from {_words(self._used)} to {_words(now)} after this "
                "sampler was first used: call init_process_group before using it, len() included"
            )
        return Shard(*self._used)

    def _from_default_group(self) -> tuple[int, int]:
        if (world := default_group()) is None:
            check_alone()
        size, rank = world or (1, 0)
        if self.num_replicas not in (None, size):
            raise ValueError(
                f"num_replicas={self.num_replicas} is not the number of processes, {size}, "
                "so this process's rank is unknown: pass rank too, or group"
            )
        rank = rank if self.rank is None else self.rank
        _check_rank(rank, size)
        return size, rank

    @property
    def _is_chosen(self) -> bool:
        return (self._fixed, self.num_replicas, self.rank) != (None, None, None)

    def alone(self) -> Shard:
        if default_group() is None:  # Otherwise the other processes would not agree afterwards.
            self.adopt(1, 0, is_binding=False)
        return self.resolve() if self._is_chosen else Shard(1, 0)

    def adopt(self, replicas: int, rank: int, *, is_binding: bool) -> None:
        """Takes a framework's data-parallel topology, unless the user chose one.

        `is_binding` says that processes of equal rank are model-parallel peers, which need equal
        batches whatever the user chose.
        """
        if not self._is_chosen:
            self._adopted, self._adopted_in = (replicas, rank), default_group()
        elif (
            is_binding
            and self.has_peers(replicas)
            and (own := self.resolve()) not in ((1, 0), (replicas, rank))
        ):
            raise ValueError(
                f"the sampler is {_words(own)}, but this process is data-parallel "
                f"{_words((replicas, rank))}, so model-parallel peers would get different batches: "
                "leave out num_replicas, rank and group"
            )

    def has_peers(self, replicas: int) -> bool:
        return replicas < (default_group() or (1, 0))[0]

    def check_has_no_peers(self, replicas: int) -> None:
        """Raises if every process has a share of its own by default, and some hold one model."""
        if not self._is_chosen and not self.has_peers(replicas):
            check_no_model_parallelism(is_hosted=self._adopted is not None)

    def sharers(self, replicas: int) -> object:
        """Names the processes that must read the same order. None if this one reads by itself."""
        if self.group is not None:
            return self._sharers
        return "all" if replicas > 1 or self._adopted is not None else None

    def process_groups(self) -> list[Any]:
        """Groups that, gathered over in turn, reach a holder of every shard."""
        if self.group is not None:
            return self.group.process_groups()
        return [] if self._fixed == (1, 0) else process_groups(None)


def topology_of(hosted: Hosted) -> Topology:
    return cast(Topology, dealer_of(hosted).run.topology)


def process_groups(group: Any) -> list[Any]:
    """Groups that, gathered over in turn, reach all of a group or mesh; by default, of the job."""
    if group is None:
        return [] if default_group() is None else [dist.group.WORLD]
    if not isinstance(group, DeviceMesh):
        _place_in(group)
    return HeldGroup(group).process_groups()


def _words(topology: tuple[int, int]) -> str:
    return f"rank {topology[1]} of {topology[0]}"


def _check_rank(rank: int, replicas: int) -> None:
    if not 0 <= rank < replicas:
        raise ValueError(
            f"Invalid rank {show(rank)}, rank should be in the interval [0, {replicas - 1}]"
        )


def _place_in(group: Any) -> tuple[int, int]:
    if isinstance(group, dist.ProcessGroup):
        return group.size(), group.rank()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not a member of group")
    if not isinstance(group, DeviceMesh):
        raise TypeError(f"group must be a ProcessGroup or a DeviceMesh, got {show(group)}")
    coordinate = group.get_coordinate()
    if coordinate is None:
        raise ValueError(f"this process is not a member of group, {show(group)}")
    rank = sum(at * math.prod(group.shape[dim + 1 :]) for dim, at in enumerate(coordinate))
    return math.prod(group.shape), rank
