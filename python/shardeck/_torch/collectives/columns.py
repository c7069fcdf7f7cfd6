"""Results as columns: the tensors and lists inside nested dicts and tuples."""

import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from shardeck._base.checks import show
from shardeck._torch.collectives.exchange import all_bytes


class Header(NamedTuple):
    """What the other ranks must know of a column in order to receive it."""

    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    device_type: str = "cpu"
    #: A list's objects travel here. They are pickled early, so that a failure can be reported.
    pickled: bytes = b""

    def describe(self) -> str:
        if self.dtype is None:
            return "a list"
        return f"{self.kind} of {self.dtype} with {len(self.shape)} dimensions"


Column: TypeAlias = torch.Tensor | np.ndarray[Any, Any] | list[Any]


def find_columns(values: Any, name: str = "values") -> Iterator[tuple[str, Column]]:
    if isinstance(values, Mapping | tuple):
        for key, item in values.items() if isinstance(values, Mapping) else enumerate(values):
            yield from find_columns(item, f"{name}[{key!r}]")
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
    return columns.get(name)


def _as_tensor(column: Column) -> torch.Tensor:
    return (
        column.detach() if isinstance(column, torch.Tensor) else torch.from_numpy(np.array(column))
    )


def header_of(column: Column) -> Header:
    if isinstance(column, list):
        return Header("a list", (len(column),), pickled=pickle.dumps(column))
    tensor = _as_tensor(column)
    if tensor.layout != torch.strided or type(tensor) is not torch.Tensor:
        raise TypeError(f"tensors must be plain and dense, got {show(column)}")
    kind = "a tensor" if isinstance(column, torch.Tensor) else "an array"
    return Header(kind, tuple(tensor.shape), tensor.dtype, tensor.device.type)


def concatenate(
    column: Column | None,
    headers: Sequence[Header | None],
    model: Header,
    sequence: torch.Tensor,
    groups: Sequence[Any],
    pad_value: float,
) -> Column:
    """Joins the ranks' columns, and takes their rows in `sequence`.

    Args:
        column: This process's rows, or None if it has none.
        headers: Every process's header; None for those whose rows are not wanted.
        model: The header of a column that has rows.
    """
    if model.dtype is None:
        rows = [row for header in headers if header for row in pickle.loads(header.pickled)]
        return [rows[at] for at in sequence.tolist()]
    is_tensor = isinstance(column, torch.Tensor) and column.device.type == model.device_type
    device = column.device if is_tensor else torch.device(model.device_type)  # type: ignore[union-attr]
    shapes = [header.shape for header in headers if header]
    item_size = model.dtype.itemsize
    # As bytes, since no back end has every dtype. Rounded up, so that every part is aligned.
    longest = max((math.prod(shape) for shape in shapes), default=0) * item_size
    data = torch.zeros(longest + 16 - longest % 16, dtype=torch.uint8, device=device)
    if column is not None and len(column):
        own = _as_tensor(column).reshape(-1)[: longest // item_size]
        data[: own.numel() * item_size].view(model.dtype).copy_(own)
    parts = all_bytes(data, groups, model.device_type).to(device)

    trailing = [max(sizes) for sizes in zip(*shapes or [model.shape], strict=True)][1:]
    joined = torch.empty((len(sequence), *trailing), dtype=model.dtype, device=device)
    if any(list(shape[1:]) != trailing for shape in shapes):
        joined.fill_(pad_value)
    start = 0
    for part, header in zip(parts, headers, strict=True):
        if header:
            block = part[: math.prod(header.shape) * item_size].view(model.dtype).view(header.shape)
            joined[(slice(start, start + len(block)), *map(slice, header.shape[1:]))] = block
            start += len(block)
    joined = joined[sequence.to(device)]
    return joined.numpy() if model.kind == "an array" else joined
