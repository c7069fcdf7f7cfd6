"""An Arrow list column as the source of a corpus. pyarrow is imported only if it is in use."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks, row_mapping
from shardeck._formats import arrow_lists, loss_masks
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
        self._given, column = (given, masks), _chunked("column", given)
        dtype = np.dtype(str(column.type.value_type))
        chunks = list(self._chunks(column))
        if masks is not None:
            chunks = list(_with_masks(chunks, _chunked("loss_masks", masks)))
        chunks = chunks or [_Chunk(str(self), np.empty(0, dtype), np.empty(0, np.int64))]
        parts = [Part(c.name, "arrow", dtype.name, c.tokens.size, c.ends.size) for c in chunks]
        super().__init__(Parts.of(parts), _core.Corpus.in_memory(chunks))
        self.identities = {chunk.name: chunk.tokens.ctypes.data for chunk in chunks}
        self.has_loss_masks = masks is not None
        self.core.check_small_indexes()

    def _chunks(self, column: Any) -> Iterator[_Chunk]:
        for number, lists in enumerate(column.chunks):
            if len(lists):
                tokens, offsets = arrow_lists.flattened(name := f"chunk {number} of {self}", lists)
                yield _Chunk(name, tokens, offsets[1:], int(offsets[0]))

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
        values, offsets = arrow_lists.flattened("loss_masks", lists)
        lengths = np.diff(chunk.ends, prepend=chunk.origin)
        loss_masks.check_lengths(first, lengths, np.diff(offsets))
        loss_masks.check_values("loss_masks", values[:_CHECKED_VALUES])
        yield chunk._replace(loss=values.view(np.uint8) if values.dtype == bool else values)
        first += chunk.ends.size


def _chunked(name: str, given: Any) -> Any:
    arrow, datasets = sys.modules.get("pyarrow"), sys.modules.get("datasets")
    column, of_masks = given, name == "loss_masks"
    if datasets and isinstance(getattr(given, "source", None), datasets.Dataset):
        column = _table_of(given.source).column(given.column_name)
    elif datasets and isinstance(given, datasets.Dataset):
        column = _table_of(given)
    if arrow and isinstance(column, arrow.Table):
        column = arrow_lists.only_column(column, of_masks=of_masks)
    if not (arrow and isinstance(column, arrow.Array | arrow.ChunkedArray)):
        raise TypeError(
            f"{name} must be an Arrow list column or a datasets.Dataset's, got {checks.show(given)}"
        )
    if not arrow_lists.holds_lists(column.type, of_masks=of_masks):
        raise TypeError(f"{name} must hold lists of integers, got {column.type}")
    return arrow.chunked_array([column]) if isinstance(column, arrow.Array) else column


def _table_of(dataset: Any) -> Any:
    if row_mapping(dataset) is not None:
        raise ValueError(
            "this Dataset has an indices mapping, from shuffle, select, filter or "
            "train_test_split, which its stored column ignores: call its flatten_indices() first"
        )
    if dataset.format["type"] == "custom":
        raise ValueError(
            "this Dataset has a transform, which its stored column ignores: apply it with map()"
        )
    return dataset.data.table
