"""A source whose items pass through a user's function."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardeck._base import show
from shardeck._sources.concatenation import items_of
from shardeck._sources.draws import Draws
from shardeck._sources.replacing import Replacing, is_outage
from shardeck._sources.seeding import seed_generators
from shardeck._sources.source import BadItem, Child, Source, Ticket

# Added to a sample's seed for each map, or two maps would draw the same random numbers.
_SEED_STEP = 0x9E3779B97F4A7C15


class Mapped(Source):
    def __init__(self, inner: Source, fn: Callable[[Any], Any], on_error: Any = "raise") -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function from an item to an item, got {show(fn)}")
        if not (isinstance(on_error, str) and on_error in ("raise", "replace")):
            raise ValueError(f'on_error must be "raise" or "replace", got {show(on_error)}')
        self._inner, self._fn, self.maps = inner, fn, inner.maps + 1
        self._replacing = Replacing(inner) if on_error == "replace" else None

    @property
    def replaces(self) -> bool:
        return self._replacing is not None or self._inner.replaces

    def pools(self) -> list[range]:
        if self._replacing is None:
            return super().pools()
        pools, first = [], 0
        while first < len(self):
            pools.append(range(first, first := first + len(self.part_at(first).source)))
        return pools

    @cached_property
    def _mends(self) -> bool:
        return any(type(leaf.source).mend is not Source.mend for leaf in self.leaves)

    def __len__(self) -> int:
        return len(self._inner)

    def children(self) -> Sequence[Child]:
        return [Child(self._inner)]

    def part_at(self, index: int) -> Child:
        return self._inner.part_at(index)

    def will_need(self, draws: Draws) -> list[Ticket]:
        return self._inner.will_need(draws)

    def fetch(self, draws: Draws) -> list[Any]:
        try:
            fetched = self._fetched(draws)
        except BadItem:
            if self._replacing is None:
                raise
            each = map(draws.only, range(len(draws.indices)))
            items = [self._replacing.item(self._alone, draw) for draw in each]
        else:
            items = [self._mapped(item, draws, slot) for slot, item in enumerate(fetched)]
        if self._replacing is not None:
            self._replacing.note_given(len(items))
        return items

    def _mapped(self, item: Any, draws: Draws, slot: int) -> Any:
        try:
            return self._applied(item, draws, slot)
        except Exception as error:
            if self._replacing is not None:
                return self._replacing.item(self._alone, draws.only(slot), error)
            name = None if is_outage(error) else self.name_of(int(draws.indices[slot]))
            # A loop would take these two for its end.
            if name is None and not isinstance(error, IndexError | StopIteration):
                raise
            other = ", or on the one that took its place" * self._inner.replaces
            where = f" on {name}{other}" if name else ""
            raise RuntimeError(f"fn raised {error!r}{where}") from error

    def _alone(self, draws: Draws) -> Any:
        return self._applied(self._fetched(draws)[0], draws, 0)

    def _fetched(self, draws: Draws) -> list[Any]:
        fetched = items_of(self._inner, draws, "the dataset")
        if not self._inner.keeps_items:
            return fetched
        with _CloningTensors():
            return list(map(copy.deepcopy, fetched))

    def _applied(self, item: Any, draws: Draws, slot: int) -> Any:
        if draws.seeds is not None:
            seed_generators((draws.seeds[slot] + self.maps * _SEED_STEP) % 2**63)
        if (mapped := self._fn(item)) is None:
            raise TypeError(f"fn must return an item, but {show(self._fn)} returned None")
        if not self._mends:
            return mapped
        leaves = self.part_at(int(draws.indices[slot])).source.leaves
        return leaves[0].source.mend(mapped) if leaves else mapped


class _CloningTensors(TorchFunctionMode):
    """torch's own deep copy of a row would copy the whole tensor that the row is a view of."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs or {})
