"""What `Corpus.write` is given, as batches: of one document, or of many from Arrow."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks
from shardeck._formats import arrow_lists

# So that a column of one huge chunk is not converted all at once.
_ROWS_AT_ONCE = 4096


class Batch(NamedTuple):
    #: The argument that it came from, and its first document's number there.
    argument: str
    first: int
    values: NDArray[Any]
    lengths: Sequence[int]

    def name_of(self, place: int) -> str:
        """Of the document that holds a value."""
        within = np.searchsorted(np.cumsum(self.lengths), place, "right")
        return f"{self.argument}[{self.first + within}]"


def batches(argument: str, given: Any) -> Iterator[Batch]:
    """`argument` is "documents" or "loss_masks". It refuses at once what is not iterable."""
    if isinstance(given, (str, getattr(sys.modules.get("datasets"), "Dataset", str))):
        raise TypeError(
            f"{argument} must hold a list or an array for each document, got {checks.show(given)}: "
            "of a table, pass one column, as table[name]"
        )
    try:
        items = iter(_in_bulk(given))
    except TypeError:
        raise TypeError(f"{argument} must be iterable, got {checks.show(given)}") from None
    return _batches(argument, items)


def _in_bulk(given: Any) -> Any:
    datasets, source = sys.modules.get("datasets"), getattr(given, "source", None)
    if datasets and isinstance(source, datasets.Dataset) and source.format["type"] != "custom":
        tables = source.select_columns(given.column_name).with_format("arrow")
        if _is_arrow_batch(tables.data.table.column(0)):
            return tables.iter(_ROWS_AT_ONCE)
    return [given] if _is_arrow_batch(given) else given


def _is_arrow_batch(item: Any) -> bool:
    if not type(item).__module__.startswith("pyarrow"):
        return False
    arrow = sys.modules["pyarrow"]
    if isinstance(item, arrow.Array | arrow.ChunkedArray):
        return arrow_lists.holds_lists(item.type, of_masks=True)
    return isinstance(item, arrow.Table | arrow.RecordBatch)


def _batches(argument: str, items: Iterable[Any]) -> Iterator[Batch]:
    first, of_masks = 0, argument == "loss_masks"
    for item in items:
        if not _is_arrow_batch(item):
            values = checks.vector(f"{argument}[{first}]", item, integers=not of_masks)
            yield Batch(argument, first, values, (values.size,))
            first += 1
            continue
        column = (
            arrow_lists.only_column(item, of_masks=of_masks) if hasattr(item, "schema") else item
        )
        if not arrow_lists.holds_lists(column.type, of_masks=of_masks):
            raise TypeError(f"{argument} must hold lists of integers, got {column.type}")
        for chunk in getattr(column, "chunks", [column]):
            for start in range(0, len(chunk), _ROWS_AT_ONCE):
                lists = chunk[start : start + _ROWS_AT_ONCE]
                name = f"{argument}[{first}:{first + len(lists)}]"
                values, offsets = arrow_lists.flattened(name, lists)
                yield Batch(argument, first, values, np.diff(offsets).tolist())
                first += len(lists)
