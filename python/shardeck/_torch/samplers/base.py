"""What all samplers share: dealing an order to ranks, behind torch's interface."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch.utils.data

from shardeck._base import Indices, Topology, checks, mapped
from shardeck._implicit import dealer_of, layout_of
from shardeck._orders import Order
from shardeck._plans import FixedPlan, Single, tail_of
from shardeck._run import DatasetRange, Datasets, Dealer, Run
from shardeck._torch.any_sampler import AnySampler, PassIterator

_Self = TypeVar("_Self", bound="Sampler")


class Sampler(AnySampler, torch.utils.data.DistributedSampler[int]):
    """Rank r of W gets positions r, r + W, ... of a global order."""

    _settings = ("dataset", "drop_last", "pad")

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
        return PassIterator.over(self)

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

    def _whole_epoch(self) -> FixedPlan:
        return cast(FixedPlan, self._dealer.whole_epoch(layout_of(self)))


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
