"""The batch sampler for a token budget."""

from typing import Literal

import torch.utils.data
from numpy.typing import ArrayLike

from shardeck._plans import TokenBatches
from shardeck._torch.batch_samplers.base import BaseBatchSampler, order_of
from shardeck._torch.samplers.base import Sampler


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

    # It has no `batch_size`: frameworks take that attribute to mean that they can rebuild it.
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
