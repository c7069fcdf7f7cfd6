"""The shuffle on its own, without torch."""

from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import Indices, checks

_CHUNK = 4096


class Permutation:
    """A seeded shuffle of `range(n)` that is computed on demand and never stored.

    Indexing with an int gives an int; with a slice or an integer array, a fresh int64 array. The
    order for a given `(n, seed, epoch)` is the same on every machine and in every release.
    """

    def __init__(self, n: int, seed: int = 0, epoch: int = 0) -> None:
        self._n = checks.integer("n", n)
        self._seed = checks.seed(seed)
        self._epoch = checks.integer("epoch", epoch)
        self._key = (self._n, self._seed % 2**64, self._epoch)
        self._order = _core.Order.permutation(*self._key)

    def __len__(self) -> int:
        return self._n

    @overload
    def __getitem__(self, position: NDArray[Any] | Sequence[int] | slice) -> Indices: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, position: SupportsIndex) -> int: ...
    def __getitem__(self, position: Any) -> int | Indices:
        if isinstance(position, slice):
            span = range(self._n)[position]
            step = span.step if len(span) > 1 else 1
            return self._order.slice(max(span.start, 0), step, len(span))
        return self._look_up(self._order, "position", position, from_end=True)

    @overload
    def position_of(self, index: NDArray[Any] | Sequence[int]) -> Indices: ...  # type: ignore[overload-overlap]
    @overload
    def position_of(self, index: SupportsIndex) -> int: ...
    def position_of(self, index: Any) -> int | Indices:
        """The inverse: where `index`, an int or an integer array, stands in the order."""
        inverse = _core.Order.inverse_permutation(*self._key)
        return self._look_up(inverse, "index", index, from_end=False)

    def _look_up(self, order: _core.Order, name: str, at: Any, *, from_end: bool) -> int | Indices:
        if getattr(at, "ndim", int(isinstance(at, list | tuple | range))) == 0:
            return order.at(checks.subscript(name, at, self._n, from_end=from_end))
        places = checks.array(name, at, integers=True)
        if places.size:
            lowest = int(places.min())
            for extreme in (lowest, int(places.max())):
                checks.subscript(name, extreme, self._n, from_end=from_end)
            if lowest < 0:
                places = places.astype(np.int64) % self._n
        flat = checks.native(places, np.int64).reshape(-1).view(np.uint64)
        return order.take(flat).reshape(places.shape)

    def __iter__(self) -> Iterator[int]:
        for start in range(0, self._n, _CHUNK):
            yield from self[start : start + _CHUNK].tolist()

    def __contains__(self, index: Any) -> bool:
        # Without this, `in` would scan the order.
        try:
            return bool(0 <= index < self._n and index == int(index))
        except TypeError:
            return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Permutation is not stored, so copy=False cannot be honoured")
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[type["Permutation"], tuple[int, int, int]]:
        return type(self), (self._n, self._seed, self._epoch)

    def __repr__(self) -> str:
        return f"Permutation({self._n}, seed={self._seed}, epoch={self._epoch})"
