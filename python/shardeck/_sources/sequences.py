"""A corpus's sequences as a source: reading their tokens, and writing a batch's tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardeck import _core
from shardeck._base import checks
from shardeck._corpus import Cutting, warn_of_cost
from shardeck._sources.adapter import source_of
from shardeck._sources.draws import Draws
from shardeck._sources.source import Source, Ticket
from shardeck._sources.varlen import BOUNDARY_KEYS, MIXED, Batch, varlen_batch, varlen_item

# Each style's keys for the inputs, the targets, the positions, and any labels or mask.
_KEYS = {
    "plain": ("input_ids", "targets", "position_ids"),
    # A model that is given shift_labels uses them as they are. If a collator drops them, it shifts
    # the labels itself, and loses only the last target.
    "transformers": ("input_ids", "shift_labels", "position_ids", "labels"),
    "megatron": ("tokens", "labels", "position_ids", "loss_mask"),
}
STYLES = tuple(_KEYS)
_IGNORED, _ROWS_SEARCHED = -100, 1024


class _Rows(Source):
    """Sequences of one length and style, from one corpus or many, written into one batch."""

    is_pure = True

    def __init__(self, parts: list["SequenceSource"], table: _core.SourceTable) -> None:
        self.seq_len: int = parts[0].seq_len
        self.style: str = parts[0].style
        self.varlen: bool = parts[0].varlen
        has_labels, has_mask = self.style == "transformers", self.style == "megatron"
        self._list = _core.SequenceList([part.core for part in parts], has_labels, has_mask)
        self._table, self._waits = table, [part.reads_by_ranges for part in parts]

    def __len__(self) -> int:
        return self._table.starts[-1]

    def will_need(self, draws: Draws) -> list[Ticket]:
        routed = draws.routed(self._table)
        waits = any(self._waits[number] for number in routed.numbers())
        return [self._list.will_need(routed, draws.counts)] if waits else []

    def _tensors(self, draws: Draws, is_item: bool) -> Batch:
        arrays = self._list.read(draws.routed(self._table), draws.counts, is_item)
        return dict(zip(_KEYS[self.style], map(torch.from_numpy, arrays)))  # noqa: B905 (quicker)

    def fetch(self, draws: Draws) -> list[Any]:
        if len(draws.indices) == 1:
            items = [self._tensors(draws, is_item=True)]
        else:
            batch = self._tensors(draws, is_item=False)
            rows = zip(*map(torch.unbind, batch.values()), strict=True)
            items = [dict(zip(batch, row)) for row in rows]  # noqa: B905 (quicker)
        return [varlen_item(item, self.style) for item in items] if self.varlen else items

    def fetch_stacked(self, draws: Draws) -> Batch:
        batch = self._tensors(draws, is_item=False)
        return varlen_batch(batch, self.style) if self.varlen else batch


class SequenceSource(Cutting, _Rows):
    def __init__(self, style: str, varlen: bool, *cutting: Any) -> None:
        if not isinstance(style, str) or style not in STYLES:
            raise ValueError(f"style must be one of {STYLES}, got {checks.show(style)}")
        self.style, self.varlen = style, checks.flag("varlen", varlen)
        Cutting.__init__(self, *cutting)
        _Rows.__init__(self, [self], _core.SourceTable([len(self)]))
        self.varies_by_lap = bool(self.shuffle or self.is_rest)
        if self.lost:
            self._check_has_targets()
            checks.warn(self.lost)
        warn_of_cost(self)

    def _check_has_targets(self) -> None:
        count = min(len(self), _ROWS_SEARCHED) * self.has_loss_masks
        rows = (Draws(row) for row in np.linspace([0], [len(self) - 1], count, dtype=np.int64))
        targets = (self._tensors(row, is_item=True) for row in rows)
        if count and not any(map(_has_target, targets)):
            raise ValueError(
                f"{self.lost}. That leaves no target in {count:,} rows, as the loss masks are 0 "
                'in all that is kept: use a greater seq_len, or too_long="split"'
            )

    def __getstate__(self) -> dict[str, Any]:
        """With the lengths, so that no other process repeats the pass over them."""
        return super().__getstate__() | {"core": self.core.lengths(), "_list": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._cut(state["core"])
        _Rows.__init__(self, [self], self._table)

    def join(self, sources: list[Source], table: _core.SourceTable) -> Source | None:
        parts = [each for each in sources if isinstance(each, SequenceSource)]
        for other in parts:
            if (other.seq_len, other.style) != (self.seq_len, self.style):
                raise ValueError(
                    f"sequences of {other.seq_len:,} tokens in the style {other.style!r} cannot "
                    f"share a batch with ones of {self.seq_len:,} in the style {self.style!r}"
                )
        is_alike = len(parts) == len(sources) and all(each.varlen == self.varlen for each in parts)
        return _Rows(parts, table) if is_alike else None

    def mend(self, item: Any) -> Any:
        """The boundaries follow the new positions."""
        if not self.varlen:
            return item
        fields, key = item if isinstance(item, Mapping) else {}, _KEYS[self.style][0]
        pair: Any = (positions := fields.get("position_ids")), fields.get(key, positions)
        is_aligned = all(map(torch.is_tensor, pair)) and pair[0].shape == pair[1].shape
        if not (is_aligned and pair[0].dtype == torch.int64):
            raise ValueError(
                f"with varlen=True, fn must return a dict whose position_ids are an int64 tensor "
                f"as long as its tensor of {key}, but it returned {checks.show(item)}"
            )
        return varlen_item({key: item[key] for key in item if key not in BOUNDARY_KEYS}, self.style)


def _has_target(item: Batch) -> bool:
    if "loss_mask" in item:
        return bool(item["loss_mask"].any())
    return bool((item["targets" if "targets" in item else "shift_labels"] != _IGNORED).any())


def sequences_in(dataset: Any) -> list[SequenceSource]:
    found = (leaf.source for leaf in source_of(dataset).leaves)
    return [each for each in found if isinstance(each, SequenceSource)]


def check_can_mix(dataset: Any) -> None:
    if len({each.varlen for each in sequences_in(dataset)}) > 1:
        raise ValueError(MIXED)
