"""A mixture's sources as one dataset."""

import bisect
import copy
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch.utils.data import ConcatDataset, default_collate

from shardeck._base import checks
from shardeck._base.checks import show
from shardeck._base.draws import Draw

_Batch = dict[str, torch.Tensor]


class Concat(ConcatDataset[Any]):
    """torch's `ConcatDataset`, which also hands each part its share of a batch in one call."""

    def __init__(self, datasets: Sequence[Any], source_key: str | None) -> None:
        super().__init__(datasets)
        self._source_key = source_key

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
        source = bisect.bisect_right(self.cumulative_sizes, at)
        row = at - self.cumulative_sizes[source - 1] if source else at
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
        if self._source_key is None:
            return item
        if not isinstance(item, MutableMapping):
            raise TypeError(f"source_key needs items that are dicts, got {show(item)}")
        if self._source_key in item:
            raise ValueError(f"source_key {self._source_key!r} is a key that the items have")
        marked = copy.copy(item)  # a part may hand out the dict that it keeps
        marked[self._source_key] = source
        return marked


class _BatchedConcat(Concat):
    """Of parts that each build their collated batch in one piece."""

    def _fetch_batch(self, indices: Sequence[int]) -> _Batch:
        shares = list(self._shares(indices))
        pieces = [_fetcher(self.datasets[source])(rows) for source, _, rows in shares]  # type: ignore[misc]
        forms = [[(key, t.shape[1:], t.dtype) for key, t in piece.items()] for piece in pieces]
        if any(form != forms[0] for form in forms):
            collated: _Batch = default_collate(self.__getitems__(indices))
            return collated
        batch = pieces[0]
        if len(pieces) > 1:
            batch = {
                key: torch.empty((len(indices), *shape), dtype=t) for key, shape, t in forms[0]
            }
            for key, tensor in batch.items():
                out = tensor.numpy()  # numpy copies whole rows, and torch single values
                for (_, slots, _), piece in zip(shares, pieces, strict=True):
                    out[slots] = piece[key].numpy()
        if self._source_key is None:
            return batch
        sources = sorted((slot, source) for source, slots, _ in shares for slot in slots)
        marked: _Batch = self._marked(batch, torch.tensor([source for _, source in sources]))
        return marked


def _fetcher(dataset: Any) -> Callable[[Sequence[int]], _Batch] | None:
    """A dataset's `_fetch_batch`, unless a subclass has since changed what its items are."""
    for cls in type(dataset).__mro__:
        if vars(cls).keys() & {"_fetch_batch", "__getitem__", "__getitems__"}:
            return getattr(dataset, "_fetch_batch") if "_fetch_batch" in vars(cls) else None  # noqa: B009
    return None


def concat(datasets: Sequence[Any], source_key: str | None = None) -> Concat:
    is_batched = all(_fetcher(dataset) or not len(dataset) for dataset in datasets)
    return (_BatchedConcat if is_batched else Concat)(datasets, source_key)
