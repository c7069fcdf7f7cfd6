"""An Arrow list column as the source of a corpus. pyarrow is imported only if it is in use."""

import sys
from typing import Any

import numpy as np

from shardeck._base import checks
from shardeck._base.arrow import row_mapping
from shardeck._corpus.parts import Part


class ArrowColumn:
    """Keeps what it was given, since a `datasets` column pickles as its files' paths."""

    dtype = None

    def __init__(self, column: Any) -> None:
        self._column = column

    def __str__(self) -> str:
        return "the Arrow column"

    def parts(self) -> list[Part]:
        column = _chunked(self._column)
        if not _is_token_list(column.type):
            raise TypeError(f"column must hold lists of integers, got {column.type}")
        dtype = np.dtype(str(column.type.value_type))
        chunks = [(number, chunk) for number, chunk in enumerate(column.chunks) if len(chunk)]
        parts = [_part(f"chunk {number} of {self}", chunk, dtype) for number, chunk in chunks]
        return parts or [Part("arrow", str(self), np.empty(0, dtype), indexed=True, pieces=0)]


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


def _part(name: str, chunk: Any, dtype: np.dtype[Any]) -> Part:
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
    tokens = values.to_numpy().view(dtype)
    return Part(
        "arrow", name, tokens, indexed=True, pieces=len(chunk), ends=offsets[1:], origin=first
    )
