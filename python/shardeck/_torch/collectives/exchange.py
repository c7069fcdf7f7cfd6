"""All-gathers over one process group, or over each dimension of a mesh in turn."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Item = TypeVar("_Item")


def all_objects(item: _Item, groups: Sequence[Any]) -> list[_Item]:
    items = [item]
    for group in groups:
        parts: list[Any] = [None] * group.size()
        dist.all_gather_object(parts, items, group=group)
        items = [item for part in parts for item in part]
    return items


def all_bytes(data: torch.Tensor, groups: Sequence[Any], device_type: str) -> torch.Tensor:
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


def name_ranks(ranks: Iterable[int]) -> str:
    first, *rest = sorted(ranks)
    more = f" and {len(rest) - 7} more" if len(rest) > 7 else ""
    return f"rank{'s' if rest else ''} {', '.join(map(str, [first, *rest[:7]]))}{more}"
