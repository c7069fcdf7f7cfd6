"""Listed rows as bytes, with each tensor in them rebuilt on a device of the receiver's.

Plain pickle would rebuild it on the sender's GPU, so that every rank would open every GPU.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch


def nearest(device: torch.device, own: Sequence[torch.device]) -> torch.device:
    """One of `own` that has the same type, or else the current device of that type."""
    if device in own:
        return device
    return next((ours for ours in own if ours.type == device.type), torch.device(device.type))


def _rebuild(
    device: torch.device,
    make: Callable[..., torch.Tensor],
    arguments: tuple[Any, ...],
    own: Sequence[torch.device] = (),
) -> torch.Tensor:
    return make(*arguments).to(nearest(device, own))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, devices: list[torch.device]) -> None:
        super().__init__(file)
        self._devices = devices

    def reducer_override(self, item: Any) -> Any:
        if type(item) is not torch.Tensor or item.layout != torch.strided or item.is_nested:
            return NotImplemented
        if item.device not in self._devices:
            self._devices.append(item.device)
        # A tensor is pickled with its whole storage, which for one row is its whole batch.
        alone = (item.detach() if item.is_meta else item.detach().cpu()).clone()
        return _rebuild, (item.device, *alone.__reduce_ex__(pickle.DEFAULT_PROTOCOL))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, devices: Sequence[torch.device]) -> None:
        super().__init__(io.BytesIO(data))
        self._devices = devices

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_rebuild, own=self._devices) if found is _rebuild else found


def pickled(rows: object, devices: list[torch.device] | None = None) -> bytes:
    """It adds the devices of the tensors in `rows` to `devices`."""
    _Pickler(buffer := io.BytesIO(), [] if devices is None else devices).dump(rows)
    return buffer.getvalue()


def unpickled(data: bytes, devices: Sequence[torch.device]) -> Any:
    """`devices` are those that this process's own rows are on."""
    return _Unpickler(data, devices).load()
