"""Whether a `group` is the data-parallel ranks, and nothing else.

A dimension's name is all that says what it is for. But a flattened dimension may hide a
model-parallel one under any name, so it is judged by the ranks that it shares with the others.
"""

import gc
import math
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh

_MODEL_WORDS = {
    *("tp", "cp", "sp", "pp", "mp", "tensor", "context", "sequence", "seq", "pipeline", "pipe"),
    *("model", "ulysses"),
}
_DATA_WORDS = {"dp", "ddp", "data", "batch", "replicate", "replica", "replicas"}
# Weights are also sharded, and experts spread, across ranks that need equal batches.
_SHARD_WORDS = {"fsdp", "hsdp", "shard"}
_EITHER_WORDS = {*_SHARD_WORDS, "ep", "expert"}
# DeepSpeed's Ulysses takes a batch of its own from each of these ranks.
_ULYSSES_WORDS = {"sp", "sequence", "ulysses"}
_INSIST = "If that is meant, pass num_replicas and rank instead"


class _Dimension(NamedTuple):
    name: str
    #: The ranks along it, through this process.
    ranks: frozenset[int]

    def says(self, words: set[str]) -> bool:
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", self.name)
        return not words.isdisjoint(re.findall("[a-z]+", spaced.lower()))

    @property
    def is_model_parallel(self) -> bool:
        is_mixed = self.says(_DATA_WORDS | _EITHER_WORDS)
        return len(self.ranks) > 1 and self.says(_MODEL_WORDS) and not is_mixed


def check_data_parallel(group: Any) -> None:
    """Refuses a mesh or process group that holds model-parallel peers, or too few ranks."""
    if type(group) is DeviceMesh:
        root, own = _root_of(group), list(_dimensions(group))
        _check_ranks(frozenset(group.mesh.flatten().tolist()), root, own)
        in_root = list(_dimensions(root))
        _refuse(d for d in own if d in in_root and len(d.ranks) > 1 and d.says(_MODEL_WORDS))
    elif isinstance(group, DeviceMesh):  # Another library's may have no ranks to show.
        sizes = zip(group.mesh_dim_names or (), group.shape, strict=False)
        own = [_Dimension(name, frozenset(range(size))) for name, size in sizes]
        _refuse(d for d in own if d.is_model_parallel)
    elif group in live_groups():  # and was not built by hand
        whole, is_job = _dimension_of(group), group is dist.group.WORLD
        _refuse(_crossing(whole.ranks, [whole]))
        meshes = [mesh for mesh in _live_meshes() if is_job or group in mesh.get_all_groups()]
        for root in {id(root): root for root in map(_root_of, meshes)}.values():
            _check_ranks(whole.ranks, root, [])
        if whole.says(_MODEL_WORDS) and not meshes:  # as Megatron's DATA_PARALLEL_GROUP_WITH_CP
            _refuse(_crossing(whole.ranks, map(_dimension_of, live_groups())))


def _check_ranks(ranks: frozenset[int], root: DeviceMesh, own: list[_Dimension]) -> None:
    roots = list(_dimensions(root))
    # Other views of one root, such as torchtitan's, describe the same job.
    views = [d for view in _live_meshes() if _root_of(view) is root for d in _dimensions(view)]
    _refuse(_crossing(ranks, own + roots + views))
    for left_out in (d for d in roots if not d.ranks <= ranks and not d.says(_MODEL_WORDS)):
        shards_data = left_out.says(_SHARD_WORDS) and not _crossing(left_out.ranks, views)
        if shards_data or left_out.says(_DATA_WORDS):
            raise ValueError(
                f"group leaves out the data-parallel dimension {left_out.name!r}, so the ranks "
                f"along it would read the same data: include it. {_INSIST}"
            )


def _crossing(ranks: frozenset[int], dimensions: Iterable[_Dimension]) -> list[_Dimension]:
    """The model-parallel dimensions that run through several of these ranks."""
    return [d for d in dimensions if d.is_model_parallel and len(d.ranks & ranks) > 1]


def _refuse(included: Iterable[_Dimension]) -> None:
    for dimension in included:
        raise ValueError(
            f"group includes the model-parallel dimension {dimension.name!r}, whose ranks need "
            "equal batches: slice the mesh to its data-parallel dimensions, as in mesh['dp']. "
            + _INSIST
        )


def check_no_model_parallelism(*, is_hosted: bool) -> None:
    """For a sampler that has no `group`, and so would give every process other batches."""
    if _model_parallel_in_job(is_hosted):
        gc.collect()  # It may be left from an earlier model.
        for dimension in _model_parallel_in_job(is_hosted):
            raise ValueError(
                f"this job has the model-parallel dimension {dimension.name!r}, whose ranks need "
                "equal batches: pass the data-parallel ranks as group, such as mesh['dp'] or "
                "DeepSpeed's engine.mpu.get_data_parallel_group(). If every process should get "
                "other batches, pass num_replicas and rank"
            )


def _model_parallel_in_job(is_hosted: bool) -> list[_Dimension]:
    """Among the dimensions of meshes, of Megatron's groups, and of DeepSpeed's pipelines."""
    found = [dimension for mesh in _live_meshes() for dimension in _dimensions(mesh)]
    found += [_dimension_of(each) for each in live_groups() if each.group_desc.isupper()]
    if deepspeed := sys.modules.get("deepspeed.runtime.pipe.topology"):
        grids = _instances(deepspeed.PipelineParallelGrid)
        found += [_Dimension("pipeline", frozenset(grid.pp_group)) for grid in grids]
    return [d for d in found if d.is_model_parallel and not (is_hosted and d.says(_ULYSSES_WORDS))]


def with_peers(group: Any) -> list[int] | None:
    """The ranks of a group and their model-parallel peers, as far as they are known."""
    if type(group) is not DeviceMesh:
        return dist.get_process_group_ranks(group) if group in live_groups() else None
    root, ranks = _root_of(group), set(group.mesh.flatten().tolist())
    axes = [at for at, d in enumerate(_dimensions(root)) if d.is_model_parallel]
    size = math.prod(root.shape[at] for at in axes)
    models = root.mesh.movedim(axes, list(range(len(axes)))).reshape(size, -1).T.tolist()
    return sorted(rank for peers in models if not ranks.isdisjoint(peers) for rank in peers)


def live_groups() -> Iterable[Any]:
    """Those that torch.distributed has made, and has not yet destroyed."""
    return dist.distributed_c10d._world.pg_map  # noqa: SLF001 (no public list of them)


def _dimension_of(group: Any) -> _Dimension:
    name = group.group_desc.removeprefix("mesh_")
    return _Dimension(name, frozenset(dist.get_process_group_ranks(group)))


def _dimensions(mesh: DeviceMesh) -> Iterator[_Dimension]:
    if (coordinate := mesh.get_coordinate()) is None:
        return
    ranks = mesh.mesh
    for axis, name in enumerate(mesh.mesh_dim_names or ()):
        line = tuple(slice(None) if other == axis else at for other, at in enumerate(coordinate))
        yield _Dimension(name, frozenset(ranks[line].tolist()))


def _root_of(mesh: DeviceMesh) -> DeviceMesh:
    try:
        return mesh._get_root_mesh()  # noqa: SLF001 (a slice has no public way back)
    except AttributeError:  # older torch
        root: DeviceMesh = vars(device_mesh)["_mesh_resources"].get_root_mesh(mesh)
        return root


def _live_meshes() -> list[DeviceMesh]:
    """Neither a root nor a process group knows the meshes made from it, but the collector does."""
    return [mesh for mesh in _instances(DeviceMesh) if has_groups(mesh)]


def _instances(cls: type) -> list[Any]:
    return [found for found in gc.get_referrers(cls) if type(found) is cls]


def has_groups(mesh: DeviceMesh) -> bool:
    """Not if it is half built, leaves this process out, or has outlived its process group."""
    try:
        return mesh.get_coordinate() is not None and bool(mesh.get_all_groups())
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
