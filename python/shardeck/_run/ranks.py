"""How many data-parallel ranks there are, and which one this process is."""

import math
import os
import pickle
import sys
import weakref
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardeck._base import Shard, checks, show
from shardeck._run import meshes
from shardeck._run.passes import Site

_ALONE = Shard(1, 0)


_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
# Each counts the processes of one launch: by torchrun, srun, Open MPI, MPICH or Intel MPI, MVAPICH,
# jsrun, Flux and Horovod.
_SIZES = (
    *("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    *("MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE", "FLUX_JOB_SIZE", "HOROVOD_SIZE"),
)


def _check_alone() -> None:
    """Raises if a process that is about to read everything was launched among others."""
    advice = "call init_process_group first"
    if any(package in sys.modules for package in _LIGHTNING):
        if {"NODE_RANK", "LOCAL_RANK"} <= os.environ.keys() and "RANK" not in os.environ:
            # Lightning's launcher reruns the script, which must go as it did in the first process.
            # That one was alone until `fit`, and the Trainer will give both their topology.
            return
        advice += " (under Lightning, wait until setup() or fabric.launch())"
    # A batch script has SLURM_NTASKS too, but it is always task 0.
    names = (*_SIZES, "SLURM_NTASKS") if os.environ.get("SLURM_PROCID", "0") != "0" else _SIZES
    for name in names:
        if (size := os.environ.get(name, "").strip()) not in ("", "0", "1"):
            raise RuntimeError(
                f"{name} is {size} but there is no process group, so every rank would read the "
                f"same data: {advice}, or pass num_replicas and rank. If the processes are "
                "separate runs, pass num_replicas=1"
            )


def default_group() -> Shard | None:
    """The default process group's size and this process's rank, if there is one."""
    is_there = dist.is_available() and dist.is_initialized()
    return Shard(dist.get_world_size(), dist.get_rank()) if is_there else None


def own_process() -> int:
    return (default_group() or _ALONE).rank


class Topology:
    """Resolved at first use, since scripts often build samplers before the process group."""

    group: "HeldGroup | None" = None
    #: The lines that built its sampler, if there was a process group then.
    built_at: Site = ()
    _fixed: Shard | None = None
    _used: Shard | None = None
    _adopted: Shard | None = None
    #: The default group under which a host's topology was adopted, and for which it holds.
    _adopted_in: Shard | None = None

    def __init__(self, num_replicas: int | None, rank: int | None, group: Any) -> None:
        if group is not None and (num_replicas is not None or rank is not None):
            raise ValueError(
                "pass either group, or num_replicas and rank, not both: "
                f"got num_replicas={show(num_replicas)}, rank={show(rank)} and a group"
            )
        if num_replicas is not None:
            num_replicas = checks.integer("num_replicas", num_replicas, 1)
        if rank is not None:
            rank = _shard(num_replicas or checks.MAX_SIZE, checks.whole("rank", rank)).rank
        self.num_replicas, self.rank = num_replicas, rank
        self._is_chosen = any(given is not None for given in (num_replicas, rank, group))
        if group is not None:
            self._fixed = _place_in(group := given_group(group))
            meshes.check_data_parallel(group)
            self.group, self._sharers = HeldGroup(group), meshes.with_peers(group)
        elif num_replicas == 1 or (num_replicas is not None and rank is not None):
            self._fixed = Shard(num_replicas, rank or 0)
        elif default_group() is not None:
            self._from_default_group()  # for a prompt error

    def resolve(self) -> Shard:
        if self._adopted is not None and default_group() not in (None, self._adopted_in):
            self._adopted = None
        if known := self._fixed or self._adopted:
            return known
        if self._used is None:
            self._used = self._from_default_group()
        elif default_group() is not None and (now := self._from_default_group()) != self._used:
            raise RuntimeError(
                f"the topology changed from {_words(self._used)} to {_words(now)} after this "
                "sampler was first used: call init_process_group before using it, len() included"
            )
        return self._used

    def _from_default_group(self) -> Shard:
        if (world := default_group()) is None:
            _check_alone()
        size, rank = world or _ALONE
        if self.num_replicas not in (None, size):
            raise ValueError(
                f"num_replicas={self.num_replicas} is not the number of processes, {size}, "
                "so this process's rank is unknown: pass rank too, or group"
            )
        return _shard(size, rank if self.rank is None else self.rank)

    def alone(self) -> Shard:
        """For one pass under a host that has only this process, unless the user chose."""
        if default_group() is None:  # Otherwise the other processes would not agree afterwards.
            self.adopt(1, 0, is_binding=False)
        return self.resolve() if self._is_chosen else _ALONE

    def adopt(self, replicas: int, rank: int, *, is_binding: bool) -> None:
        """Takes a framework's data-parallel topology, unless the user chose one.

        `is_binding` says that processes of equal rank are model-parallel peers, which need equal
        batches whatever the user chose.
        """
        theirs = Shard(replicas, rank)
        if not self._is_chosen:
            self._adopted, self._adopted_in = theirs, default_group()
        elif is_binding and self.has_peers(replicas) and self.resolve() not in (_ALONE, theirs):
            raise ValueError(
                f"the sampler is {_words(self.resolve())}, but this process is data-parallel "
                f"{_words(theirs)}, so model-parallel peers would get different batches: "
                "leave out num_replicas, rank and group"
            )

    def has_peers(self, replicas: int) -> bool:
        """Whether several processes share each of so many data-parallel ranks."""
        return replicas < (default_group() or _ALONE).replicas

    def check_has_no_peers(self, replicas: int) -> None:
        """Raises if every process has a share of its own by default, and some hold one model."""
        if not self._is_chosen and not self.has_peers(replicas):
            meshes.check_no_model_parallelism(is_hosted=self._adopted is not None)

    def sharers(self, replicas: int) -> object:
        """Names the processes that must read the same order. None if this one reads by itself."""
        if self.group is not None:
            return self._sharers
        return "all" if replicas > 1 or self._adopted is not None else None

    def process_groups(self) -> list[Any]:
        """Groups that, gathered over in turn, reach a holder of every shard."""
        if self.group is not None:
            return self.group.process_groups()
        return [] if self._fixed == _ALONE else process_groups(None)


class HeldGroup:
    """A ProcessGroup or DeviceMesh, for as long as torch.distributed keeps its process groups.

    It does not keep them alive. gloo's threads end only when the last reference to their group
    goes, and one that is still running as Python shuts down can abort the process.
    """

    def __init__(self, group: Any) -> None:
        # Nothing holds a slice such as mesh["dp"], so it is rebuilt on demand. A plain mesh's
        # pickle only names its groups.
        self._given, self._pickled_mesh = weakref.ref(group), b""
        if type(group) is DeviceMesh and meshes.has_groups(group):
            with suppress(Exception):  # The user may have hung anything on it.
                self._pickled_mesh = pickle.dumps(group)
        is_opaque = isinstance(group, DeviceMesh) and not self._pickled_mesh
        is_torchs = not is_opaque and set(process_groups(group)) <= set(meshes.live_groups())
        self._parts = list(map(weakref.ref, process_groups(group))) if is_torchs else []
        # What was built by hand or by another library may have no other holder.
        self._kept = None if is_torchs else group

    def process_groups(self) -> list[Any]:
        if self._kept is not None:
            return process_groups(self._kept)
        parts = [part() for part in self._parts]
        if not all(part in meshes.live_groups() for part in parts):
            raise RuntimeError(
                "the process group that was given as group has been destroyed: use it before "
                "destroy_process_group(), or build a new sampler and loader with a new group"
            )
        return parts

    def get(self) -> Any:
        """What was given, or an equal mesh."""
        if (group := self._given()) is not None:
            return group
        self.process_groups()  # since a later group may have taken a destroyed one's name
        return pickle.loads(self._pickled_mesh)

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group cannot leave its process, so this arrives as None.
        return given_group, (None,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HeldGroup":
        return self


def given_group(group: Any) -> Any:
    """The user's own object, if `group` holds one."""
    return group.get() if isinstance(group, HeldGroup) else group


def process_groups(group: Any) -> list[Any]:
    """Groups that, gathered over in turn, reach all of a group or mesh; by default, of the job."""
    if group is None:
        return [] if default_group() is None else [dist.group.WORLD]
    if isinstance(group, DeviceMesh):
        return list(group.get_all_groups())
    _place_in(group)  # raises unless it is a group of this process's
    return [group]


def _words(shard: Shard) -> str:
    return f"rank {shard.rank} of {shard.replicas}"


def _shard(replicas: int, rank: int) -> Shard:
    if not 0 <= rank < replicas:
        raise ValueError(
            f"Invalid rank {show(rank)}, rank should be in the interval [0, {replicas - 1}]"
        )
    return Shard(replicas, rank)


def _place_in(group: Any) -> Shard:
    if isinstance(group, dist.ProcessGroup):
        return Shard(group.size(), group.rank())
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not a member of group")
    if not isinstance(group, DeviceMesh):
        raise TypeError(f"group must be a ProcessGroup or a DeviceMesh, got {show(group)}")
    if (coordinate := group.get_coordinate()) is None:
        raise ValueError(f"this process is not a member of group, {show(group)}")
    rank = sum(at * math.prod(group.shape[dim + 1 :]) for dim, at in enumerate(coordinate))
    return Shard(math.prod(group.shape), rank)
