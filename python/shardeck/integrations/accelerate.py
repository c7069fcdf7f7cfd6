"""shardeck under Hugging Face accelerate."""

from typing import Any

import torch.utils.data
from accelerate import Accelerator

from shardeck._base import checks
from shardeck._hosts import habits
from shardeck._hosts.internals import version_of
from shardeck._run.host import reader_of
from shardeck._torch.loader.loader import DataLoader
from shardeck.integrations import _accumulation, _prepared
from shardeck.integrations._transformers import ulysses

__all__ = ["prepare"]


def prepare(
    accelerator: Accelerator, loader: torch.utils.data.DataLoader[Any], *, checkpoint: bool = True
) -> DataLoader[Any]:
    """Use in place of `accelerator.prepare(loader)`, for exact resume and a cost flat in W.

    It returns a shardeck loader that puts batches on the device, and that works with
    `accelerator.accumulate` and `gather_for_metrics`. Over a `ScheduledBatchSampler`, `accumulate`
    follows the schedule.

    Args:
        accelerator: Supplies the data-parallel topology, unless the sampler has its own.
        loader: A `shardeck.DataLoader`, or torch's over a shardeck sampler or batch sampler.
        checkpoint: Whether `save_state` and `load_state` include the loader's position. Turn it
            off for evaluation loaders.
    """
    checkpoint = checks.flag("checkpoint", checkpoint)
    if isinstance(loader, _prepared.PreparedLoader):
        return loader
    batches = _prepared.batches_of(loader)
    counts_updates = reader_of(batches).feed.batching.counts_updates
    _check_ulysses(accelerator, counts_updates=counts_updates, checkpoint=checkpoint)
    host = (_accumulation.Scheduling if counts_updates else _prepared.Prepared)(
        accelerator, loader.dataset
    )
    prepared = _prepared.build(_prepared.PreparedLoader, host, loader, batches)
    returned: object = accelerator.prepare_data_loader(prepared)
    if returned is not prepared:
        raise RuntimeError(f"{version_of('accelerate')} does not leave a prepared loader alone")
    given = loader if isinstance(loader, DataLoader) else batches
    habits.note_preparation(reader_of(given), reader_of(prepared).feed, accelerator)
    if counts_updates:
        _accumulation.follow(accelerator, prepared)
    if checkpoint:
        accelerator.register_for_checkpointing(prepared)
    return prepared


def _check_ulysses(accelerator: Accelerator, *, counts_updates: bool, checkpoint: bool) -> None:
    if not ulysses.is_on(accelerator):
        return
    turns = "Ulysses makes sp_size training steps of each of this loader's"
    if counts_updates:
        raise ValueError(f"{turns}, so it cannot follow a ScheduledBatchSampler's updates")
    if checkpoint:
        checks.warn(f"{turns}: call save_state only after a multiple of sp_size steps")
