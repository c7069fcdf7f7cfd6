"""A mixture's sources as one dataset."""

import copy
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import compress, count
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import show
from shardeck._base.draws import Draw
from shardeck._corpus.sequences import Arrays, NumpySequences, style_of
from shardeck._run.wrappers import Search
from shardeck._torch.sequences import Sequences
from shardeck._torch.varlen import MIXED, Batch, varlen_batch


class Concat(ConcatDataset[Any]):
    """torch's `ConcatDataset`, which also hands each part its share of a batch in one call."""

    def __init__(self, datasets: Sequence[Any], source_key: str | None) -> None:
        super().__init__(datasets)
        self.source_key = source_key
        self._sources = _core.SourceTable(list(map(len, datasets)))
        found = (tokens for _, tokens in Search().inside(self))
        varlens = {tokens.varlen for tokens in found if isinstance(tokens, NumpySequences)}
        if len(varlens) > 1:
            raise ValueError(MIXED)
        self._is_varlen = any(varlens)

    def __getitem__(self, index: int) -> Any:
        source, row = self._locate(index)
        return self._marked(self.datasets[source][row], source)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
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
        return source, Draw(row, index.lap) if isinstance(index, Draw) else row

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


class _SequencesConcat(Concat):
    """Its parts write their rows straight into one batch."""

    def _fetch_batch(self, indices: Sequence[int]) -> Batch:
        """What default collation would make of these items."""
        arrays: Arrays = {}
        sources = self._fill(arrays, [True] * len(indices), indices)
        batch = {key: torch.from_numpy(array) for key, array in arrays.items()}
        if self._is_varlen:
            batch = varlen_batch(batch, style_of(arrays))
        if self.source_key is not None:
            batch = self._marked(batch, torch.from_numpy(np.array(sources, np.int64)))
        return batch

    def _fill(self, batch: Arrays, slots: list[bool], indices: Sequence[int]) -> list[int]:
        """As `Sequences._fill`. Returns each index's source."""
        places, sources = list(compress(count(), slots)), [0] * len(indices)
        for source, share, rows in self._shares(indices):
            own = [False] * len(slots)
            for at in share:
                own[places[at]], sources[at] = True, source
            part: Any = self.datasets[source]
            part._fill(batch, own, rows)  # noqa: SLF001 (kept off Sequences' public interface)
        return sources


def concat(datasets: Sequence[Any], source_key: str | None = None) -> Concat:
    # Exact types, since a subclass may make its items in any way.
    can_fill = all(
        type(part) in (Sequences, _SequencesConcat) or not len(part) for part in datasets
    )
    is_marked = any(isinstance(part, Concat) and part.source_key is not None for part in datasets)
    return (_SequencesConcat if can_fill and not is_marked else Concat)(datasets, source_key)
