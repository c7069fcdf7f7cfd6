"""The samplers that add nothing to their order: of blocks, by weight, and with repeats."""

from typing import Any

from numpy.typing import ArrayLike

from shardeck._base import checks
from shardeck._orders import Blocks, Repeated, Weighted
from shardeck._torch.samplers.base import Sampler, run_of
from shardeck._torch.topology import Topology


class BlockShuffleSampler(Sampler):
    """Shuffles blocks, then samples within a few blocks at a time, so that reads stay local.

    Args:
        block_sizes: The samples in each block, in dataset order. Blocks may be empty.
        open_blocks: How many blocks a lane mixes at a time.
        lanes: Independent streams that take turns in the order. When the number of ranks divides
            it, each lane has one reader, and so has nearly every block.

    The other arguments are `DistributedSampler`'s.
    """

    def __init__(
        self,
        block_sizes: ArrayLike,
        *,
        open_blocks: int = 16,
        lanes: int = 1,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = checks.DEFAULT_SEED,
        drop_last: bool = False,
        pad: bool = True,
        group: Any = None,
    ) -> None:
        order = Blocks(block_sizes, open_blocks, lanes, seed)
        super().__init__(order, Topology(num_replicas, rank, group), drop_last, pad)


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


class RepeatedSampler(Sampler):
    """Gives each of a sampler's samples `repeats` times in a row, for augmenting differently.

    As a bare sampler it puts the copies on different ranks. Under `shardeck.DataLoader` they lie
    side by side in a batch. It takes the inner sampler's topology, flags and epoch.

    Args:
        sampler: Any shardeck sampler.
        repeats: How many copies of each sample there are.
        epoch_size: Cuts the epoch short, at this many copies over all ranks.
    """

    def __init__(self, sampler: Sampler, repeats: int, *, epoch_size: int | None = None) -> None:
        inner = run_of("sampler", sampler)
        order = Repeated(inner.order, repeats, epoch_size)
        datasets = sampler.dataset, inner.datasets.of_sources
        super().__init__(order, inner.topology, sampler.drop_last, sampler.pad, *datasets)
        if sampler.epoch:
            self.epoch = sampler.epoch
