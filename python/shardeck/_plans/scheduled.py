"""A whole run as one pass, counted in optimizer updates. `rust/core/src/schedule.rs` deals it."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardeck import _core
from shardeck._base import EpochPositions, Indices, Inputs, Position, Shard, checks
from shardeck._orders import Order, inner_description, order_from, splice
from shardeck._plans import skips
from shardeck._plans.base import POSITIONS, Batching, Cut, Layout, Plan, Restored, chunk_len
from shardeck._plans.batch_schedule import BatchSchedule
from shardeck._plans.skips import SkipLog, Skips


class Update(NamedTuple):
    """The optimizer update that a step belongs to, and which of its batches the step is."""

    number: int
    batch: int
    accumulation: int


class Scheduled(Batching):
    """Its positions are all in epoch 0, and their offsets run on across the order's epochs."""

    kind = "scheduled"
    noun = "scheduled batches"
    unit = "scheduled samples"

    def __init__(
        self, order: Order, batch_size: int | None, global_batch_size: Any, num_updates: int
    ) -> None:
        super().__init__(order)
        if batch_size is not None:
            self.batch_size = checks.integer("batch_size", batch_size, 1)
        #: The schedule as given, and the one really followed: a saved run's past, then the given.
        self.given = self.schedule = BatchSchedule(global_batch_size)
        self._given_updates = self.num_updates = checks.integer("num_updates", num_updates, 1)
        #: Every skip heard of, and those that the run has made or will make. An update that was
        #: trained on before its skip was asked for is only in the first, until a rollback.
        self._wanted = self._made = SkipLog()
        if not order.size:
            raise ValueError(f"num_updates is {num_updates}, but there are no samples")
        self.order.check_epoch((self.end - 1) // order.size)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Scheduled":
        order = order_from(saved["samples"], inputs)
        run = cls(order, inputs.get("batch_size"), saved["schedule"], saved["num_updates"])
        return run.replace(_made=SkipLog(skips.from_description(saved["skips"])))

    @property
    def skips(self) -> Skips:
        return self._made.ranges

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "schedule": [list(entry) for entry in self.schedule],
            "num_updates": self.num_updates,
            "skips": [list(skip) for skip in self.skips],
            "samples": self.order.describe(),
        }

    @property
    def end(self) -> int:
        return self.schedule.samples_before(self.num_updates)

    @cached_property
    def _timetables(self) -> dict[int, _core.Timetable]:
        return {}

    def timetable(self, replicas: int) -> _core.Timetable:
        if replicas not in self._timetables:
            run = _core.Schedule(list(self.schedule)), self.num_updates, self.skips
            self._timetables[replicas] = _core.Timetable(*run, replicas, self.batch_size)
        return self._timetables[replicas]

    def layout(self, shard: Shard, *, drop_last: bool, pad: bool) -> Layout:
        # No batch is short, so the sampler's flags for the last step have nothing to decide.
        cut = "turns" if self.order.by_turns else "runs"
        return Layout(*shard, self.batch_size or 1, cut=cut)  # type: ignore[arg-type]

    def agreed_on(self, *, thorough: bool) -> dict[str, object]:
        return {"balance": False}

    def plan(self, layout: Layout, start: Position) -> "ScheduledPlan":
        return ScheduledPlan(self, layout, start._replace(epoch=0))

    def start_for(self, position: Position, requested: int | None) -> Position:
        """Where a pass starts that a cursor puts at `position`, with or without a set_epoch."""
        if requested:
            raise ValueError(
                f"set_epoch({requested}) cannot apply: one pass over scheduled batches is the "
                f"whole run of {self.num_updates} updates. Leave out the loop over epochs"
            )
        return Position(0, self.end, finished=True, unit=self.unit) if position.epoch else position

    def standing_at(self, position: Position) -> "Scheduled":
        """The run once it is at a position, from which on every wanted skip is made."""
        made = self._made.adding(self._ahead(self._wanted.ranges, position))
        return self if made.ranges == self.skips else self.replace(_made=made)

    def skipping(self, updates: Any, position: Position) -> "Scheduled":
        more = skips.parse(updates, self.num_updates)
        made = self._made.adding(self._ahead(more, position))
        return self.replace(_wanted=self._wanted.adding(more), _made=made)

    def _ahead(self, ranges: Skips, position: Position) -> Skips:
        update = self.schedule.update_at(position.offset)
        return tuple((max(start, update), stop) for start, stop in ranges if stop > update)

    def as_saved(self, position: Position) -> Position:
        # A checkpoint holds no half-summed gradients, so it stands for the update's start.
        return super().as_saved(position)._replace(offset=position.offset - position.into_update)

    def restore(self, saved: dict[str, Any], position: Position, remix: bool) -> Restored:
        self.check_same(saved, but=("schedule", "num_updates", "skips", "samples"))
        try:
            is_given = saved["schedule"] == [list(entry) for entry in self.given]
            past = self.given if is_given else BatchSchedule(saved["schedule"])
            made = skips.from_description(saved["skips"])
        except (TypeError, ValueError) as error:
            raise ValueError(f"state's order is damaged: {error}") from None
        inner = inner_description(saved)
        offset, update = position.offset, past.update_at(position.offset)
        if position.epoch or position.bookmark or past.samples_before(update) != offset:
            raise ValueError(
                f"state's epoch {position.epoch} and position {offset} are not the start of an "
                "update of its schedule"
            )
        order = self.order.continuing(inner, 0, offset, remix)
        followed = past if is_given else BatchSchedule(splice([*past], [*self.given], update))
        restored = self.replace(
            order=order,
            schedule=followed,
            num_updates=max(self._given_updates, update),
            _made=SkipLog(made),
            _wanted=self._wanted.adding(made),
        )
        self._check_phases_stay(restored, update)
        finished = offset >= restored.end
        if finished and (new := restored.order.sources_new_to(inner)):
            raise ValueError(
                f"the state is at update {update:,} and num_updates is {self._given_updates:,}, so "
                f"the run would end before it reads the new source {new[0]!r}: num_updates "
                "counts the earlier stages too"
            )
        position = Position(0, offset, finished, unit=self.unit) if offset else Position(0)
        return restored.standing_at(position), position

    def _check_phases_stay(self, restored: "Scheduled", update: int) -> None:
        """A mixture's phase is placed by the given schedule, but reached by the followed one."""
        position = restored.schedule.samples_before(update)
        if (counted := self.given.samples_before(update)) == position:
            return
        for start, _ in self.order.phases:
            if start > min(counted, position):
                raise ValueError(
                    f"the state's run took {position:,} samples before update {update}, but this "
                    f"schedule counts {counted:,}, which would misplace the mixture's phase at "
                    f"{start:,}: give global_batch_size its past entries too, as in "
                    f"{checks.show(list(restored.schedule))}"
                )

    def check_update(self, update: Any) -> int:
        if not 0 <= (number := checks.whole("update", update)) < self.num_updates:
            raise IndexError(
                f"update {checks.show(number)} is out of range for a run of {self.num_updates} "
                "updates, counted from 0"
            )
        return number

    def start_of(self, update: Any, samples: Any) -> Position:
        """An update's start, given by its number or by the samples before it. Or the run's end."""
        if (update is None) == (samples is None):
            raise TypeError(
                f"pass one of update and samples, got update={checks.show(update)} and "
                f"samples={checks.show(samples)}"
            )
        if samples is None:
            update = checks.integer("update", update, 0, self.num_updates)
        else:
            samples = checks.integer("samples", samples, 0, self.end)
            update = self.schedule.update_at(samples)
        start = self.schedule.samples_before(update)
        if samples not in (None, start):
            raise ValueError(
                f"samples={samples} lies inside update {update}, which runs from {start} to "
                f"{self.schedule.samples_before(update + 1)}: the batch schedule must have the "
                "sizes that the run had until now"
            )
        return Position(0, start, unit=self.unit) if start else Position(0)

    def positions_in(self, update: int) -> list[EpochPositions]:
        """Where all ranks' samples of an update stand."""
        update = self.check_update(update)
        start, stop = map(self.schedule.samples_before, (update, update + 1))
        return EpochPositions.of(POSITIONS.slice(start, 1, stop - start), self.order.size)

    def indices(self, positions: list[EpochPositions]) -> Indices:
        taken = [self.order.at(epoch).take(offsets.view(np.uint64)) for epoch, offsets in positions]
        return np.concatenate(taken)

    def next_update(self, position: Position) -> int:
        """The first from a position on that is not skipped."""
        update = self.schedule.update_at(position.offset)
        return max([update, *(stop for start, stop in self.skips if start <= update)])

    def is_skipped(self, update: int) -> bool:
        return any(start <= update < stop for start, stop in self.skips)


class ScheduledPlan(Plan):
    batching: Scheduled
    is_whole_run = True

    def __init__(self, batching: Scheduled, layout: Layout, start: Position) -> None:
        super().__init__(batching, layout, start)
        self._table = batching.timetable(layout.replicas)
        self.first_step = self._table.step_at(start.offset)
        self.steps = self._table.steps - self.first_step
        self._slots = self.steps * layout.batch_size

    def check(self) -> None:
        self._table.check_from(self.first_step)
        self.order.check_reach(0, self.start.offset, self.batching.end)

    def update_of(self, step: int) -> Update:
        return Update(*self._table.step(self.first_step + step))

    def changes_of_accumulation(self) -> list[Update]:
        """The first update, and each at which the accumulation may change."""
        schedule = self.batching.schedule
        firsts = (first for first, _ in schedule if first < self.batching.num_updates)
        steps = {self._table.step_at(schedule.samples_before(first)) for first in firsts}
        ahead = {max(step - self.first_step, 0) for step in steps}
        return [self.update_of(step) for step in sorted(ahead) if step < self.steps]

    def _deal(self, step: int) -> tuple[_core.Deal, int, int]:
        """A deal that holds a step, the step's first slot there, and its rows."""
        deal, inner = self._table.deal(self.first_step + step, self.layout.rank, self.layout.cut)
        rows = deal.real_rows(inner)
        return deal, inner * rows, rows

    def positions(self, step: int) -> list[EpochPositions]:
        return EpochPositions.of(POSITIONS.dealt(*self._deal(step)), self.order.size)

    def array(self, step: int) -> Indices:
        return self.batching.indices(self.positions(step))

    def chunk(self, step: int) -> list[Indices]:
        deal, slot, rows = self._deal(step)
        size, count = self.order.size, min(chunk_len(step * rows, rows), deal.slots - slot)
        positions = POSITIONS.dealt(deal, slot, count)
        # Not into later epochs than the first batch needs: an epoch's order can be slow to build.
        end = min((int(positions[rows - 1]) // size + 1) * size, checks.MAX_SIZE)
        positions = positions[: np.searchsorted(positions, end) // rows * rows]
        return list(self.batching.indices(EpochPositions.of(positions, size)).reshape(-1, rows))

    def _laps_of(self, step: int, chunk: list[Indices]) -> Indices:
        deal, slot, rows = self._deal(step)
        dealt = POSITIONS.dealt(deal, slot, len(chunk) * rows)
        return self.order.laps(EpochPositions.of(dealt, self.order.size)).reshape(len(chunk), -1)

    def real_rows(self, step: int) -> int:
        return self._deal(step)[2]

    def position_after(self, steps: int) -> Position:
        if steps >= self.steps:
            position = self.batching.end
        elif not steps:
            return self.start
        else:
            position = self._table.position_after(self.first_step + steps - 1)
        schedule, unit = self.batching.schedule, self.batching.unit
        into_update = position - schedule.samples_before(schedule.update_at(position))
        return Position(0, position, steps >= self.steps, unit=unit, into_update=into_update)

    def locate(self, index: int) -> list[tuple[int, int]]:
        run, seen = self.batching, set()
        order, end = self.order.in_few_epochs(run.end), run.end
        for epoch in range(-(-end // order.size)):
            for offset in order.at(epoch).positions_of(index).tolist():
                position = epoch * order.size + offset
                if position < end and not run.is_skipped(run.schedule.update_at(position)):
                    seen.add(self.place_of(position))
        return sorted(seen)

    def place_of(self, position: int) -> tuple[int, int]:
        """The step and the rank that take a position."""
        return self._table.step_at(position), self._rank_of(position, self.layout.cut)

    def _rank_of(self, position: int, cut: Cut) -> int:
        deal, _ = self._table.deal(self._table.step_at(position), 0, cut)
        return deal.locate(position)[0][1]
