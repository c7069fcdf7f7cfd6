"""Whether a `group` is the data-parallel ranks, and nothing else.

A dimension's name is all that says what it is for. But a flattened dimension may hide a
model-parallel one under any name, so it is judged by the ranks that it shares with the others.
"""

import gc
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh

from shardeck._base.checks import warn

_MODEL_WORDS = {
    *("tp", "cp", "sp", "pp", "mp", "tensor", "context", "sequence", "seq", "pipeline", "pipe"),
    *("model", "ulysses"),
}
_DATA_WORDS = {"dp", "ddp", "data", "batch", "replicate", "replica", "replicas"}
# Weights are also sharded, and experts spread, across ranks that need equal batches.
_EITHER_WORDS = {"fsdp", "hsdp", "shard", "ep", "expert"}
_SLICE = "slice the mesh to its data-parallel dimensions, as in mesh['dp']"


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

    @property
    def is_data_parallel(self) -> bool:
        return self.says(_DATA_WORDS) and not self.says(_MODEL_WORDS)


def check_data_parallel(group: Any) -> None:
    """Refuses a mesh or process group that holds model-parallel peers, or warns if it may."""
    if type(group) is DeviceMesh:
        _check_mesh(group)
    elif isinstance(group, DeviceMesh):  # Another library's may have no ranks to show.
        for name, size in zip(group.mesh_dim_names or (), group.shape, strict=False):
            own = _Dimension(name, frozenset(range(size)))
            _report(_peers_in(own.ranks, [own]), is_certain=True)
    elif group in live_process_groups():  # and was not built by hand
        _check_process_group(group)


def _check_mesh(mesh: DeviceMesh) -> None:
    root, ranks = _root_of(mesh), frozenset(mesh.mesh.flatten().tolist())
    own, roots = list(_dimensions(mesh)), list(_dimensions(root))
    _report(_peers_in(ranks, own + roots), is_certain=True)
    # Other views of one root, such as torchtitan's, usually describe the same job. But a group
    # that calls itself data-parallel may serve another model than they do.
    views = [d for view in _live_meshes() if _root_of(view) is root for d in _dimensions(view)]
    is_plain = all(dimension.is_data_parallel for dimension in own)
    _report(_peers_in(ranks, views), is_certain=not is_plain)
    mixed = (d for d in own if d in roots and len(d.ranks) > 1 and d.says(_MODEL_WORDS))
    _report(next(mixed, None), is_certain=False)
    for left_out in (d for d in roots if d.is_data_parallel and not d.ranks <= ranks):
        warn(
            f"group leaves out the data-parallel dimension {left_out.name!r}, so the ranks along "
            "it read the same data: include it, or pass num_replicas and rank if that is meant"
        )


def _check_process_group(group: Any) -> None:
    own = _dimension_of(group)
    _report(_peers_in(own.ranks, [own]), is_certain=True)
    for mesh in _live_meshes():
        if mesh.mesh.numel() == len(own.ranks) and mesh.ndim == 1 and mesh.get_group() is group:
            if group is not dist.group.WORLD:
                return _check_mesh(mesh)
            # Every mesh that spans the job shares the default group, so it may be any of theirs.
            _report(_peers_in(own.ranks, _dimensions(_root_of(mesh))), is_certain=False)
    if own.says(_MODEL_WORDS):  # such as Megatron's DATA_PARALLEL_GROUP_WITH_CP
        _report(_peers_in(own.ranks, map(_dimension_of, live_process_groups())), is_certain=True)


def live_process_groups() -> Iterable[Any]:
    """Those that torch.distributed has made, and has not yet destroyed."""
    return dist.distributed_c10d._world.pg_map  # noqa: SLF001 (no public list of them)


def _peers_in(ranks: frozenset[int], dimensions: Iterable[_Dimension]) -> _Dimension | None:
    return next((d for d in dimensions if d.is_model_parallel and len(d.ranks & ranks) > 1), None)


def _report(dimension: _Dimension | None, *, is_certain: bool) -> None:
    if dimension is None:
        return
    problem = f"the model-parallel dimension {dimension.name!r}, whose ranks need equal batches"
    if is_certain:
        raise ValueError(f"group includes {problem}: {_SLICE}")
    warn(f"group seems to include {problem}: {_SLICE}, or else pass num_replicas and rank")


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
    meshes = (found for found in gc.get_referrers(DeviceMesh) if type(found) is DeviceMesh)
    return [mesh for mesh in meshes if has_groups(mesh)]


def has_groups(mesh: DeviceMesh) -> bool:
    """Not if it is half built, leaves this process out, or has outlived its process group."""
    try:
        return mesh.get_coordinate() is not None and bool(mesh.get_all_groups())
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
