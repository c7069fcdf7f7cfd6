"""Batches on a device, each copied while the loop works on the one before."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from shardeck._base import show


def checked_device(device: Any) -> torch.device | None:
    if device is None:
        return None
    try:
        checked = torch.device(device)
    except (TypeError, RuntimeError):
        raise ValueError(
            f'device must be one such as "cuda" or "cuda:1", got {show(device)}'
        ) from None
    if checked.type == "cuda" and (checked.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {show(device)}, but this process sees {count} GPUs")
    return checked


def is_gpu(device: torch.device | None) -> bool:
    return device is not None and device.type == "cuda"


def current(device: torch.device | None) -> AbstractContextManager[Any]:
    """torch pins memory through the current GPU, and would take memory on another."""
    return torch.cuda.device(device) if is_gpu(device) else nullcontext()


class _Ahead(NamedTuple):
    batch: Any
    #: The tensors that the side stream has made, and its place after them.
    copies: list[torch.Tensor]
    copied: Any = None


class Placing(Iterator[Any]):
    """It holds one batch more than it has given. That batch's error waits for its turn."""

    def __init__(self, batches: Iterator[Any], device: torch.device) -> None:
        self.batches, self._device = batches, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream is not None:
            self._device = self._stream.device
        self._ahead: deque[_Ahead | Exception] = deque()

    def __next__(self) -> Any:
        while len(self._ahead) < 2 and not (self._ahead and isinstance(self._ahead[-1], Exception)):
            try:
                self._ahead.append(self._start(next(self.batches)))
            except Exception as error:
                self._ahead.append(error)
        if isinstance(self._ahead[0], Exception):
            raise self._ahead.popleft()  # type: ignore[misc]
        batch, copies, copied = self._ahead.popleft()  # type: ignore[misc]
        if copies:
            own = torch.cuda.current_stream(self._device)
            own.wait_event(copied)
            for tensor in copies:  # or the side stream could reuse its memory during the step
                tensor.record_stream(own)
        return batch

    def _start(self, batch: Any) -> _Ahead:
        device, stream, copies = self._device, self._stream, []

        def move(value: Any) -> Any:
            is_plain = type(value) is torch.Tensor and value.layout == torch.strided
            if stream is None or not (is_plain and value.is_cpu and not value.is_nested):
                return value.to(device)
            with torch.cuda.stream(stream):
                copies.append(value.pin_memory().to(device, non_blocking=True))
            return copies[-1]

        return _Ahead(_each_in(batch, move), copies, stream and stream.record_event())


def _each_in(value: Any, move: Callable[[Any], Any]) -> Any:
    """The same containers, with each tensor moved, and each other thing that has a `to`."""
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        moved.update({key: _each_in(each, move) for key, each in value.items()})
        return moved
    if callable(getattr(value, "to", None)):
        return move(value)
    if isinstance(value, list | tuple):
        items = [_each_in(each, move) for each in value]
        return getattr(type(value), "_make", type(value))(items)
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _each_in(getattr(value, field.name), move))
    return value
