"""The batch sampler for batches of one size."""

from typing import Any

import torch.utils.data

from shardeck._base import checks
from shardeck._plans import Fixed, tail_of
from shardeck._torch.batch_samplers.base import BaseBatchSampler, order_of
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.samplers.distributed import DistributedSampler


class DistributedBatchSampler(BaseBatchSampler, torch.utils.data.BatchSampler):
    """Deals whole batches, so that a global batch is the same for every W x B of equal product.

    Every rank takes equally many steps. The last step is cut evenly, with fewer repeats than there
    are ranks.

    Args:
        sampler: Any shardeck sampler. The two share one epoch and position.
        batch_size: Samples in one rank's batch.
        drop_last: Drop the last step if it is incomplete.
        full_batches: Pad the last step to `batch_size` on every rank.
    """

    sampler: Sampler
    _settings = ("sampler", "batch_size", "drop_last", "full_batches")

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int,
        drop_last: bool = False,
        *,
        full_batches: bool = False,
    ) -> None:
        given: Any = sampler
        # A host swaps one in to read the dataset's first batches.
        self._was_sequential = type(given) is torch.utils.data.SequentialSampler
        if self._was_sequential:
            sampler = DistributedSampler(given.data_source, shuffle=False)
        order = order_of(sampler)
        self.batch_size = checks.integer("batch_size", batch_size, 1)
        self.drop_last = checks.flag("drop_last", drop_last, may_be_none=True) or sampler.drop_last
        self.full_batches = checks.flag("full_batches", full_batches)
        tail_of(drop_last=self.drop_last, pad=sampler.pad, full_batches=self.full_batches)
        self._read(sampler, Fixed(order, self.batch_size, self.drop_last, self.full_batches))

    def _apply(self, name: str, value: Any) -> None:
        if name == "sampler":
            super()._apply(name, value)
        else:
            dealer, is_size = self._dealer, name == "batch_size"
            value = checks.integer(name, value, 1) if is_size else checks.flag(name, value or False)
            dealer.set_batching(dealer.batching.replace(**{name: value}))
