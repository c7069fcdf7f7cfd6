"""Results as columns: the tensors and lists inside nested dicts and tuples."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from shardeck._base import Indices, show
from shardeck._torch.collectives.pickling import pickled

#: A masked array travels as two columns, and this ends the name of the second.
MASK = ".mask"


class Header(NamedTuple):
    """What the other ranks must know of a column in order to receive it."""

    kind: str
    #: Of one row.
    shape: tuple[int, ...]
    row_bytes: int
    dtype: torch.dtype | None = None
    device_type: str = "cpu"

    def describe(self) -> str:
        if self.dtype is None:
            return "a list"
        return f"{self.kind} of {self.dtype} with {len(self.shape) + 1} dimensions"


Column: TypeAlias = torch.Tensor | np.ndarray[Any, Any] | list[Any]


def find_columns(values: Any, name: str = "values") -> Iterator[tuple[str, Column]]:
    if isinstance(values, Mapping | tuple):
        for key, item in values.items() if isinstance(values, Mapping) else enumerate(values):
            yield from find_columns(item, f"{name}[{key!r}]")
    elif isinstance(values, np.ma.MaskedArray) and values.ndim:
        yield name, values.data
        yield name + MASK, np.ma.getmaskarray(values)
    elif isinstance(values, list) or (
        isinstance(values, torch.Tensor | np.ndarray) and values.ndim
    ):
        yield name, values
    else:
        raise TypeError(f"{name} must be a tensor or list with a row a sample, got {show(values)}")


def rebuild(values: Any, columns: Mapping[str, Any], name: str = "values") -> Any:
    """The nesting of `values`, around other columns."""
    if isinstance(values, Mapping):
        return {key: rebuild(item, columns, f"{name}[{key!r}]") for key, item in values.items()}
    if isinstance(values, tuple):
        items = [rebuild(item, columns, f"{name}[{at}]") for at, item in enumerate(values)]
        return getattr(values, "_make", tuple)(items)
    if name + MASK in columns:
        return np.ma.MaskedArray(columns[name], columns[name + MASK])
    return columns.get(name)


def take(column: Column, rows: slice | Indices) -> Column:
    if isinstance(column, list) and not isinstance(rows, slice):
        return [column[row] for row in rows.tolist()]
    taken: Column = column[rows]
    return taken


def as_tensor(column: Column) -> torch.Tensor:
    return (
        column.detach() if isinstance(column, torch.Tensor) else torch.from_numpy(np.array(column))
    )


def row_as_bytes(column: Column, row: int) -> bytes:
    item = column[row]
    if not isinstance(item, torch.Tensor):
        return pickled(item)
    return item.detach().cpu().clone().reshape(-1).view(torch.uint8).numpy().tobytes()


def header_of(column: Column) -> Header:
    if isinstance(column, list):
        # A trial, so that a failure comes while it can still be reported.
        size = sum(len(pickled(column[at : at + 256])) for at in range(0, len(column), 256))
        return Header("a list", (), size // max(len(column), 1))
    tensor = as_tensor(column if isinstance(column, torch.Tensor) else column[:0])
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not is_dense or type(tensor) is not torch.Tensor:
        raise TypeError(f"tensors must be plain and dense, got {show(column)}")
    kind, shape = "a tensor" if isinstance(column, torch.Tensor) else "an array", tensor.shape[1:]
    size = math.prod(shape) * tensor.itemsize
    return Header(kind, tuple(shape), size, tensor.dtype, tensor.device.type)
