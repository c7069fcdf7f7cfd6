"""The sampler for repeated augmentation."""

from shardeck._orders import Repeated
from shardeck._torch.samplers.base import Sampler, run_of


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
