"""Tensors and arrays in memory, whose batch is one indexing call.

torch's and numpy's types must match exactly, since a subclass may make its items in any way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from shardeck._base import Indices
from shardeck._sources.adapter import Adapter, source_of
from shardeck._sources.draws import Draws
from shardeck._sources.source import Source

_Take: TypeAlias = Callable[[Indices], Any]


class Tensors(Adapter):
    is_pure = True

    def __init__(self, dataset: Any, take: _Take) -> None:
        super().__init__(dataset)
        self._take = take

    def fetch_stacked(self, draws: Draws) -> Any:
        return self._take(draws.indices)


def source_to_stack(dataset: Any) -> Source:
    """For default collation. It tries the first item both ways, and leaves any doubt to torch."""
    if (take := _taker(dataset)) is None:
        return source_of(dataset)
    try:
        ours, theirs = take(np.zeros(1, np.int64)), default_collate([dataset[0]])
        pairs = zip(ours, theirs, strict=True) if type(ours) is list else [(ours, theirs)]
        alike = all((a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device) for a, b in pairs)
    except Exception:
        return Adapter(dataset)
    return Tensors(dataset, take) if alike and type(ours) is type(theirs) else Adapter(dataset)


def _taker(dataset: Any) -> _Take | None:
    kind = type(dataset)
    if kind is torch.Tensor and dataset.layout == torch.strided and not dataset.is_nested:
        return partial(_take_tensor, dataset)
    if kind in (np.ndarray, np.memmap) and dataset.dtype.kind in "biufc":
        # Not `take`, which first copies all of an array that is not contiguous.
        return lambda rows: torch.from_numpy(np.ascontiguousarray(dataset[rows]))
    if kind is TensorDataset and all(takes := list[Any](map(_taker, dataset.tensors))):
        return lambda rows: [take(rows) for take in takes]
    if kind is Subset and (take := _taker(dataset.dataset)):
        return partial(_take_subset, dataset, take)
    return None


def _take_tensor(tensor: torch.Tensor, rows: Indices) -> torch.Tensor:
    index = torch.from_numpy(rows)
    if not tensor.is_cpu:  # Only a copy from pinned memory never waits for a GPU's earlier work.
        is_cuda = tensor.is_cuda
        index = (index.pin_memory() if is_cuda else index).to(tensor.device, non_blocking=is_cuda)
    return tensor.index_select(0, index).contiguous()


def _take_subset(subset: Any, take: _Take, rows: Indices) -> Any:
    chosen = subset.indices
    if isinstance(chosen, torch.Tensor):
        inner = _take_tensor(chosen, rows).cpu().numpy()
    elif isinstance(chosen, np.ndarray):
        inner = chosen[rows]
    else:
        inner = np.array([chosen[row] for row in rows.tolist()])
    if inner.dtype.kind == "i" and inner.ndim == 1:
        size, lowest = len(subset.dataset), int(inner.min(initial=0))
        if -size <= lowest and int(inner.max(initial=0)) < size:
            inner = inner.astype(np.int64, copy=False)
            return take(inner % size if lowest < 0 else inner)
    # torch's own way also gives its own IndexError, where a GPU would stop on an assertion.
    return default_collate([subset[row] for row in rows.tolist()])
