"""A source whose items pass through a user's function."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardeck._base import show
from shardeck._sources.concatenation import items_of
from shardeck._sources.draws import Draws
from shardeck._sources.seeding import seed_generators
from shardeck._sources.source import Child, Source, Ticket

# Added to a sample's seed for each map, or two maps would draw the same random numbers.
_SEED_STEP = 0x9E3779B97F4A7C15


class Mapped(Source):
    def __init__(self, inner: Source, fn: Callable[[Any], Any]) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function from an item to an item, got {show(fn)}")
        self._inner, self._fn, self.maps = inner, fn, inner.maps + 1

    def __len__(self) -> int:
        return len(self._inner)

    def children(self) -> Sequence[Child]:
        return [Child(self._inner)]

    def will_need(self, draws: Draws) -> list[Ticket]:
        return self._inner.will_need(draws)

    def fetch(self, draws: Draws) -> list[Any]:
        items, leaves = [], self.leaves
        fetched = items_of(self._inner, draws, "the dataset")
        if self._inner.keeps_items:
            with _CloningTensors():
                fetched = list(map(copy.deepcopy, fetched))
        for at, item in enumerate(fetched):
            if draws.seeds is not None:
                seed_generators((draws.seeds[at] + self.maps * _SEED_STEP) % 2**63)
            try:
                mapped = self._fn(item)
            except (IndexError, StopIteration) as error:  # which a loop would take for its end
                raise RuntimeError(f"fn raised {error!r}") from error
            if mapped is None:
                raise TypeError(f"fn must return an item, but {show(self._fn)} returned None")
            items.append(leaves[0].source.mend(mapped) if leaves else mapped)
        return items


class _CloningTensors(TorchFunctionMode):
    """torch's own deep copy of a row would copy the whole tensor that the row is a view of."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.__deepcopy__ else func(*args, **kwargs or {})
