"""Batches of `Sequences` under the Trainer, with their boundaries and their targets intact.

transformers finds the documents from `position_ids` only if it has no `attention_mask` and no
cache, and under flash attention only in a batch of one row. Its collators add a mask, or put
positions and labels of their own in place of the items'.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from shardeck._base.checks import warn
from shardeck._torch.varlen import BOUNDARY_KEYS, Batch, boundaries, one_row

_IGNORED = -100
# Exact types, since a subclass may do more than pad and stack.
_STOCK = (
    transformers.DefaultDataCollator,
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorWithFlattening,
    transformers.DataCollatorForLanguageModeling,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
)


def is_stock(collator: Any) -> bool:
    """Whether it has nothing to add to labelled rows of one length."""
    is_known = collator is transformers.default_data_collator or type(collator) in _STOCK
    return is_known and not getattr(collator, "mlm", False)


class Form(NamedTuple):
    """What a batch needs beside its rows, to keep one model's attention inside the documents."""

    varlen: bool
    flash: bool
    without_cache: bool

    def batch(self, items: list[Batch], *, keep_rows: bool = False) -> Batch:
        if self.varlen:
            items = [{key: item[key] for key in item if key not in BOUNDARY_KEYS} for item in items]
        batch = transformers.default_data_collator(items)
        if self.varlen or self.flash:
            found = boundaries(batch["position_ids"], "transformers")
            if not self.varlen:  # Only state-space layers read it, and they want one row.
                del found["seq_idx"]
            batch |= found
        if self.without_cache:
            batch["use_cache"] = False
        return one_row(batch) if self.varlen and not keep_rows else batch


class Stacking(NamedTuple):
    """Takes a stock collator's place, but for items that a wrapper has left in need of one."""

    form: Form
    keep_rows: bool
    otherwise: "Watched"

    def __call__(self, items: list[Any]) -> Any:
        if _are_labelled_rows(items):
            batch = self.form.batch(items, keep_rows=self.keep_rows)
            if self.otherwise.uses_targets:
                _check_labels_are_used(batch)
            return batch
        if self.form.varlen:
            raise ValueError(
                'with varlen=True the Trainer needs Sequences of one length in style="transformers"'
                ", and no attention_mask: if a wrapper adds one, drop it. For other items, pass a "
                "data_collator of your own, such as torch's default_collate"
            )
        return self.otherwise(items)


class Watched(NamedTuple):
    """A collator whose batches stay as they are, with a warning if they lose what the items say."""

    collator: Any
    #: None if the documents need not be kept apart.
    form: Form | None
    #: Whether the loss is over `shift_labels`.
    uses_targets: bool

    def __call__(self, items: list[Any]) -> Any:
        # The collator may edit its items.
        positions, labels = _joined(items, "position_ids"), _joined(items, "labels")
        batch = self.collator(items)
        if hasattr(batch, "keys"):
            name = getattr(self.collator, "__name__", type(self.collator).__name__)
            if self.form and (leak := _leak(self.form, positions, batch)):
                warn(
                    f"the collator {name} {leak}, so documents attend to each other: give the "
                    'Trainer Sequences of one length in style="transformers", with no '
                    "attention_mask added and no data_collator, or pass isolate_documents=False "
                    "if that is meant"
                )
            if self.uses_targets and not is_stock(self.collator):
                _check_labels_are_used(batch)
            if labels is not None and _restores_targets(labels, batch):
                warn(
                    f"the collator {name} makes new labels, so targets that Sequences ignores are "
                    "trained on: keep the items' labels, or pass no data_collator"
                )
        return batch


def _are_labelled_rows(items: list[Any]) -> bool:
    if not all(hasattr(item, "keys") and "attention_mask" not in item for item in items):
        return False
    values = [item.get(key) for item in items for key in ("input_ids", "labels", "position_ids")]
    return all(np.ndim(value) == 1 for value in values) and len(set(map(len, values))) == 1


def _joined(items: list[Any], key: str) -> torch.Tensor | None:
    values = [item.get(key) if hasattr(item, "keys") else None for item in items]
    rows = [value for value in values if isinstance(value, torch.Tensor) and value.ndim == 1]
    return torch.cat(rows) if len(rows) == len(items) else None


def _leak(form: Form, positions: torch.Tensor | None, batch: Any) -> str | None:
    mask, given = batch.get("attention_mask"), batch.get("position_ids")
    if mask is not None:  # One with more dimensions, or with documents' numbers, may be theirs.
        is_padding = isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.max() <= 1
        return "gives an attention_mask, which overrides position_ids" if is_padding else None
    if not isinstance(given, torch.Tensor):
        return "gives no position_ids (remove_unused_columns may have dropped them)"
    if positions is not None and (given == 0).sum() < (positions == 0).sum():
        return "replaces the items' position_ids"
    if form.flash and len(given) > 1 and "cu_seq_lens_q" not in batch:
        return "gives flash attention several rows and no cu_seq_lens_q"
    if form.without_cache and not form.flash and batch.get("use_cache", True):
        return "leaves use_cache on, which overrides position_ids"
    return None


def _check_labels_are_used(batch: Any) -> None:
    labels, targets, positions = map(batch.get, ("labels", "shift_labels", "position_ids"))
    if not all(isinstance(each, torch.Tensor) for each in (labels, targets)):
        return
    if labels.shape != targets.shape:
        return
    differs = labels[..., 1:] != targets[..., :-1]
    if getattr(positions, "shape", None) == labels.shape:
        # Where rows were joined, only shift_labels has the last target of each.
        differs &= positions[..., 1:] != 0
    if differs.any():
        warn(
            "a batch's labels differ from its shift_labels, which the model uses in their place: "
            "have the collator or the dataset's wrapper change both, or drop shift_labels"
        )


def _restores_targets(labels: torch.Tensor, batch: Any) -> bool:
    given = batch.get("labels")
    if "shift_labels" in batch or not isinstance(given, torch.Tensor) or given.ndim != 2:
        return False
    if given.numel() != len(labels):
        return False
    restored = (labels.view(given.shape) == _IGNORED) & (given != _IGNORED)
    return bool(restored[:, 1:].any())
