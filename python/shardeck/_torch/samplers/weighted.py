"""The sampler for per-sample weights."""

from typing import Any

from numpy.typing import ArrayLike

from shardeck._base import checks
from shardeck._orders import Weighted
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.topology import Topology


class WeightedSampler(Sampler):
    """Draws samples in proportion to their weights: one global draw, dealt to the ranks.

    Args:
        weights: One for each sample, as a list, array, memory map or tensor. A sample of weight
            zero is never drawn.
        epoch_size: Draws in an epoch, over all ranks together.
        replacement: Whether an epoch may draw a sample twice. If not, each epoch starts with a
            pass over the weights.

    The other arguments are `DistributedSampler`'s.
    """

    def __init__(
        self,
        weights: ArrayLike,
        epoch_size: int,
        replacement: bool = True,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = checks.DEFAULT_SEED,
        drop_last: bool = False,
        pad: bool = True,
        group: Any = None,
    ) -> None:
        order = Weighted(weights, epoch_size, replacement, seed)
        super().__init__(order, Topology(num_replicas, rank, group), drop_last, pad)
