"""The boundaries that variable-length attention takes, in each style's form."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from shardeck import _core

Batch: TypeAlias = dict[str, Any]

BOUNDARY_KEYS = (
    *("cu_seqlens", "max_seqlen", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)
MIXED = "Sequences with and without varlen=True cannot share a batch: give it to all or to none"


def boundaries(positions: torch.Tensor, style: str) -> Batch:
    """The keys that `varlen=True` adds to a batch with these rows of positions."""
    if style == "megatron":
        return _of_each_row(positions)
    offsets, longest = _offsets(positions)
    if style == "plain":
        return {"cu_seqlens": offsets, "max_seqlen": longest}
    numbers = np.arange(len(offsets) - 1, dtype=np.int32).repeat(np.diff(offsets.numpy()))
    return {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": torch.from_numpy(numbers).view(positions.shape),
    }


def _offsets(positions: torch.Tensor) -> tuple[torch.Tensor, int]:
    offsets, longest = _core.boundaries(positions.numpy().ravel(), positions.shape[-1])
    return torch.from_numpy(offsets), longest


def _of_each_row(positions: torch.Tensor) -> Batch:
    *rows, seq_len = positions.shape
    filled = np.full((*rows, seq_len + 1), seq_len, np.int32)
    longest = np.empty(rows, np.int32)
    for row in np.ndindex(*rows):
        offsets, longest[row] = _offsets(positions[row])
        filled[row][: len(offsets)] = offsets.numpy()
    return {"cu_seqlens": torch.from_numpy(filled), "max_seqlen": torch.from_numpy(longest)}


def one_row(batch: Batch) -> Batch:
    """With the rows of each tensor that has an entry a token laid end to end."""
    shape = batch["input_ids"].shape
    return {
        key: value.flatten(0, 1)[None] if getattr(value, "shape", ())[:2] == shape else value
        for key, value in batch.items()
    }


def varlen_batch(batch: Batch, style: str) -> Batch:
    batch = batch | boundaries(batch["position_ids"], style)
    return one_row(batch) if style == "transformers" else batch


def varlen_item(item: Batch, style: str) -> Batch:
    """An item with its own boundaries. torch's default collation makes a `varlen_batch` of such."""
    positions = item["position_ids"]
    item = item | boundaries(positions, style)
    if style == "megatron":  # whose boundaries are stacked like all else
        return item
    for key, value in item.items():
        if key in BOUNDARY_KEYS or (torch.is_tensor(value) and value.shape == positions.shape):
            item[key] = _Field.of(value, key, style, positions)
    return item


class _Field(torch.Tensor):
    """A tensor of an item, which torch's default collation leaves to `_collate`.

    The tensors are marked and not their dict, because wrappers often build a new one.
    """

    # Whatever is computed from it is an ordinary tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001 (as torch's Parameter)

    key: str
    style: str
    #: The item's, from which a batch's boundaries are found.
    positions: torch.Tensor

    @classmethod
    def of(cls, value: Any, key: str, style: str, positions: torch.Tensor) -> "_Field":
        field = torch.as_tensor(value).as_subclass(cls)
        field.key, field.style, field.positions = key, style, positions
        return field

    def __deepcopy__(self, memo: Any) -> "_Field":
        return self.of(self.clone(), self.key, self.style, self.positions.clone())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(torch.Tensor))


def _collate(fields: Sequence[Any], **_: Any) -> Any:
    key, style = fields[0].key, fields[0].style
    if key == "position_ids" and not all(isinstance(field, _Field) for field in fields):
        raise ValueError(MIXED)
    if key in BOUNDARY_KEYS:
        value = boundaries(torch.stack([field.positions for field in fields]), style)[key]
    else:
        value = torch.stack(list(fields))
    is_joined = style == "transformers" and getattr(value, "ndim", 0) == 2
    return value.view(1, -1) if is_joined else value


default_collate_fn_map[_Field] = _collate
