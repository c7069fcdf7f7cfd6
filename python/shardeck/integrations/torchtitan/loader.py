"""The loader that torchtitan builds, reads and saves."""

from collections.abc import Iterator, Mapping
from typing import Any

import grain.python as grain
import numpy as np
import torch
from numpy.typing import NDArray
from torchtitan.components.checkpointer import DATALOADER
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import DatasetBuildContext, TokenizedTrainingMicrobatch
from torchtitan.components.loss import IGNORE_INDEX

from shardeck import Recipe
from shardeck._base import Shard, checks
from shardeck._implicit import dealer_of, torch_callers
from shardeck._sources import sequences_in
from shardeck._torch import DataLoader as BatchLoader
from shardeck._torch import dataset_and_sampler
from shardeck.integrations.torchtitan import config as settings
from shardeck.integrations.torchtitan import updates
from shardeck.integrations.torchtitan.recipe import Launch, calling_trainer

_KEYS = ("input_ids", "targets", "position_ids")
# What varlen=True adds. torchtitan finds the same boundaries from the positions.
_BOUNDARIES = {"cu_seqlens", "max_seqlen"}


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """Token files for torchtitan's `Trainer` and its validator, resumable on any number of ranks.

    Give a `DataLoader.Config` as the `dataloader` of either. torchtitan builds the loader from it,
    and saves the training loader's position in its checkpoints.
    """

    Config = settings.Config

    def __init__(
        self,
        config: settings.Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
    ) -> None:
        self.max_num_documents = config.max_num_documents
        self._repeat, self._remix, self._adopt = config.repeat, config.remix, config.adopt
        self._seq_len = checks.integer("max_context_length", max_context_length, 1)
        num_tokens = checks.integer("num_tokens_per_microbatch", num_tokens_per_microbatch, 1)
        rows, rest = divmod(num_tokens, self._seq_len)
        if rest:
            raise ValueError(
                f"training.num_tokens_per_microbatch_per_dp_rank is {num_tokens}, but must be a "
                f"multiple of max_context_length, {self._seq_len}: a microbatch holds whole "
                "sequences"
            )
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens,
            read_options=grain.ReadOptions(),
            max_num_documents=config.max_num_documents,
            num_mtp_layers=config.num_mtp_layers,
        )
        # torchtitan's own collator pads, pins and counts, so a microbatch follows its conventions.
        self._collate = TextCollator.Config().build(context=context)
        shard = Shard(dp_world_size, dp_rank)
        self._launch: Launch | None = None
        #: None until a recipe's stage has begun.
        self._loader: BatchLoader[Any] | None = None
        if not isinstance(config.dataset, Recipe):
            dataset, sampler = settings.data_of(config, max_context_length, shard)
        elif config.part == settings.HELD_OUT:
            blend = settings.by_size(_held_out(config.dataset), config)
            dataset, sampler = dataset_and_sampler("dataset", blend, shard, config.seed)
        else:
            self._launch = Launch(config, shard, rows)
            return
        # With a generator of its own, a validation draws none of the model's random numbers.
        generator = torch.Generator()
        balanced = updates.microbatches_to_balance(config)
        if config.repeat:
            run = updates.endless(sampler, rows, dp_world_size, balanced)
            self._read(BatchLoader(dataset, batch_sampler=run, generator=generator))
        else:
            self._read(BatchLoader(dataset, rows, sampler=sampler, generator=generator))

    def _read(self, loader: BatchLoader[Any]) -> None:
        self._loader = loader
        self._pad_tokens = {each.pad_token for each in sequences_in(loader.dataset)}
        self._batches: Iterator[Any] = iter(loader)

    def _begun(self) -> BatchLoader[Any]:
        if self._loader is None:
            assert self._launch is not None
            self._read(self._launch.begin())
        assert self._loader is not None
        return self._loader

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        """Like torchtitan's own loader, it is one stream: a second loop goes on after the first."""
        return self

    def __next__(self) -> TokenizedTrainingMicrobatch:
        loader = self._begun()
        batch = next(self._batches)
        self._check_items(batch)
        num_real = loader.batch_num_real  # Later rows only even out the ranks.
        tokens, targets, positions = (batch[key][:num_real].numpy() for key in _KEYS)
        is_padding = _padding(tokens, targets, positions, self._pad_tokens)
        # On a GPU, torchtitan's own check of this is an assertion on the device, with no message.
        most = self.max_num_documents
        if most is not None and (count := int(((positions == 0) & ~is_padding).sum())) > most:
            raise ValueError(
                f"a microbatch holds {count} documents, but max_num_documents is {most}: raise it "
                "and resume, which changes no token"
            )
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

    def state_dict(self) -> dict[str, Any]:
        """The position after the last microbatch. It is the same on every rank."""
        if torch_callers.is_loading_foreign(DATALOADER):
            return {}
        if self._launch is not None and self._loader is None:
            return self._launch.state_dict()
        loader = self._begun()
        # A subclass of the Trainer may draw other numbers of microbatches than its settings say.
        if self._launch is None and dealer_of(loader).position().into_update:
            raise RuntimeError(
                "the checkpoint falls inside a balanced step, whose start a resume would repeat: "
                "draw every microbatch of a step before saving, or leave out balance=True"
            )
        return loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continues a saved run, under any ranks and any size of microbatch."""
        if self._launch is not None:
            self._launch.load_state_dict(state_dict)
            self._loader = None
            return
        # The state of torchtitan's own loader, or the empty one that stands for it.
        if isinstance(state_dict, Mapping) and (not state_dict or "dp_world_size" in state_dict):
            if self._adopt:
                return
            raise ValueError(
                "the checkpoint was made with another loader, whose order shardeck cannot follow. "
                "To keep the model, the optimizer and the step, set adopt=True in the "
                "DataLoader.Config. shardeck's order then starts at its first sequence, so what "
                "the run has trained on may come again"
            )
        loader = self._begun()
        updates.load(loader, state_dict, self._remix)
        if not self._repeat:
            loader.set_epoch(0)  # or a finished epoch would be followed by the next
        self._batches = iter(loader)

    def close(self) -> None:
        """Ends the stream, and with it the reads that are ahead."""
        self._batches = iter(())


def _held_out(recipe: Recipe) -> dict[str, Any]:
    """Only the Trainer's own loader knows the stage."""
    launch = getattr(getattr(calling_trainer(), "dataloader", None), "_launch", None)
    if launch is None or launch.recipe is not recipe:
        raise ValueError(
            "part=1 of a recipe is only for the validator of a run that trains on that recipe: "
            "give config.dataloader the recipe with no part, and the validator "
            "replace(config.dataloader, part=1)"
        )
    parts: dict[str, Any] = launch.held_out()
    return parts


def _padding(
    tokens: NDArray[Any], targets: NDArray[Any], positions: NDArray[Any], pads: set[int | None]
) -> NDArray[np.bool_]:
    """True in each row's last document if that has only a pad token, and no target.

    A real document of that kind adds to no loss and is seen by no other, so it may count too.
    """
    is_padding = np.zeros(tokens.shape, np.bool_)
    for row, last in enumerate(tokens[:, -1].tolist()):
        if last in pads:
            end = np.s_[row, np.flatnonzero(positions[row] == 0)[-1] :]
            is_padding[end] = (tokens[end] == last).all() and (targets[end] == IGNORE_INDEX).all()
    return is_padding
