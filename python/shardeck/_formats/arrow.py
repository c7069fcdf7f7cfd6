"""Arrow's list columns, as the source of a corpus. pyarrow is imported only if it is in use."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import arrow, show
from shardeck._formats import loss_masks
from shardeck._formats.parts import Opening, Part, Parts

# Of each chunk of a mask. To check all would read it from end to end, in every process.
_CHECKED_VALUES = 4096


class _Chunk(NamedTuple):
    name: str
    tokens: NDArray[Any]
    #: Where each document ends, counted from `origin`.
    ends: NDArray[Any]
    origin: int = 0
    loss: NDArray[Any] | None = None


class ArrowColumn(Opening):
    """Keeps what it was given, since a `datasets` column pickles as its files' paths."""

    is_in_memory = True

    def __init__(self, given: Any, masks: Any = None) -> None:
        self._given, column = (given, masks), _stored("column", given)
        dtype, chunks = np.dtype(str(column.type.value_type)), []
        for number, lists in enumerate(column.chunks):
            if len(lists):
                tokens, offsets = flattened(name := f"chunk {number} of {self}", lists)
                chunks.append(_Chunk(name, tokens, offsets[1:], int(offsets[0])))
        if masks is not None:
            chunks = list(_with_masks(chunks, _stored("loss_masks", masks)))
        chunks = chunks or [_Chunk(str(self), np.empty(0, dtype), np.empty(0, np.int64))]
        parts = [Part(c.name, "arrow", dtype.name, c.tokens.size, c.ends.size) for c in chunks]
        super().__init__(Parts.of(parts), _core.Corpus.in_memory(chunks))
        self.identities = {chunk.name: chunk.tokens.ctypes.data for chunk in chunks}
        self.has_loss_masks = masks is not None
        self.core.check_small_indexes()

    def __str__(self) -> str:
        return "the Arrow column"

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowColumn, self._given


def _with_masks(chunks: list[_Chunk], masks: Any) -> Iterator[_Chunk]:
    if len(masks) != (count := sum(chunk.ends.size for chunk in chunks)):
        raise ValueError(f"loss_masks has {len(masks):,} rows, but the column has {count:,}")
    first = 0
    for chunk in chunks:
        # Columns of one table have the same chunks, and then nothing is copied.
        own = [lists for lists in masks.slice(first, chunk.ends.size).chunks if len(lists)]
        lists = own[0] if len(own) == 1 else sys.modules["pyarrow"].concat_arrays(own)
        values, offsets = flattened("loss_masks", lists)
        lengths = np.diff(chunk.ends, prepend=chunk.origin)
        loss_masks.check_lengths(first, lengths, np.diff(offsets))
        loss_masks.check_values("loss_masks", values[:_CHECKED_VALUES])
        yield chunk._replace(loss=values.view(np.uint8) if values.dtype == bool else values)
        first += chunk.ends.size


def _stored(name: str, given: Any) -> Any:
    stored, dataset = arrow.unwrapped(given)
    is_nested = dataset is not None and dataset is not getattr(given, "source", given)
    if stored is None or is_nested or isinstance(stored, sys.modules["pyarrow"].RecordBatch):
        raise TypeError(
            f"{name} must be an Arrow list column or a datasets.Dataset's, got {show(given)}"
        )
    if dataset is not None and arrow.rows_of(dataset) is not None:
        raise ValueError(
            "this Dataset has an indices mapping, from shuffle, select, filter or "
            "train_test_split, which its stored column ignores: call its flatten_indices() first"
        )
    if dataset is not None and dataset.format["type"] == "custom":
        raise ValueError(
            "this Dataset has a transform, which its stored column ignores: apply it with map()"
        )
    return list_column(name, stored)


def list_column(name: str, stored: Any) -> Any:
    """A column of lists itself, or a table's only one."""
    of_masks = name == "loss_masks"
    if hasattr(stored, "schema"):
        names = [field.name for field in stored.schema if holds_lists(field.type, of_masks)]
        if len(names) != 1:
            wanted = "loss masks" if of_masks else "token lists"
            raise ValueError(f"pass one column of {wanted}; this table has {stored.schema.names}")
        return arrow.unwrapped(stored.column(names[0]))[0]
    if not holds_lists(stored.type, of_masks):
        raise TypeError(f"{name} must hold lists of integers, got {stored.type}")
    return stored


def holds_lists(kind: Any, of_masks: bool) -> bool:
    """Whether it is a type for lists of tokens, or of a loss mask's values."""
    types = sys.modules["pyarrow"].types
    if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
        return False
    values = kind.value_type
    return bool(types.is_integer(values) or (of_masks and types.is_boolean(values)))


def flattened(name: str, lists: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """An array's values, and the offsets of its lists, which count from the first offset.

    Only booleans are copied, since Arrow keeps them as bits.
    """
    if lists.null_count:
        raise ValueError(f"{name} has null documents: drop or fill them")
    if hasattr(lists, "offsets"):
        offsets = lists.offsets.to_numpy()
    else:
        offsets = (lists.offset + np.arange(len(lists) + 1)) * lists.type.list_size
    first, last = int(offsets[0]), int(offsets[-1])
    if not 0 <= first <= last <= len(lists.values):
        raise ValueError(f"{name} is damaged: its offsets lie outside its values")
    values = lists.values[first:last]
    if values.null_count:
        raise ValueError(f"{name} has null tokens: drop or fill them")
    return values.to_numpy(zero_copy_only=False).view(str(values.type)), offsets
