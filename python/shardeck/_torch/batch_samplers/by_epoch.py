"""The batch samplers whose pass is an epoch: by size, by token budget, and by group.

Only the first has a `batch_size`: frameworks take that attribute to mean that they can rebuild it.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch.utils.data
from numpy.typing import ArrayLike

from shardeck._base import checks, show
from shardeck._plans import Fixed, GroupedBatches, TokenBatches, tail_of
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
            return super()._apply(name, value)
        is_size = name == "batch_size"
        value = checks.integer(name, value, 1) if is_size else checks.flag(name, value or False)
        self._dealer.set_batching(self._dealer.batching.replace(**{name: value}))


class TokenBatchSampler(BaseBatchSampler, torch.utils.data.Sampler[list[int]]):
    """Batches of varying size under a token budget, the same list for any number of ranks.

    Every rank takes equally many steps; the last step is padded with repeated batches.

    Args:
        sampler: Any shardeck sampler. It supplies the order, the topology and the tail flags.
        lengths: Each sample's tokens, as an array, memory map, list or `datasets` column.
        max_tokens: The most that one rank's batch may cost.
        cost: "padded" is longest x rows. "sum" is total tokens, for packed sequences.
        steps_per_epoch: Fixes `len()`, by cutting the epoch short or repeating its first batches.
            Without it, `len()` takes a pass over the lengths and varies by epoch.
        max_rows: The most samples in a batch.
        too_long: "alone" gives a sample that is over the budget a batch to itself.
    """

    def __init__(
        self,
        sampler: Sampler,
        lengths: ArrayLike,
        max_tokens: int,
        *,
        cost: Literal["padded", "sum"] = "padded",
        steps_per_epoch: int | None = None,
        max_rows: int | None = None,
        too_long: Literal["raise", "alone"] = "raise",
    ) -> None:
        batching = TokenBatches(
            order_of(sampler), lengths, max_tokens, cost, steps_per_epoch, max_rows, too_long
        )
        batching.check_padding(sampler.pad)
        self._read(sampler, batching)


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
