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
        stored = getattr(self.stored.type, "value_type", None) if self._is_encoded else None
        return str(stored or self.stored.type) in ("string", "large_string", "string_view")

    @property
    def _is_encoded(self) -> bool:
        return bool(sys.modules["pyarrow"].types.is_dictionary(self.stored.type))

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
        return self.stored.cast(self.stored.type.value_type) if self._is_encoded else self.stored

    def _picked(self, stored: Any) -> NDArray[Any]:
        if stored.null_count:
            nulls = np.asarray(stored.is_null())
            nulls = nulls if self.rows is None else nulls[self.rows]
            if nulls.any():
                raise ValueError(f"{self.name}[{nulls.argmax()}] is null: fill or drop that row")
            stored = stored.fill_null(sys.modules["pyarrow"].scalar(0).cast(stored.type))
        numbers = np.asarray(stored)
        return numbers if self.rows is None else numbers[self.rows]


def column(name: str, values: Any) -> Column | None:
    """`values` as an Arrow column, if it is one or a `datasets` column can be read as one."""
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow is None:
        return None
    if isinstance(values, pyarrow.Array):
        return Column(name, pyarrow.chunked_array([values]))
    if isinstance(values, pyarrow.ChunkedArray):
        return Column(name, values)
    lazy = getattr(sys.modules.get("datasets.arrow_dataset"), "Column", ())
    path = []
    while isinstance(values, lazy):
        path.append(values.column_name)
        values = values.source
    return _of_dataset(name, values, path[::-1]) if path else None


def row_mapping(dataset: Any) -> Any:
    """The table of stored rows that a shuffled or selected Dataset has, or None."""
    return dataset._indices  # noqa: SLF001 (the public ways go through Python, a row at a time)


def _of_dataset(name: str, dataset: Any, path: list[str]) -> Column | None:
    style = dataset.format
    # A transform, or a format with options, may hand out other values than are stored.
    is_as_stored = style["type"] in (None, "numpy", "torch") and not style["format_kwargs"]
    if not is_as_stored:
        return None
    try:
        mapping = row_mapping(dataset)
    except AttributeError:  # an IterableDataset, or a `datasets` that keeps it elsewhere
        return None
    table = dataset.data.table.select(path[:1])
    for _ in path[1:]:
        table = table.flatten()
    rows = None if mapping is None else np.asarray(mapping.column(0)).view(np.int64)
    return Column(name, table.column(".".join(path)), rows, style["type"] == "torch")
