"""Columns that Arrow holds, read whole and not a Python object at a time.

Neither pyarrow nor `datasets` is imported: whoever has one of their columns has done that.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Column(NamedTuple):
    name: str
    #: A `pyarrow.ChunkedArray`.
    stored: Any
    #: Which of its rows are meant, if a dataset is shuffled or selected from.
    rows: NDArray[Any] | None = None
    #: Whether the dataset's format would hand out floats as float32.
    single_precision: bool = False

    @property
    def holds_text(self) -> bool:
        return str(self._type) in ("string", "large_string", "string_view")

    @property
    def _type(self) -> Any:
        """That of its values, if it is dictionary-encoded."""
        kind = self.stored.type
        return kind.value_type if sys.modules["pyarrow"].types.is_dictionary(kind) else kind

    def numbers(self) -> NDArray[Any]:
        """A column in one chunk, with no rows picked from it, is not copied."""
        types = sys.modules["pyarrow"].types
        stored = self._decoded()
        kinds = (types.is_integer, types.is_floating, types.is_boolean, types.is_null)
        if not any(is_kind(stored.type) for is_kind in kinds):
            raise TypeError(f"{self.name} must have a number a row, got a column of {stored.type}")
        numbers = self._picked(stored)
        if self.single_precision and numbers.dtype.kind == "f":
            return numbers.astype(np.float32)
        return numbers

    def coded_text(self) -> tuple[NDArray[Any], list[str]]:
        """Each row's place in a list of the distinct strings, and that list."""
        encoded = self._decoded().dictionary_encode().unify_dictionaries().combine_chunks()
        return self._picked(encoded.indices), encoded.dictionary.to_pylist()

    def _decoded(self) -> Any:
        return self.stored if self._type == self.stored.type else self.stored.cast(self._type)

    def _picked(self, stored: Any) -> NDArray[Any]:
        if stored.null_count:
            nulls = np.asarray(stored.is_null())
            nulls = nulls if self.rows is None else nulls[self.rows]
            if nulls.any():
                raise ValueError(f"{self.name}[{nulls.argmax()}] is null: fill or drop that row")
            stored = stored.fill_null(sys.modules["pyarrow"].scalar(0).cast(stored.type))
        numbers = np.asarray(stored)
        return numbers if self.rows is None else numbers[self.rows]


def unwrapped(values: Any) -> tuple[Any, Any]:
    """The ChunkedArray or the table that stores `values`, and their Dataset. Either may be None."""
    pyarrow, datasets = sys.modules.get("pyarrow"), sys.modules.get("datasets.arrow_dataset")
    if pyarrow and isinstance(values, pyarrow.Array):
        return pyarrow.chunked_array([values]), None
    if pyarrow and isinstance(values, pyarrow.ChunkedArray | pyarrow.Table | pyarrow.RecordBatch):
        return values, None
    path: list[str] = []
    while datasets and hasattr(datasets, "Column") and isinstance(values, datasets.Column):
        path.insert(0, values.column_name)
        values = values.source
    if not (datasets and isinstance(values, datasets.Dataset)):
        return None, None
    table = values.data.table
    for depth in range(1, len(path)):
        table = table.select([".".join(path[:depth])]).flatten()
    return table.column(".".join(path)) if path else table, values


def column(name: str, values: Any) -> Column | None:
    """`values` as an Arrow column, if it is one or a `datasets` column can be read as one."""
    stored, dataset = unwrapped(values)
    if not hasattr(stored, "chunks"):
        return None
    if dataset is None:
        return Column(name, stored)
    style = dataset.format
    # A transform, or a format with options, may hand out other values than are stored.
    if style["type"] not in (None, "numpy", "torch") or style["format_kwargs"]:
        return None
    try:
        return Column(name, stored, rows_of(dataset), style["type"] == "torch")
    except AttributeError:  # a `datasets` that keeps its rows elsewhere
        return None


def rows_of(dataset: Any) -> NDArray[np.int64] | None:
    """The stored rows that a Dataset has, if it is shuffled or selected from."""
    mapping = dataset._indices  # noqa: SLF001 (the public ways go through Python, a row at a time)
    return None if mapping is None else np.asarray(mapping.column(0)).view(np.int64)
