"""Sources laid end to end, as a mixture's indices point into them."""

import copy
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardeck import _core
from shardeck._base import show
from shardeck._sources.draws import Draws
from shardeck._sources.source import Child, Source, Ticket
from shardeck._sources.watching import fetch_watched


class Concatenation(Source):
    """With a `key`, each item gets the number of its part under that."""

    def __init__(self, parts: Sequence[Source], key: str | None = None) -> None:
        self._key, self._size, self._children = key, 0, list[Child]()
        #: Without empty ones and inner concatenations, so that one look-up routes an index.
        self._flat: list[Source] = []
        numbers = []
        for number, part in enumerate(parts):
            self._children.append(Child(part, self._size))
            self._size += (size := len(part))
            own = [part] if size else []
            if isinstance(part, Concatenation) and part._key is None:  # noqa: SLF001 (its own)
                own = part._flat  # noqa: SLF001
            self._flat += own
            numbers += [number] * len(own)
        self._numbers = np.array(numbers, np.int64)
        self._table = _core.SourceTable(list(map(len, self._flat)))
        self.is_pure = all(part.is_pure for part in self._flat)
        self.keeps_items = any(part.keeps_items for part in self._flat)
        self.maps = max((part.maps for part in parts), default=0)

    def __len__(self) -> int:
        return self._size

    def children(self) -> Sequence[Child]:
        return self._children

    def part_at(self, index: int) -> Child:
        at, row = self._table.locate(index)
        part = self._flat[at].part_at(row)
        return part._replace(first=index - row + part.first)

    @cached_property
    def _joined(self) -> Source | None:
        with suppress(ValueError):  # They may never meet in a batch.
            return self._flat[0].join(self._flat, self._table) if self._flat else None
        return None

    def will_need(self, draws: Draws) -> list[Ticket]:
        if self._joined is not None:
            return self._joined.will_need(draws)
        shares = ((self._flat[at], own) for at, _, own in draws.shares(self._table))
        return [t for part, own in shares if part.reads_by_ranges for t in part.will_need(own)]

    def fetch(self, draws: Draws) -> list[Any]:
        if self._joined is not None and not draws.kinds:
            items = self._joined.fetch(draws)
        else:
            items = [None] * len(draws.indices)
            for at, slots, own in draws.shares(self._table):
                fetched = items_of(self._flat[at], own, f"source {self._numbers[at]}")
                for slot, item in zip(slots, fetched, strict=True):
                    items[slot] = item
        if self._key is None:
            return items
        return list(map(self._marked, items, self._numbers_of(draws).tolist()))

    def fetch_stacked(self, draws: Draws) -> Any:
        if self._joined is not None:
            batch = self._joined.fetch_stacked(draws)
        elif len(shares := draws.shares(self._table)) == 1:
            batch = self._flat[shares[0][0]].fetch_stacked(shares[0][2])
        else:
            parts = [self._flat[at] for at, _, _ in shares]
            parts[0].join(parts, self._table)  # which raises if it knows why they cannot be stacked
            return super().fetch_stacked(draws)
        if self._key is None:
            return batch
        return self._marked(batch, torch.from_numpy(self._numbers_of(draws)))

    def _numbers_of(self, draws: Draws) -> Any:
        return self._numbers[draws.routed(self._table).numbers()]

    def _marked(self, item: Any, number: Any) -> Any:
        if not isinstance(item, MutableMapping):
            raise TypeError(f"source_key needs items that are dicts, got {show(item)}")
        if self._key in item:
            raise ValueError(f"source_key {self._key!r} is a key that the items have")
        marked = copy.copy(item)  # a part may hand out the dict that it keeps
        marked[self._key] = number
        return marked


def items_of(source: Source, draws: Draws, name: str) -> list[Any]:
    """A user's `__getitems__` may give a batch in any form that its collation takes."""
    items, count = fetch_watched(source, draws), len(draws.indices)
    if not isinstance(items, list) or len(items) != count:
        raise TypeError(
            f"{name}'s __getitems__ must give a list of {count} items, to be mixed with others or "
            f"mapped, but gave {show(items)}"
        )
    return items
