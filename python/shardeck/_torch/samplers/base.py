"""What all samplers share: dealing an order to ranks, behind torch's interface."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch.utils.data

from shardeck._base import checks
from shardeck._base.checks import Indices
from shardeck._run.cursor import Cursors
from shardeck._torch.iterator import PassIterator, iterate
from shardeck._orders.base import Order
from shardeck._plans.passes import Layout, SamplePass, tail_of
from shardeck._run.progress import Progress
from shardeck._torch.source import Source
from shardeck._torch.topology import Topology

_Self = TypeVar("_Self", bound="Sampler")


class Sampler(Source, torch.utils.data.DistributedSampler[int]):
    """Rank r of W gets positions r, r + W, ... of a global order."""

    # torch's constructor is not called: it would need the process group at once.
    def __init__(
        self,
        order: Order,
        num_replicas: int | None,
        rank: int | None,
        drop_last: bool,
        pad: bool,
        group: Any,
    ) -> None:
        self._order = order
        self._topology = Topology(num_replicas, rank, group)
        self._cursors = Cursors.new()
        self.drop_last = checks.flag("drop_last", drop_last, may_be_none=True)
        self.pad = checks.flag("pad", pad)
        tail_of(drop_last=self.drop_last, pad=self.pad)
        self.dataset: Any = order.dataset_size

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of data-parallel ranks."""
        return self._topology.resolve()[0]

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This process's data-parallel rank."""
        return self._topology.resolve()[1]

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else of the next one."""
        return self._cursors.own.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._cursors.set_epoch(self._order.check_epoch(epoch))

    @property
    def seed(self) -> int:
        """The seed, which must be the same on every rank."""
        return self._order.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._change_order(seed=checks.seed(seed))

    @property
    def shuffle(self) -> bool:  # type: ignore[override]
        """Whether the order changes from epoch to epoch."""
        return self._order.shuffled

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """This rank's samples in an epoch, padding included."""
        return self._whole_pass().deal.slots

    @property
    def num_real(self) -> int:
        """This rank's samples in an epoch that are not padding. Padding always comes last."""
        return self._whole_pass().deal.real_slots

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """All ranks' samples in an epoch, padding included."""
        return self.num_samples * self.num_replicas if self.pad else self._order.size

    def indices(self, start: int = 0, stop: int | None = None) -> Indices:
        """This rank's whole epoch, or the slice `[start:stop]` of it, as an int64 array."""
        plan = self._whole_pass()
        stop = None if stop is None else checks.whole("stop", stop)
        span = range(plan.steps)[checks.whole("start", start) : stop]
        return plan.indices(span.start, len(span))

    def __iter__(self) -> PassIterator:
        return iterate(self)

    def __copy__(self: _Self) -> _Self:
        # torch's sampler holds its epoch by value, so a copy must not share the cursor.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cursors=self._cursors.snapshot(), _recent=())
        return twin

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._order.size} samples, epoch {self.epoch}>"

    @property
    def _root(self) -> "Sampler":
        return self

    def _layout(self) -> Layout:
        return self._batch_layout(1, drop_last=False, full_batches=False)

    def _batch_layout(self, batch_size: int, drop_last: bool, full_batches: bool) -> Layout:
        drop_last = drop_last or self.drop_last
        tail = tail_of(drop_last=drop_last, pad=self.pad, full_batches=full_batches)
        replicas, rank = self._topology.resolve()
        return Layout(replicas, rank, batch_size, tail, "turns" if self._order.by_turns else "runs")

    def _whole_pass(self) -> SamplePass:
        plan = self._whole_epoch()
        assert isinstance(plan, SamplePass)
        return plan

    def _runs(self, progress: Progress) -> Iterator[Iterable[int]]:
        plan = progress.plan
        assert isinstance(plan, SamplePass)
        while plan.has_step(progress.steps):
            yield progress.hand_out(plan.chunk(progress.steps))

    def _change_order(self, **changes: Any) -> None:
        if all(getattr(self._order, name) == value for name, value in changes.items()):
            return
        self._cursors.forget_order(changes)
        self._order = self._order.replace(**changes)

    def _check_data_unchanged(self) -> None:
        """Raises if the data no longer has the size that the order was built for."""
        check_size("dataset", self.dataset, self._order.dataset_size)


def check_size(name: str, dataset: Any, expected: int) -> None:
    size = checks.size_of(name, dataset)
    if size != expected:
        raise ValueError(
            f"the length of {name} has changed from {expected} to {size}: build a new sampler"
        )
