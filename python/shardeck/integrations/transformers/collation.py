"""Batches of `Sequences` under the Trainer, with their boundaries and their targets intact.

transformers finds the documents from `position_ids` only if it has no `attention_mask` and no
cache, and under flash attention only in a batch of one row. Its collators add a mask, or put
positions and labels of their own in place of the items'.
"""

from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
import transformers

from shardeck._implicit import ACCEPT
from shardeck._sources import BOUNDARY_KEYS, Batch, boundaries, one_row

IGNORED = -100
_LABELLED = ("input_ids", "labels")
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
        batch = self.completed(transformers.default_data_collator(items))
        return one_row(batch) if self.varlen and not keep_rows else batch

    def completed(self, batch: Batch) -> Batch:
        if (self.varlen or self.flash) and "cu_seq_lens_q" not in batch:
            found = boundaries(batch["position_ids"], "transformers")
            if not self.varlen:  # Only state-space layers read it, and they want one row.
                del found["seq_idx"]
            batch.update(found)
        if self.without_cache:
            batch["use_cache"] = False
        return batch


class Watched(NamedTuple):
    """A collator whose batches are mended, or else refused, if they lose what the items say."""

    collator: Any
    #: Whether it is TRL's, which would make every token of an item without labels a target.
    needs_labels: bool
    #: None if the documents need not be kept apart.
    form: Form | None
    model_needs_mask: bool
    #: Why the model would mix documents, unless the collator makes a mask of its own for them.
    mixing: str | None
    #: What reads `shift_labels`.
    loss: Literal["model", "smoothing", None]
    #: Takes a stock collator's place, but for items that a wrapper has left in need of one.
    stacking: Form | None = None
    keep_rows: bool = False

    def __call__(self, items: list[Any]) -> Any:
        if self.stacking and _are_labelled_rows(items):
            batch: Any = self.stacking.batch(items, keep_rows=self.keep_rows)
            self._settle_targets(batch)
            return batch
        if self.stacking and self.stacking.varlen:
            raise ValueError(
                'with varlen=True the Trainer needs Sequences of one length in style="transformers"'
                ", and no attention_mask: if a wrapper adds one, drop it. For other items, pass a "
                "data_collator of your own, such as torch's default_collate"
            )
        if self.needs_labels and not all(key in item for item in items for key in _LABELLED):
            raise ValueError(
                "SFTTrainer needs input_ids and labels in every item: give each Sequences "
                'style="transformers"'
            )
        # The collator may edit its items.
        positions, labels = _joined(items, "position_ids"), _joined(items, "labels")
        has_targets = _joined(items, "shift_labels") is not None
        batch = self.collator(items)
        if not hasattr(batch, "keys"):
            return batch
        if not is_stock(self.collator):
            self._settle_targets(batch)
        if "shift_labels" not in batch or not self.loss:
            if labels is not None and _restores_targets(labels, batch):
                self._refuse("makes targets of tokens that Sequences ignores: keep the labels")
            if has_targets and self.loss == "smoothing":
                _follow_labels(batch)
        return self._isolated(self.form, positions, batch) if self.form else batch

    def _settle_targets(self, batch: Any) -> None:
        if self.loss == "smoothing" and _are_targets_stale(batch):
            _follow_labels(batch)
        elif self.loss == "model" and _are_targets_stale(batch):
            raise ValueError(
                "a batch's labels differ from its shift_labels, which the model uses in their "
                "place: have the collator or the wrapper change both, or drop shift_labels"
            )

    def _isolated(self, form: Form, positions: torch.Tensor | None, batch: Any) -> Any:
        mask, given = batch.get("attention_mask"), batch.get("position_ids")
        is_padding = isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.max() <= 1
        if mask is not None and not is_padding:  # It has more dimensions, or documents' numbers.
            return batch
        if self.mixing:
            raise ValueError(self.mixing)
        if is_padding and (self.model_needs_mask or not mask.all()):
            leak = "gives an attention_mask, which overrides position_ids"
        elif not isinstance(given, torch.Tensor):
            leak = "gives no position_ids (remove_unused_columns may have dropped them)"
        elif positions is not None and (given == 0).sum() < (positions == 0).sum():
            leak = "replaces the items' position_ids"
        else:
            batch.pop("attention_mask", None)  # All ones, it does nothing but hide the positions.
            return form.completed(batch)
        self._refuse(
            f"{leak}, so documents would attend to each other: give the Trainer Sequences of one "
            f'length in style="transformers", and no data_collator, {ACCEPT}'
        )

    def _refuse(self, what: str) -> NoReturn:
        name = getattr(self.collator, "__name__", type(self.collator).__name__)
        raise ValueError(f"the collator {name} {what}")


class Bounded(NamedTuple):
    """Finds tokens that a model has no embedding for on the CPU, before a GPU can assert."""

    collator: Any
    size: int
    keys: tuple[str, ...]
    model: str

    def __call__(self, items: list[Any]) -> Any:
        batch = self.collator(items)
        for key in self.keys if hasattr(batch, "keys") else ():
            ids = batch.get(key)
            is_on_host = isinstance(ids, torch.Tensor) and ids.is_cpu and ids.numel() > 0
            if is_on_host and not ids.is_floating_point() and ids.long().max() >= self.size:
                raise ValueError(
                    f"{key} has token {ids.long().max():,}, but {self.model} has a vocabulary of "
                    f"{self.size:,}: tokenize with the model's own tokenizer, or call "
                    "resize_token_embeddings"
                )
        return batch


def _are_labelled_rows(items: list[Any]) -> bool:
    if not all(hasattr(item, "keys") and "attention_mask" not in item for item in items):
        return False
    values = [item.get(key) for item in items for key in (*_LABELLED, "position_ids")]
    return all(np.ndim(value) == 1 for value in values) and len(set(map(len, values))) == 1


def _joined(items: list[Any], key: str) -> torch.Tensor | None:
    values = [item.get(key) if hasattr(item, "keys") else None for item in items]
    rows = [value for value in values if isinstance(value, torch.Tensor) and value.ndim == 1]
    return torch.cat(rows) if len(rows) == len(items) else None


def _follow_labels(batch: Any) -> None:
    """Makes `shift_labels` anew, unless a collator has shifted the labels itself."""
    batch.pop("shift_labels", None)
    labels, ids = batch["labels"], batch["input_ids"]
    if labels.shape == ids.shape and ((labels == ids) | (labels == IGNORED)).all():
        batch["shift_labels"] = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)


def _are_targets_stale(batch: Any) -> bool:
    labels, targets, positions = map(batch.get, ("labels", "shift_labels", "position_ids"))
    if not all(isinstance(each, torch.Tensor) for each in (labels, targets)):
        return False
    if labels.shape != targets.shape:
        return bool(labels.ndim == targets.ndim)  # Fewer are classes of whole sequences.
    differs = labels[..., 1:] != targets[..., :-1]
    if getattr(positions, "shape", None) == labels.shape:
        # Where rows were joined, only shift_labels has the last target of each.
        differs &= positions[..., 1:] != 0
    return bool(differs.any()) and not torch.equal(labels, targets)


def _restores_targets(labels: torch.Tensor, batch: Any) -> bool:
    given = batch.get("labels")
    if not isinstance(given, torch.Tensor) or given.ndim != 2 or given.numel() != len(labels):
        return False
    restored = (labels.view(given.shape) == IGNORED) & (given != IGNORED)
    return bool(restored[:, 1:].any())
