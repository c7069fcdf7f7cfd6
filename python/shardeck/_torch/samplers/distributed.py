"""The drop-in replacement for torch's DistributedSampler."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import Dataset

from shardeck._base import checks
from shardeck._orders import Shuffle
from shardeck._torch.datasets import refuse_even_shuffle
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.topology import Topology


class DistributedSampler(Sampler):
    """torch's `DistributedSampler` in constant memory, with state that loads on any world size.

    Args:
        dataset: Anything with a length, or the number of samples.
        num_replicas: The number of data-parallel ranks. By default, the process group's size.
        rank: This process's place among them. By default, its rank in the process group.
        shuffle: Whether to shuffle. If not, the output is exactly torch's.
        seed: Chooses the orders. It must be the same on every rank.
        drop_last: Drop the samples that do not divide among the ranks, instead of padding.
        pad: If false, give each sample exactly once, in shares that may differ by one.
        group: A ProcessGroup, or a DeviceMesh sliced to its data-parallel dimensions, in place of
            `num_replicas` and `rank`.
    """

    def __init__(
        self,
        dataset: Dataset[Any] | Sized | int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = checks.DEFAULT_SEED,
        drop_last: bool = False,
        *,
        pad: bool = True,
        group: Any = None,
    ) -> None:
        order = Shuffle(checks.size_of("dataset", dataset), shuffle, seed)
        if order.shuffled:
            refuse_even_shuffle(dataset)
        super().__init__(order, Topology(num_replicas, rank, group), drop_last, pad, dataset)

    @property
    def shuffle(self) -> bool:
        """Whether the order changes from epoch to epoch."""
        return self._run.order.shuffled

    @shuffle.setter
    def shuffle(self, shuffle: bool) -> None:
        self._run.change_order(shuffled=checks.flag("shuffle", shuffle))
