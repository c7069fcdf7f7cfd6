"""Each batching as a random-access list of one rank's batches.

Only fixed batches have a `batch_size`: frameworks take it to mean that they can rebuild them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

import torch.utils.data
from numpy.typing import ArrayLike

from shardeck._base import checks, show
from shardeck._corpus import DocumentSpan, documents_in
from shardeck._implicit import dealer_of, host_of, layout_of
from shardeck._orders import Order
from shardeck._plans import (
    Balanced,
    Batching,
    BatchSchedule,
    Fixed,
    GroupedBatches,
    Scheduled,
    TokenBatches,
)
from shardeck._run import Dealer
from shardeck._sources import Draws
from shardeck._state import has_corpora
from shardeck._torch.any_sampler import AnySampler, PassIterator, refuse_own_iteration
from shardeck._torch.balance import costs_of
from shardeck._torch.collectives.agreement import saves_nothing
from shardeck._torch.samplers import DistributedSampler, Sampler

_Self = TypeVar("_Self", bound="BaseBatchSampler")


class _NominalBatchSize:
    """Absent unless a host insists."""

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
        return self._dealer.loader_batches or PassIterator.over(self, self._dealer)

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
        batching = Fixed(order, self.batch_size, self.drop_last, self.full_batches)
        batching.check_padding(sampler.pad)
        self._read(sampler, batching)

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


class ScheduledBatchSampler(BaseBatchSampler, torch.utils.data.Sampler[list[int]]):
    """A whole run's batches in one pass, under a global batch size that may change.

    The sampler's epochs lie end to end and each update takes the next samples, so no batch is short
    or padded, and an update's samples do not depend on the ranks or the batch size. A resume may
    change those two, `num_updates`, and the schedule that lies ahead.

    Args:
        sampler: Any shardeck sampler. It supplies the order and the topology.
        batch_size: Samples in one rank's batch. An update is as many batches as it takes; with
            None, it is one.
        global_batch_size: Samples in an update: a number, a list of `(first update, size)` or a
            `BatchSchedule`. Each size must be a multiple of ranks x `batch_size`.
        num_updates: The length of the run, skipped updates included.
        balance: Share each update out so that the ranks' batches in a step cost about the same.
            True takes the cost of attention within the documents of `Sequences`. Or give each
            sample's cost, such as its duration, as an array, memory map, list or `datasets` column.
            An update keeps its samples, and the state does not change.
    """

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int | None,
        global_batch_size: int | Sequence[Sequence[int]] | BatchSchedule,
        num_updates: int,
        *,
        balance: bool | ArrayLike = False,
    ) -> None:
        shape = order_of(sampler), batch_size, global_batch_size, num_updates
        costs = costs_of(dealer_of(sampler).run, balance)
        run = Scheduled(*shape) if costs is None else Balanced(*shape, costs)
        if late := run.order.unreached_phases(run.end):
            checks.warn(
                f"the mixture's weights change at {late[0]}, which this run of {run.end:,} samples "
                "never reaches. Positions count samples: place them with the batch schedule's "
                "samples_before(update)"
            )
        self._read(sampler, run)

    def _apply(self, name: str, value: Any) -> None:
        if isinstance(self._dealer.batching, Balanced) and value is not self.sampler:
            raise ValueError("balance has the costs of the old sampler: build a new batch sampler")
        super()._apply(name, value)

    def skip(self, updates: range | int | list[int] | list[range]) -> None:
        """Leaves updates out. Later ones keep their numbers and their samples.

        Call it on every rank: before or after a load, or inside the loop. Updates that are already
        past are skipped if the run is rolled back to before them. A skip of the update under way
        drops its rest, so zero the gradients.
        """
        self._dealer.skip(updates)

    def seek(
        self, step: int | None = None, *, update: int | None = None, samples: int | None = None
    ) -> None:
        """Moves to a step, or else to an update's start as `DataLoader.seek` does."""
        if step is None:
            self._dealer.seek_update(update, samples)
        elif update is None and samples is None:
            super().seek(step)
        else:
            raise TypeError(f"pass only one of step, update and samples, got step={show(step)} too")

    def samples_of(self, update: int) -> list[int]:
        """All ranks' indices in an update, in order. For a skipped one, those left out."""
        run = cast(Scheduled, self._dealer.batching)
        draws = Draws(run.indices(positions := run.positions_in(update)))
        draws.laps = run.order.laps(positions) if self._dealer.run.gives_laps else None
        return draws.as_list()

    def documents_of(self, update: int) -> list[DocumentSpan]:
        """The documents in all ranks' sequences of an update, in order, even in an earlier stage.

        Each is a named tuple of `source`, `document`, `start`, `stop`, `file` and `row`: tokens
        `start` to `stop` of the source's document, which is that row of that file.
        """
        run, known = cast(Scheduled, self._dealer.batching), self._dealer.run.data
        if not has_corpora(known.known):
            raise ValueError(
                "documents_of needs a run that reads shardeck.Sequences: build the sampler on them"
            )
        run = run.over(run.order.with_past())
        positions = run.positions_in(update)
        indices, laps = run.indices(positions).tolist(), run.order.laps(positions).tolist()
        draws = zip(indices, laps, strict=True)
        return list(documents_in(draws, run.order, known.known, known.sources))
