"""What all batch samplers share: they are random-access lists of one rank's batches."""

from collections.abc import Iterator
from typing import Any, TypeVar

from shardeck._base import checks, show
from shardeck._implicit import dealer_of, host_of, layout_of
from shardeck._orders import Order
from shardeck._plans import Batching, Plan
from shardeck._run import Dealer
from shardeck._torch.any_sampler import AnySampler, PassIterator, refuse_own_iteration
from shardeck._torch.collectives.agreement import saves_nothing
from shardeck._torch.samplers.base import Sampler

_Self = TypeVar("_Self", bound="BaseBatchSampler")


class _NominalBatchSize:
    """Absent unless a host insists, since frameworks take it to mean that all batches are equal."""

    def __get__(self, batches: "BaseBatchSampler | None", owner: type) -> Any:
        if batches is None:
            return self
        if (size := host_of(batches).nominal_batch_size(dealer_of(batches))) is None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute 'batch_size'")
        return size


class BaseBatchSampler(AnySampler):
    """A sampler's run, in batches."""

    sampler: Sampler
    batch_size: Any = _NominalBatchSize()
    _settings: tuple[str, ...] = ("sampler",)

    def _read(self, sampler: Sampler, batching: Batching) -> None:
        """A subclass's constructor ends with this."""
        inner = dealer_of(sampler)
        vars(self).update(sampler=sampler, _dealer=Dealer(inner.run, batching, inner))

    def _apply(self, name: str, value: Any) -> None:
        self._dealer.batching.over(order_of(value))  # raises if it does not fit
        self._dealer.set_sampler(dealer_of(value))  # in place, since loaders share the dealer

    def __copy__(self: _Self) -> _Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        BaseBatchSampler._read(twin, self.sampler, self._dealer.batching)
        return twin

    def __iter__(self) -> Iterator[list[int]]:
        return self._dealer.loader_batches or PassIterator.over(self)

    def __bool__(self) -> bool:
        # Python would ask for the length, which can take a pass over the data.
        return self._whole_epoch().has_step(0)

    def __getitem__(self, step: int) -> list[int]:
        """This rank's batch at a step of the whole epoch."""
        plan, step = self._whole_epoch(), checks.whole("step", step)
        if step < 0 or not plan.has_step(min(step, checks.MAX_SIZE)):
            step = checks.subscript("step", step, plan.steps)
        return self._dealer.batch(plan, step)

    def seek(self, step: int) -> None:
        """Moves to a step of the whole epoch: the running loop, or else the next pass."""
        layout, step = layout_of(self), checks.whole("step", step)
        # With pad=False the first rank takes the most steps, and all must accept the same ones.
        plan = self._dealer.whole_epoch(layout._replace(rank=0))
        if step < 0 or (step and not plan.has_step(min(step - 1, checks.MAX_SIZE))):
            raise IndexError(f"step {show(step)} is out of range for {plan.steps} steps")
        self._dealer.seek(plan.position_after(step))

    def state_dict(
        self, *, consumed_samples: int | None = None, consumed_batches: int | None = None
    ) -> dict[str, Any]:
        """The epoch and global position, to be loaded under any number of ranks.

        It leaves out what the workers of torch's loader have only prefetched. Under anything else
        that reads ahead, pass how many samples, or batches, this rank has used in the current pass.
        """
        if saves_nothing(self):
            return {}
        return self._dealer.state_at(self._dealer.position(consumed_samples, consumed_batches))

    def locate(self, index: int) -> list[tuple[int, int]]:
        """The `(step, rank)` pairs that see a sample in this epoch, as padding too."""
        size = self._dealer.run.order.dataset_size
        return self._whole_epoch().locate(checks.subscript("index", index, size, from_end=False))

    def _whole_epoch(self) -> Plan:
        return self._dealer.whole_epoch(layout_of(self))


def order_of(sampler: object) -> Order:
    """The order of a sampler that can be batched."""
    if isinstance(sampler, BaseBatchSampler):
        raise TypeError(
            f"sampler must be a shardeck sampler, got a {type(sampler).__name__}: batch samplers "
            "do not nest, so choose one way to batch"
        )
    if not isinstance(sampler, Sampler):
        raise TypeError(
            f"sampler must be a shardeck sampler, got {show(sampler)}. If a framework put it "
            "there, use shardeck.DataLoader, which frameworks leave alone"
        )
    refuse_own_iteration(sampler, Sampler)
    return dealer_of(sampler).run.order
