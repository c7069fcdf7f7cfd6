"""An Arrow list column as the source of a corpus. pyarrow is imported only if it is in use."""

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks
from shardeck._base.arrow import row_mapping
from shardeck._corpus.parts import Opening, Part, Parts


class _Chunk(NamedTuple):
    name: str
    tokens: NDArray[Any]
    #: Where each document ends, counted from `origin`.
    ends: NDArray[Any]
    origin: int


class ArrowColumn(Opening):
    """Keeps what it was given, since a `datasets` column pickles as its files' paths."""

    is_in_memory = True

    def __init__(self, given: Any) -> None:
        self._given, column = given, _chunked(given)
        if not _is_token_list(column.type):
            raise TypeError(f"column must hold lists of integers, got {column.type}")
        dtype = np.dtype(str(column.type.value_type))
        filled = [(number, chunk) for number, chunk in enumerate(column.chunks) if len(chunk)]
        chunks = [_chunk(f"chunk {number} of {self}", chunk, dtype) for number, chunk in filled]
        chunks = chunks or [_Chunk(str(self), np.empty(0, dtype), np.empty(0, np.int64), 0)]
        parts = [Part(c.name, "arrow", dtype.name, c.tokens.size, c.ends.size) for c in chunks]
        super().__init__(Parts.of(parts), _core.Corpus.in_memory(chunks))
        self.identities = {chunk.name: chunk.tokens.ctypes.data for chunk in chunks}
        self.core.check_small_indexes()

    def __str__(self) -> str:
        return "the Arrow column"

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowColumn, (self._given,)


def _is_token_list(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return bool(is_list and types.is_integer(kind.value_type))


def _chunked(column: Any) -> Any:
    arrow, datasets = sys.modules.get("pyarrow"), sys.modules.get("datasets")
    if arrow and isinstance(column, arrow.Array | arrow.ChunkedArray):
        return arrow.chunked_array([column]) if isinstance(column, arrow.Array) else column
    if datasets and isinstance(getattr(column, "source", None), datasets.Dataset):
        return _table_of(column.source).column(column.column_name)
    if datasets and isinstance(column, datasets.Dataset):
        column = _table_of(column)
    if arrow and isinstance(column, arrow.Table):
        names = [field.name for field in column.schema if _is_token_list(field.type)]
        if len(names) != 1:
            raise ValueError(
                f"pass one column of token lists; this table has {column.column_names}"
            )
        return column.column(names[0])
    raise TypeError(
        f"column must be an Arrow list column or a datasets.Dataset's, got {checks.show(column)}"
    )


def _table_of(dataset: Any) -> Any:
    if row_mapping(dataset) is not None:
        raise ValueError(
            "this Dataset has an indices mapping, from shuffle, select or filter, which its stored "
            "column ignores: call its flatten_indices() first"
        )
    if dataset.format["type"] == "custom":
        raise ValueError(
            "this Dataset has a transform, which its stored column ignores: apply it with map()"
        )
    return dataset.data.table


def _chunk(name: str, chunk: Any, dtype: np.dtype[Any]) -> _Chunk:
    if chunk.null_count:
        raise ValueError(f"{name} has null documents: drop or fill them")
    if hasattr(chunk, "offsets"):
        offsets = chunk.offsets.to_numpy()
    else:
        offsets = (chunk.offset + np.arange(len(chunk) + 1)) * chunk.type.list_size
    first, last = int(offsets[0]), int(offsets[-1])
    if not 0 <= first <= last <= len(chunk.values):
        raise ValueError(f"{name} is damaged: its offsets lie outside its values")
    values = chunk.values[first:last]
    if values.null_count:
        raise ValueError(f"{name} has null tokens: drop or fill them")
    return _Chunk(name, values.to_numpy().view(dtype), offsets[1:], first)
