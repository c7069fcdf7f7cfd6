"""The loader that torchtitan builds, reads and saves."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchtitan.components.checkpointer import DATALOADER
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch

from shardeck._base import Shard
from shardeck._implicit import is_loading_foreign_checkpoint
from shardeck._sources import sequences_in
from shardeck._torch import DataLoader as BatchLoader
from shardeck._torch import ScheduledBatchSampler
from shardeck.integrations.torchtitan import config as settings
from shardeck.integrations.torchtitan.data import data_of
from shardeck.integrations.torchtitan.microbatches import Microbatches

#: torchtitan does not say how long the run is, so the schedule is longer than any run.
_ENDLESS = 2**40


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
        self._microbatches = Microbatches(
            config, tokenizer, max_context_length, num_tokens_per_microbatch
        )
        dataset, sampler = data_of(config, max_context_length, Shard(dp_world_size, dp_rank))
        rows = self._microbatches.rows
        # With a generator of its own, a validation draws none of the model's random numbers.
        generator = torch.Generator()
        self._loader: BatchLoader[Any]
        if config.repeat:
            # torchtitan does not give its accumulation either, so each step counts as an update.
            # Its real updates are then runs of consecutive samples, whatever the ranks.
            run = ScheduledBatchSampler(sampler, rows, rows * dp_world_size, _ENDLESS)
            self._loader = BatchLoader(dataset, batch_sampler=run, generator=generator)
        else:
            self._loader = BatchLoader(dataset, rows, sampler=sampler, generator=generator)
        found = sequences_in(dataset)
        self._pad_tokens = {each.pad_token for each in found if each.pad_token is not None}
        self._batches: Iterator[Any] = iter(self._loader)

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        """Like torchtitan's own loader, it is one stream: a second loop goes on after the first."""
        return self

    def __next__(self) -> TokenizedTrainingMicrobatch:
        batch = next(self._batches)
        return self._microbatches.of(batch, self._loader.batch_num_real, self._pad_tokens)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last microbatch. It is the same on every rank."""
        return {} if is_loading_foreign_checkpoint(DATALOADER) else self._loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continues a saved run, under any ranks and any size of microbatch."""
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
        self._loader.load_state_dict(state_dict, remix=self._remix)
        if not self._repeat:
            self._loader.set_epoch(0)  # or a finished epoch would be followed by the next
        self._batches = iter(self._loader)

    def close(self) -> None:
        """Ends the stream, and with it the reads that are ahead."""
        self._batches = iter(())
