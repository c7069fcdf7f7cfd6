"""Each order dealt to ranks, behind torch's interface. A mixture's sampler has its own file."""

from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeVar

import torch.utils.data
from numpy.typing import ArrayLike
from torch.utils.data import Dataset

from shardeck._base import Indices, checks, mapped
from shardeck._implicit import call_site, dealer_of
from shardeck._orders import Blocks, Order, Repeated, Shuffle, Weighted
from shardeck._plans import FixedPlan, Single, tail_of
from shardeck._run import DatasetRange, Datasets, Dealer, Run, Topology, default_group
from shardeck._torch.any_sampler import AnySampler, PassIterator
from shardeck._torch.datasets import refuse_even_shuffle

_Self = TypeVar("_Self", bound="Sampler")


class Sampler(AnySampler, torch.utils.data.DistributedSampler[int]):
    """Rank r of W gets positions r, r + W, ... of a global order."""

    _settings = ("dataset", "drop_last", "pad")
    _whole_epoch: Callable[[], FixedPlan]

    # torch's constructor is not called: it would need the process group at once.
    def __init__(
        self,
        order: Order,
        topology: Topology,
        drop_last: bool,
        pad: bool,
        dataset: Any = None,
        of_sources: Sequence[DatasetRange] = (),
    ) -> None:
        vars(self).pop("_dealer", None)
        if default_group() is not None and not topology.built_at:
            topology.built_at = call_site()
        self.drop_last = checks.flag("drop_last", drop_last, may_be_none=True)
        self.pad = checks.flag("pad", pad)
        tail_of(drop_last=self.drop_last, pad=self.pad)
        self.dataset: Any = order.dataset_size if dataset is None else dataset
        data = Datasets(DatasetRange("dataset", self.dataset, 0, order.dataset_size), of_sources)
        self._read(Run(order, topology, data, drop_last=self.drop_last, pad=self.pad))

    def _read(self, run: Run) -> None:
        self._run, self._dealer = run, Dealer(run, Single(run.order))

    def _apply(self, name: str, value: Any) -> None:
        if name == "dataset":
            self._run.set_dataset(value)
        else:
            self._run.set_flag(name, value)

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of data-parallel ranks."""
        return self._host().shard(self._run.topology).replicas

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This process's data-parallel rank."""
        return self._host().shard(self._run.topology).rank

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next one."""
        return self._dealer.cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._dealer.set_epoch(self._run.order.check_epoch(epoch))

    @property
    def seed(self) -> int:
        """The seed, which must be the same on every rank."""
        return self._run.order.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._run.change_order(seed=checks.seed(seed))

    @property
    def shuffle(self) -> bool:  # type: ignore[override]
        """Whether the order changes from epoch to epoch."""
        return self._run.order.shuffled

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """This rank's samples in an epoch, padding included."""
        return self._whole_epoch().deal.slots

    @property
    def num_real(self) -> int:
        """This rank's samples in an epoch that are not padding. Padding always comes last."""
        return self._whole_epoch().deal.real_slots

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """All ranks' samples in an epoch, padding included."""
        return self.num_samples * self.num_replicas if self.pad else self._run.order.size

    def indices(self, start: int = 0, stop: int | None = None) -> Indices:
        """This rank's whole epoch, or the slice `[start:stop]` of it, as an int64 array."""
        plan = self._whole_epoch()
        stop = None if stop is None else checks.whole("stop", stop)
        span = range(plan.steps)[checks.whole("start", start) : stop]
        return plan.indices(span.start, len(span))

    def __iter__(self) -> PassIterator:
        return PassIterator.over(self, self._dealer)

    def __copy__(self: _Self) -> _Self:
        # torch's sampler holds its epoch by value, so a copy must not share the cursor.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        Sampler._read(twin, self._run.snapshot())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {name: mapped.by_reference(value) for name, value in vars(self).items()}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._run.order.size} samples, epoch {self.epoch}>"


def run_of(name: str, sampler: Any) -> Run:
    """The run of a sampler whose order is to become part of another."""
    if not isinstance(sampler, Sampler):
        raise TypeError(
            f"{name} must be a shardeck sampler, got {checks.show(sampler)}: its order could be "
            "neither sharded nor resumed"
        )
    if type(sampler).__iter__ is not Sampler.__iter__:
        raise TypeError(
            f"{name}, a {type(sampler).__name__}, overrides __iter__, which would be ignored"
        )
    return dealer_of(sampler).run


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
        chunk: Shuffle chunks of so many neighbours, each of which a bucket gives in one request.
            It suits data that was shuffled when written.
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
        chunk: int = 1,
    ) -> None:
        order = Shuffle(checks.size_of("dataset", dataset), shuffle, seed, chunk)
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
