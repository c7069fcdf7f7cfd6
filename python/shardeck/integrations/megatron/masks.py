"""A batch's positions and masks, as Megatron's flags ask for them, if those suit the data."""

from typing import Any

import torch
from megatron.core.datasets.megatron_dataset import MegatronDataset
from megatron.core.datasets.utils import Split
from torch.utils.data import default_collate

from shardeck._sources import Batch, SequenceSource, boundaries

_KEYS = ("tokens", "labels", "loss_mask", "position_ids")
MASKING = "--dataloader-inter-document-masking"
_PACKED = "packed Sequences", "a packed document may lack, or hold after each turn"
_REST = "Sequences with after=", "the pieces of a rest lack"


class _NoData(MegatronDataset):  # type: ignore[misc]
    __len__ = __getitem__ = None


class Masks:
    """A loader's `collate_fn`. Its fields have the names of Megatron's settings."""

    def __init__(self, config: Any) -> None:
        self.sequence_length, self.eod = config.sequence_length, config.tokenizer.eod
        # By Megatron's own rule, which ignores a pad token that is also another special token.
        pad = _NoData(None, None, None, None, Split.train, config)._pad_token_id  # noqa: SLF001 (the rule is nowhere else)
        self.pad = pad if pad is not None and pad >= 0 else None
        self.eod_mask_loss = config.eod_mask_loss
        self.reset_position_ids = config.reset_position_ids
        self.inter_document_masking = config.inter_document_masking
        has_mask = config.create_attention_mask and not config.inter_document_masking
        self.create_attention_mask = has_mask
        self.reset_attention_mask = config.reset_attention_mask and has_mask

    def __call__(self, items: list[Any]) -> Batch:
        batch: Batch = default_collate(items)
        self._check(batch)
        tokens, labels = batch["tokens"], batch["labels"]
        is_end = tokens == self.eod
        if self.eod_mask_loss:
            batch["loss_mask"][is_end] = 0
        if self.inter_document_masking:
            batch = boundaries(batch["position_ids"], "megatron") | batch
        else:
            places = torch.arange(self.sequence_length).repeat(len(tokens), 1)
            starts = torch.zeros_like(places)  # of the document at each place
            if self.reset_position_ids or self.reset_attention_mask:
                starts[:, 1:] = (places[:, 1:] * is_end[:, :-1]).cummax(1).values
            batch["position_ids"] = places - starts if self.reset_position_ids else places
            if self.reset_attention_mask:
                is_before = places[:, None, None, :] < starts[:, None, :, None]
                batch["attention_mask"] = is_before.logical_or_(self._causal())
        if self.pad is not None:
            batch["loss_mask"][labels == self.pad] = 0
            tokens[tokens == self.pad] = 0
            labels[labels == self.pad] = 0
        return batch

    def constant(self, rows: int) -> Batch:
        """What is the same in every batch. It is large, so workers do not send it."""
        if self.reset_attention_mask or not self.create_attention_mask:
            return {}
        return {"attention_mask": self._causal().repeat(rows, 1, 1, 1)}

    def _causal(self) -> torch.Tensor:
        """True where a token must not look."""
        places = torch.arange(self.sequence_length)
        return places > places[:, None]

    def _check(self, batch: Any) -> None:
        if not isinstance(batch, dict) or not all(key in batch for key in _KEYS):
            got = list(batch) if isinstance(batch, dict) else type(batch).__name__
            raise ValueError(
                f'Megatron needs items with {_KEYS}, got {got}: give Sequences style="megatron"'
            )
        if (shape := list(batch["tokens"].shape[1:])) != [self.sequence_length]:
            raise ValueError(
                f"--seq-length is {self.sequence_length}, but an item has the shape {shape}"
            )
        if "cu_seqlens" in batch and not self.inter_document_masking:
            raise ValueError(
                f"the items have cu_seqlens, which Megatron would not use: pass {MASKING}, or "
                "leave out varlen=True"
            )

    def check_boundaries(self, name: str, found: list[SequenceSource]) -> None:
        """Only one flag takes the documents from the items' own positions."""
        if self.inter_document_masking:
            if not all(each.isolation for each in found):
                raise ValueError(
                    f"{MASKING} needs the documents' boundaries, but the {name} data has "
                    'Sequences with isolate_documents=False: pass "positions"'
                )
            return
        unmarked = without_end_tokens(found)
        kind, fault = _PACKED if any(each.pad_token is not None for each in unmarked) else _REST
        if unmarked and (self.reset_position_ids or self.reset_attention_mask):
            raise ValueError(
                f"the {name} data has {kind}, but --reset-position-ids and --reset-attention-mask "
                f"find documents only by the end token, which {fault}: pass {MASKING} in their "
                "place"
            )
        if any(each.isolation for each in unmarked):
            raise ValueError(
                f"the {name} data has {kind}, but Megatron is not given their boundaries, so the "
                f"documents of a row would attend to each other: pass {MASKING}. If that is "
                "meant, give the Sequences isolate_documents=False"
            )


def without_end_tokens(found: list[SequenceSource]) -> list[SequenceSource]:
    """Those whose documents cannot be told apart by the end token."""
    return [each for each in found if each.pad_token is not None or each.is_rest]


def is_uneven(found: list[SequenceSource]) -> bool:
    """Whether micro-batches differ in their numbers of targets."""
    return any(each.pad_token is not None or each.has_loss_masks for each in found)
