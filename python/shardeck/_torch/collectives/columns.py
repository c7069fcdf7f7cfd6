"""Results as columns: the tensors and lists inside nested dicts and tuples, and their bytes."""

import copyreg
import io
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from shardeck._base import Indices, show

Column: TypeAlias = torch.Tensor | np.ndarray[Any, Any] | list[Any]
#: A masked array travels as two columns, and this ends the name of the second.
MASK = ".mask"


class Header(NamedTuple):
    """What the other ranks must know of a column in order to receive it."""

    #: In words. It must be equal on all ranks.
    kind: str
    row_bytes: int
    row_shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device_type: str = "cpu"


def find_columns(values: Any, name: str = "values") -> Iterator[tuple[str, Column]]:
    is_array = isinstance(values, torch.Tensor | np.ndarray) and values.ndim
    if isinstance(values, Mapping | tuple):
        for key, item in values.items() if isinstance(values, Mapping) else enumerate(values):
            yield from find_columns(item, f"{name}[{key!r}]")
    elif is_array and isinstance(values, np.ma.MaskedArray):
        yield name, values.data
        yield name + MASK, np.ma.getmaskarray(values)
    elif is_array or isinstance(values, list):
        yield name, values
    else:
        raise TypeError(f"{name} must be a tensor or list with a row a sample, got {show(values)}")


def rebuild(values: Any, columns: Mapping[str, Any], name: str = "values") -> Any:
    """The nesting of `values`, around other columns. Around none, any process can unpickle it."""
    if isinstance(values, Mapping):
        return {key: rebuild(item, columns, f"{name}[{key!r}]") for key, item in values.items()}
    if isinstance(values, tuple):
        items = [rebuild(item, columns, f"{name}[{at}]") for at, item in enumerate(values)]
        return getattr(values, "_make", tuple)(items) if columns else tuple(items)
    if name + MASK in columns:
        return np.ma.MaskedArray(columns[name], columns[name + MASK])
    return columns.get(name)


def take(column: Column, rows: Indices) -> Column:
    return [column[row] for row in rows.tolist()] if isinstance(column, list) else column[rows]


def as_tensor(rows: Column) -> torch.Tensor:
    return rows.detach() if isinstance(rows, torch.Tensor) else torch.from_numpy(np.array(rows))


def as_bytes(row: object) -> bytes:
    if not isinstance(row, torch.Tensor):
        return pickled(row, [])
    return row.detach().cpu().clone().reshape(-1).view(torch.uint8).numpy().tobytes()


def header_of(column: Column) -> Header:
    if isinstance(column, list):
        # A trial, so that a failure comes while it can still be reported.
        size = sum(len(pickled(column[at : at + 256], [])) for at in range(0, len(column), 256))
        return Header("a list", size // max(len(column), 1))
    tensor = as_tensor(column if isinstance(column, torch.Tensor) else column[:0])
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not is_dense or type(tensor) is not torch.Tensor:
        raise TypeError(f"tensors must be plain and dense, got {show(column)}")
    noun, shape = "a tensor" if isinstance(column, torch.Tensor) else "an array", tensor.shape[1:]
    kind, size = f"{noun} of {tensor.dtype} with {tensor.ndim} dimensions", math.prod(shape)
    return Header(kind, size * tensor.itemsize, tuple(shape), tensor.dtype, tensor.device.type)


def pickled(rows: object, devices: list[torch.device]) -> bytes:
    """It adds the devices of the tensors in `rows` to `devices`."""

    def reduce(item: torch.Tensor) -> Any:
        if item.layout != torch.strided or item.is_nested:
            return item.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if item.device not in devices:
            devices.append(item.device)
        # A tensor is pickled with its whole storage, which for one row is its whole batch.
        alone = (item.detach() if item.is_meta else item.detach().cpu()).clone()
        return _on_device, (item.device, *alone.__reduce_ex__(pickle.DEFAULT_PROTOCOL))

    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: reduce}
    pickler.dump(rows)
    return buffer.getvalue()


class Unpickler(pickle.Unpickler):
    """Puts tensors on this process's `devices`. Plain pickle would open every sender's GPU."""

    def __init__(self, data: bytes, devices: Sequence[torch.device]) -> None:
        super().__init__(io.BytesIO(data))
        self._devices = devices

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_on_device, own=self._devices) if found is _on_device else found


def _on_device(
    device: torch.device, make: Callable[..., Any], arguments: Any, *, own: Sequence[torch.device]
) -> Any:
    return make(*arguments).to(nearest(device, own))


def nearest(device: torch.device, own: Sequence[torch.device]) -> torch.device:
    """One of `own` that has the same type, or else the current device of that type."""
    if device in own:
        return device
    return next((ours for ours in own if ours.type == device.type), torch.device(device.type))
