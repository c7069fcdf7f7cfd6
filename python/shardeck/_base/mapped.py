"""Memory maps that pickle as their file, where numpy's own would pickle every byte."""

import mmap
import zlib
from contextlib import suppress
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

# How many evenly spaced items must match for a file to pass as the one that was mapped.
_SPOT_CHECKS = 256


class _Mapped(np.ndarray[Any, np.dtype[Any]]):
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if (root := _root_of(self)) is not None and self.size:
            offset = root.offset + self.ctypes.data - root.ctypes.data
            layout = (self.shape, self.dtype, offset, self.strides)
            reference = (str(root.filename), layout, _checksum(self))
            with suppress(OSError, ValueError):  # A map outlives its file's removal or replacement.
                _reopen(*reference)
                return _reopen, reference
        return np.asarray(self).__reduce_ex__(protocol)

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


def _reopen(path: str, layout: tuple[Any, ...], checksum: int) -> NDArray[Any]:
    shape, dtype, offset, strides = layout
    try:
        file = np.memmap(path, np.uint8, "r")
        values: NDArray[Any] = np.ndarray(shape, dtype, file, offset, strides)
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
