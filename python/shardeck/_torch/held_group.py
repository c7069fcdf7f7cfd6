"""A reference to the user's `group` that does not keep it alive.

gloo's threads end only when the last reference to their process group goes. One that is still
running as Python shuts down can abort the process.
"""

import pickle
import weakref
from contextlib import suppress
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from shardeck._torch.meshes import has_groups, live_process_groups

_DESTROYED = (
    "the process group that was given as group has been destroyed: use it before "
    "destroy_process_group(), or build a new sampler and loader with a new group"
)


class HeldGroup:
    """A ProcessGroup or DeviceMesh, for as long as torch.distributed keeps its process groups."""

    def __init__(self, group: Any) -> None:
        self._given = weakref.ref(group)
        # Nothing holds a slice such as mesh["dp"], so it is rebuilt on demand.
        self._pickled_mesh = _pickled(group)
        is_opaque = isinstance(group, DeviceMesh) and not self._pickled_mesh
        parts = [] if is_opaque else _parts_of(group)
        is_torchs = bool(parts) and all(part in live_process_groups() for part in parts)
        self._parts = [weakref.ref(part) for part in parts if is_torchs]
        # What was built by hand or by another library may have no other holder.
        self._kept = None if is_torchs else group

    def get(self) -> Any:
        """What was given, or an equal mesh."""
        if (group := self._given()) is not None:
            return group
        self.process_groups()  # since a later group may have taken a destroyed one's name
        return pickle.loads(self._pickled_mesh)

    def process_groups(self) -> list[Any]:
        """Groups that, gathered over in turn, reach all of it."""
        if self._kept is not None:
            return _parts_of(self._kept)
        parts = [part() for part in self._parts]
        if not all(part in live_process_groups() for part in parts):
            raise RuntimeError(_DESTROYED)
        return parts

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group cannot leave its process, so this arrives as None.
        return given_group, (None,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HeldGroup":
        return self


def given_group(group: Any) -> Any:
    """The user's own object, if `group` holds one."""
    return group.get() if isinstance(group, HeldGroup) else group


def _pickled(group: Any) -> bytes:
    """A plain mesh's pickle, which only names its groups; or else nothing."""
    if type(group) is DeviceMesh and has_groups(group):
        with suppress(Exception):  # The user may have hung anything on it.
            return pickle.dumps(group)
    return b""


def _parts_of(group: Any) -> list[Any]:
    return list(group.get_all_groups()) if isinstance(group, DeviceMesh) else [group]
