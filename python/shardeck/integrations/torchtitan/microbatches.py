"""From a batch of sequences to torchtitan's one flat row."""

from collections.abc import Mapping
from typing import Any

import grain.python as grain
import numpy as np
import torch
from numpy.typing import NDArray
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.types import DatasetBuildContext, TokenizedTrainingMicrobatch
from torchtitan.components.loss import IGNORE_INDEX

from shardeck._base import checks
from shardeck.integrations.torchtitan.config import Config

_KEYS = ("input_ids", "targets", "position_ids")
# What varlen=True adds. torchtitan finds the same boundaries from the positions.
_BOUNDARIES = {"cu_seqlens", "max_seqlen"}


class Microbatches:
    """torchtitan's own collator pads, pins and counts them, so they follow its conventions."""

    def __init__(self, config: Config, tokenizer: Any, seq_len: int, num_tokens: int) -> None:
        self._seq_len = checks.integer("max_context_length", seq_len, 1)
        self.rows, rest = divmod(
            checks.integer("num_tokens_per_microbatch", num_tokens, 1), seq_len
        )
        if rest:
            raise ValueError(
                f"training.num_tokens_per_microbatch_per_dp_rank is {num_tokens}, but must be a "
                f"multiple of max_context_length, {seq_len}: a microbatch holds whole sequences"
            )
        self._max_num_documents = config.max_num_documents
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=seq_len,
            num_tokens_per_microbatch=num_tokens,
            read_options=grain.ReadOptions(),
            max_num_documents=config.max_num_documents,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)

    def of(self, batch: Any, num_real: int, pad_tokens: set[int]) -> TokenizedTrainingMicrobatch:
        """The rows after `num_real` only even out the ranks, so they become padding."""
        self._check_items(batch)
        tokens, targets, positions = (batch[key][:num_real].numpy() for key in _KEYS)
        is_padding = _padding(tokens, targets, positions, pad_tokens)
        self._check_documents((positions == 0) & ~is_padding)
        row = TextSequence(
            input_ids=tokens.ravel(),
            labels=targets.ravel(),
            positions=positions.ravel(),
            padding_mask=is_padding.ravel(),
        )
        return self._collate([row])

    def _check_items(self, batch: Any) -> None:
        # A key that was dropped here could be a loss mask.
        if not isinstance(batch, Mapping) or batch.keys() - _BOUNDARIES != set(_KEYS):
            got = list(batch) if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            raise TypeError(
                f"the dataset's items must be dicts with exactly the keys {list(_KEYS)}, as plain "
                f"Sequences give, got {got}"
            )
        for key in _KEYS:
            if not isinstance(rows := batch[key], torch.Tensor):
                raise TypeError(f"an item's {key} must be a tensor or an array, got a list")
            if rows.shape[1:] != (self._seq_len,):
                raise ValueError(
                    f"an item's {key} has the shape {tuple(rows.shape[1:])}, but "
                    f"max_context_length is {self._seq_len}"
                )
        if first := int(batch["position_ids"][:, 0].abs().max()):
            raise ValueError(
                f"an item's position_ids must start at 0, got {first}: torchtitan would let it "
                "attend to the sequence before it"
            )

    def _check_documents(self, is_start: NDArray[np.bool_]) -> None:
        # On a GPU, torchtitan's own check of this is an assertion on the device, with no message.
        most = self._max_num_documents
        if most is not None and (count := int(is_start.sum())) > most:
            raise ValueError(
                f"a microbatch holds {count} documents, but max_num_documents is {most}: raise it "
                "and resume, which changes no token"
            )


def _padding(
    tokens: NDArray[Any], targets: NDArray[Any], positions: NDArray[Any], pad_tokens: set[int]
) -> NDArray[np.bool_]:
    """True in each row's last document if that has only a pad token, and no target.

    A real document of that kind adds to no loss and is seen by no other, so it may count too.
    """
    is_padding = np.zeros(tokens.shape, np.bool_)
    for row, last in enumerate(tokens[:, -1].tolist()):
        if last in pad_tokens:
            end = np.s_[row, np.flatnonzero(positions[row] == 0)[-1] :]
            is_padding[end] = (tokens[end] == last).all() and (targets[end] == IGNORE_INDEX).all()
    return is_padding
