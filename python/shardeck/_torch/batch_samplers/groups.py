"""The batch sampler for batches of one group each."""

from collections.abc import Mapping
from typing import Any, Literal

import torch.utils.data
from numpy.typing import ArrayLike

from shardeck._base import show
from shardeck._plans import GroupedBatches
from shardeck._torch.batch_samplers.base import BaseBatchSampler, order_of
from shardeck._torch.samplers.base import Sampler


class GroupedBatchSampler(BaseBatchSampler, torch.utils.data.Sampler[list[int]]):
    """Batches of one group each, the same list for any number of ranks.

    Every rank takes equally many steps. A group has at most one short batch in a window of the
    order, and the sampler's `drop_last=True` leaves those out.

    Args:
        sampler: Any shardeck sampler. It supplies the order, the topology and the tail flags.
        groups: Each sample's group, an integer or a string, as an array, memory map, list or
            `datasets` column. Over a mixture, "source" makes each source a group.
        batch_size: Samples in one rank's batch, or a dict of that by group.
        global_batch_size: In place of `batch_size`: samples in a step, or a dict of that by group.
            A whole step then holds one group, and is split among the ranks.
        steps_per_epoch: Fixes `len()`, by cutting the epoch short or repeating its first batches.
            Without it, `len()` takes a pass over the groups and can vary by epoch.
    """

    # It has no `batch_size`: frameworks take that attribute to mean that they can rebuild it.
    def __init__(
        self,
        sampler: Sampler,
        groups: ArrayLike | Literal["source"],
        batch_size: int | Mapping[Any, int] | None = None,
        *,
        global_batch_size: int | Mapping[Any, int] | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        order, is_global = order_of(sampler), batch_size is None
        if is_global == (global_batch_size is None):
            raise ValueError(
                "pass either batch_size or global_batch_size, got "
                f"{show(batch_size)} and {show(global_batch_size)}"
            )
        sizes, drop_last = global_batch_size if is_global else batch_size, sampler.drop_last
        batching = GroupedBatches(
            order, groups, sizes, steps_per_epoch, is_global=is_global, drop_last=drop_last
        )
        batching.check_padding(sampler.pad)
        self._read(sampler, batching)
