"""Sending every rank's rows straight to their places in the result, in rounds that bound memory."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from shardeck._base import Indices
from shardeck._torch.collectives import columns
from shardeck._torch.collectives.columns import Column, Header

# A round's bytes, over all processes: a share of the result's, within these limits.
_SHARE, _SMALLEST_ROUND, _LARGEST_ROUND = 1 / 8, 2**19, 2**26
# torch cannot scatter every dtype, but it can scatter one of each size.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def all_objects(item: object, groups: Sequence[Any]) -> list[Any]:
    """An all-gather over one process group, or over each dimension of a mesh in turn."""
    items = [item]
    for group in groups:
        parts: list[Any] = [None] * group.size()
        dist.all_gather_object(parts, items, group=group)
        items = [item for part in parts for item in part]
    return items


def _all_bytes(data: torch.Tensor, groups: Sequence[Any], device_type: str) -> torch.Tensor:
    """Stacks equally long byte tensors, in the order of `all_objects`.

    `device_type` is where all ranks would like to exchange them. A group that cannot, such as
    NCCL's for the CPU, uses a device that it can.
    """
    stacked = data[None]
    for group in groups:
        usable = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
        chosen = device_type if device_type in usable else usable[0]
        if stacked.device.type != chosen:
            stacked = stacked.to(chosen)
        parts = stacked.new_empty((group.size(), *stacked.shape))
        dist.all_gather(list(parts), stacked, group=group)
        stacked = parts.flatten(0, 1)
    return stacked


class Party(NamedTuple):
    groups: Sequence[Any]
    #: The rows that each process sends, in the order of `all_objects`.
    counts: list[int]
    #: This process's place among them.
    own: int


class _List:
    def __init__(self, party: Party) -> None:
        self._groups = party.groups
        self._devices: list[torch.device] = []
        self.result: list[Any] = [None] * sum(party.counts)

    def receive(self, rows: Column, places: Mapping[int, torch.Tensor]) -> None:
        parts = all_objects(columns.pickled(rows, self._devices), self._groups)
        for sender, own in places.items():
            sent = columns.Unpickler(parts[sender], self._devices).load()
            for place, row in zip(own.tolist(), sent, strict=True):
                self.result[place] = row


class _Tensor:
    def __init__(
        self, party: Party, name: str, own: Column, headers: Mapping[int, Header], pad_value: float
    ) -> None:
        self._groups, self._headers = party.groups, headers
        model = next(iter(headers.values()))
        device = torch.device(model.device_type)
        if isinstance(own, torch.Tensor) and own.device.type == device.type:
            device = own.device
        shapes = {header.row_shape for header in headers.values()}
        widest = map(max, zip(*shapes, strict=True))
        self._rows = torch.empty((sum(party.counts), *widest), dtype=model.dtype, device=device)
        if len(shapes) > 1:
            _pad(self._rows, name, True if name.endswith(columns.MASK) else pad_value)
        self.result = self._rows.numpy() if model.kind.startswith("an array") else self._rows

    def receive(self, rows: Column, places: Mapping[int, torch.Tensor]) -> None:
        device, word = self._rows.device, _WORDS[self._rows.itemsize]
        sizes = {at: len(own) * self._headers[at].row_bytes for at, own in places.items()}
        longest = max(sizes.values())
        # As bytes, since no back end has every dtype. Rounded up, so that every part is aligned.
        data = torch.zeros(longest + 16 - longest % 16, dtype=torch.uint8, device=device)
        if len(rows):
            sent = columns.as_tensor(rows)
            data.view(self._rows.dtype)[: sent.numel()].view(sent.shape).copy_(sent)
        parts = _all_bytes(data, self._groups, device.type).to(device)
        for sender, own in places.items():
            shape = self._headers[sender].row_shape
            block = parts[sender, : sizes[sender]].view(word).view(len(own), *shape)
            where: Any = (own.to(device), *map(slice, shape))
            self._rows.view(word)[where] = block


def _pad(rows: torch.Tensor, name: str, value: float) -> None:
    if not (rows.is_floating_point() or rows.is_complex()):
        limits = None if rows.dtype == torch.bool else torch.iinfo(rows.dtype)
        low, high = (limits.min, limits.max) if limits else (0, 1)
        if not low <= value <= high or value != int(value):
            raise ValueError(
                f"gather: {name} needs padding, but {rows.dtype} cannot hold pad_value={value}"
            )
    rows.fill_(value)


def _in_pieces(runs: Iterable[Indices], size: int) -> Iterator[Indices]:
    """The same numbers, `size` at a time."""
    held, count = [np.empty(0, np.int64)], 0
    for run in runs:
        while count + len(run) >= size:
            yield np.concatenate([*held, run[: size - count]])
            held, run, count = held[:1], run[size - count :], 0
        held.append(run)
        count += len(run)
    yield np.concatenate(held)


def _rounds(
    party: Party, own_runs: Iterable[Indices], row_bytes: int
) -> Iterator[tuple[int, dict[int, torch.Tensor]]]:
    """Exchanges a number for each row. Yields a round's first row, and each sender's numbers."""
    budget = min(max(sum(party.counts) * row_bytes * _SHARE, _SMALLEST_ROUND), _LARGEST_ROUND)
    size = math.ceil(budget / len(party.counts) / (row_bytes + torch.int64.itemsize))
    pieces = _in_pieces(own_runs, size)
    for first in range(0, max(party.counts), size):
        counts = [min(max(count - first, 0), size) for count in party.counts]
        sent = torch.zeros(max(counts), dtype=torch.int64, device="cpu")
        if count := counts[party.own]:
            sent[:count] = torch.from_numpy(next(pieces))
        parts = _all_bytes(sent.view(torch.uint8), party.groups, "cpu").cpu().view(torch.int64)
        yield first, {at: parts[at, :count] for at, count in enumerate(counts) if count}


def assemble(
    party: Party,
    own: Mapping[str, Column],
    headers: Mapping[str, Mapping[int, Header]],
    own_places: Iterable[Indices],
    pad_value: float,
) -> dict[str, Column] | None:
    """The whole columns; or None on every process, if two rows were sent to one place.

    `headers` has each column's header on each process that sends rows, or on any one. `own_places`
    says where in the result each of the `own` rows goes, in runs of any length.
    """
    targets = {
        name: _List(party)
        if next(iter(sent.values())).dtype is None
        else _Tensor(party, name, own.get(name, []), sent, pad_value)
        for name, sent in headers.items()
    }
    row_bytes = sum(max(header.row_bytes for header in sent.values()) for sent in headers.values())
    is_filled = torch.zeros(sum(party.counts), dtype=torch.bool, device="cpu")
    for first, places in _rounds(party, own_places, row_bytes):
        for filled in places.values():
            is_filled[filled] = True
        count = len(places.get(party.own, ()))
        for name, target in targets.items():
            target.receive(own[name][first : first + count] if count else [], places)
    return {name: target.result for name, target in targets.items()} if is_filled.all() else None


def joined(party: Party, own_runs: Iterable[Indices]) -> Indices:
    """Every process's numbers, end to end."""
    numbers, starts = np.empty(sum(party.counts), np.int64), [0, *accumulate(party.counts)]
    for first, parts in _rounds(party, own_runs, 0):
        for at, part in parts.items():
            numbers[starts[at] + first :][: len(part)] = part.numpy()
    return numbers
