"""Memory maps that pickle as their file, where numpy's own would pickle every byte."""

import mmap
import zlib
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

# How many evenly spaced items must match for a file to pass as the one that was mapped.
_SPOT_CHECKS = 256


class _Reference(NamedTuple):
    path: str
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    checksum: int


class _Mapped(np.ndarray[Any, np.dtype[Any]]):
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reference = _refer_to(self)
        if reference is None:
            return np.asarray(self).__reduce_ex__(protocol)
        return _reopen, tuple(reference)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.view() if is_mapped(self) else np.array(self)


def by_reference(values: Any) -> Any:
    """A view that pickles as its file if `values` is a memory map, and else `values` itself."""
    return values.view(_Mapped) if is_mapped(values) else values


def is_mapped(values: Any) -> bool:
    return type(values) in (np.ndarray, np.memmap, _Mapped) and _root_of(values) is not None


def _root_of(values: Any) -> "np.memmap[Any, Any] | None":
    """The map that an array is a view of. A view's own `offset` does not follow its slicing."""
    while isinstance(values.base, np.ndarray):
        values = values.base
    if not isinstance(values, np.memmap) or not isinstance(values.base, mmap.mmap):
        return None
    # Changes to a copy-on-write map are not in the file.
    return values if values.filename is not None and values.mode != "c" else None


def _refer_to(values: NDArray[Any]) -> _Reference | None:
    root = _root_of(values)
    if root is None or not values.size:
        return None
    offset = root.offset + values.ctypes.data - root.ctypes.data
    layout = (values.dtype, values.shape, values.strides)
    reference = _Reference(str(root.filename), offset, *layout, _checksum(values))
    try:
        _reopen(*reference)
    except (OSError, ValueError):  # A map outlives its file's removal or replacement.
        return None
    return reference


def _reopen(*fields: Any) -> NDArray[Any]:
    path, offset, dtype, shape, strides, checksum = fields
    try:
        values: NDArray[Any] = np.ndarray(
            shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides
        )
        if _checksum(values) == checksum:
            return values.view(_Mapped)
    except (TypeError, ValueError):  # it has shrunk
        pass
    except OSError as error:
        reason = f"{error.strerror}: a pickled sampler needs the file that it had mapped"
        raise OSError(error.errno, reason, path) from None
    raise ValueError(f"{path} has changed since a sampler that maps it was pickled")


def _checksum(values: NDArray[Any]) -> int:
    return zlib.crc32(values.flat[:: values.size // _SPOT_CHECKS + 1].tobytes())
