"""A mixture's sources as one dataset."""

import copy
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import compress, count
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from shardeck import _core
from shardeck._base import Draw, checks, show
from shardeck._corpus import Arrays, Draws, checked_draws, style_of
from shardeck._implicit import is_measuring_to_shuffle
from shardeck._sources import MIXED, Batch, Search, varlen_batch
from shardeck._torch.fillers import Filler, can_fill
from shardeck._torch.routes import IS_STARTED, fetch_started, route_of, start_reads


class Concat(ConcatDataset[Any]):
    """torch's `ConcatDataset`, which also hands each part its share of a batch in one call."""

    def __init__(self, datasets: Sequence[Any], source_key: str | None) -> None:
        super().__init__(datasets)
        self.source_key = source_key
        self._sources = _core.SourceTable(list(map(len, datasets)))
        found = [place.tokens for place in Search().inside(self)]
        varlens = {tokens.varlen for tokens in found}
        if len(varlens) > 1:
            raise ValueError(MIXED)
        self._is_varlen = any(varlens)
        self._route = route_of(self) if any(each.reads_by_ranges for each in found) else None

    def __len__(self) -> int:
        if is_measuring_to_shuffle():
            refuse_even_shuffle(self)
        return super().__len__()

    def __getitem__(self, index: int) -> Any:
        source, row = self._locate(index)
        return self._marked(self.datasets[source][row], source)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if self._route is None or IS_STARTED.get():
            return self._items(indices)
        # Under another make of loader, each source would wait for storage in turn.
        started = start_reads(self._route, self._draws(indices))
        return fetch_started(started, self._items, indices)

    def _draws(self, indices: Sequence[int]) -> Draws:
        return checked_draws(indices, self.cumulative_sizes[-1])  # `len` looks up the call stack

    def _items(self, indices: Sequence[int]) -> list[Any]:
        items: list[Any] = [None] * len(indices)
        for source, slots, rows in self._shares(indices):
            part = self.datasets[source]
            fetch = getattr(part, "__getitems__", None)
            fetched = fetch(rows) if fetch else [part[row] for row in rows]
            if not isinstance(fetched, list) or len(fetched) != len(rows):
                raise TypeError(
                    f"source {source}'s __getitems__ must give a list of {len(rows)} items, to be "
                    f"mixed with others, but gave {show(fetched)}"
                )
            for slot, item in zip(slots, fetched, strict=True):
                items[slot] = self._marked(item, source)
        return items

    def _locate(self, index: int) -> tuple[int, int]:
        at = checks.subscript("index", index, self.cumulative_sizes[-1])
        source, row = self._sources.locate(at)
        return source, type(index)(row, index.lap) if isinstance(index, Draw) else row

    def _shares(self, indices: Sequence[int]) -> Iterator[tuple[int, list[int], list[int]]]:
        """Each source in a batch, with its slots there and its own rows."""
        shares: dict[int, tuple[list[int], list[int]]] = {}
        for slot, (source, row) in enumerate(map(self._locate, indices)):
            slots, rows = shares.setdefault(source, ([], []))
            slots.append(slot)
            rows.append(row)
        return ((source, *share) for source, share in shares.items())

    def _marked(self, item: Any, source: Any) -> Any:
        if self.source_key is None:
            return item
        if not isinstance(item, MutableMapping):
            raise TypeError(f"source_key needs items that are dicts, got {show(item)}")
        if self.source_key in item:
            raise ValueError(f"source_key {self.source_key!r} is a key that the items have")
        marked = copy.copy(item)  # a part may hand out the dict that it keeps
        marked[self.source_key] = source
        return marked


class _FilledConcat(Concat, Filler):
    """Its parts write their rows straight into one batch."""

    def _fetch_batch(self, indices: Sequence[int]) -> Batch:
        return self._stack(self._draws(indices))

    def _stack(self, draws: Draws) -> Batch:
        arrays: Arrays = {}
        sources = self._fill(arrays, [True] * len(draws), draws)
        batch = {key: torch.from_numpy(array) for key, array in arrays.items()}
        if self._is_varlen:
            batch = varlen_batch(batch, style_of(arrays))
        if self.source_key is not None:
            batch = self._marked(batch, torch.from_numpy(np.array(sources, np.int64)))
        return batch

    def _fill(self, batch: Arrays, slots: list[bool], draws: Draws) -> list[int]:
        """Returns each draw's source."""
        sources: list[int] = []
        shares: dict[int, tuple[list[bool], list[tuple[int, int]]]] = {}
        for slot, (index, lap) in zip(compress(count(), slots), draws, strict=True):
            source, row = self._sources.locate(index)
            if source not in shares:
                shares[source] = [False] * len(slots), []
            own_slots, own_draws = shares[source]
            own_slots[slot] = True
            own_draws.append((row, lap))
            sources.append(source)
        for source, share in shares.items():
            cast(Filler, self.datasets[source])._fill(batch, *share)  # noqa: SLF001 (a fellow Filler)
        return sources


def refuse_even_shuffle(dataset: Concat) -> None:
    if len(dataset.datasets) > 1:
        raise ValueError(
            "dataset is a mixture's concat(), and shuffling it evenly would ignore the "
            "weights: pass the mixture as sampler= (or a Trainer's train_sampler=). If every "
            "sample should come once, pass torch.utils.data.ConcatDataset([dataset])"
        )


def concatenation(datasets: Sequence[Any], source_key: str | None = None) -> Concat:
    is_filled = all(can_fill(part) or not len(part) for part in datasets)
    is_marked = any(isinstance(part, Concat) and part.source_key is not None for part in datasets)
    return (_FilledConcat if is_filled and not is_marked else Concat)(datasets, source_key)
