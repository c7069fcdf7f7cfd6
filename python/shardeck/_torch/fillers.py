"""Datasets that make a batch in one piece, with no items in between."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from shardeck._corpus import Arrays, Draws, checked_draws
from shardeck._sources import Batch


class Filler:
    """Its methods are private, since public ones would be permanent."""

    __len__: Callable[[], int]

    def _fill(self, batch: Arrays, slots: list[bool], draws: Draws) -> object:
        """Writes the marked rows of a batch that a mixture's sources share."""
        raise NotImplementedError

    def _stack(self, draws: Draws) -> Batch:
        """What default collation would make of these items."""
        raise NotImplementedError

    def _fetch_batch(self, indices: Sequence[int]) -> Batch:
        return self._stack(checked_draws(indices, len(self)))


def can_fill(dataset: Any) -> TypeGuard[Filler]:
    """False for a subclass that makes its own items, of which `_fill` would know nothing."""
    if not isinstance(dataset, Filler):
        return False
    kind = type(dataset)
    ours = next(cls for cls in kind.__mro__ if cls.__module__.startswith("shardeck."))
    return all(
        getattr(kind, name) is getattr(ours, name) and name not in vars(dataset)
        for name in ("__getitem__", "__getitems__", "__len__", "_fill", "_stack")
    )
