"""A whole run as one pass, counted in optimizer updates. `rust/core/src/schedule.rs` deals it."""

import itertools
from functools import cached_property
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import Indices
from shardeck._base.codec import Place
from shardeck._base.described import Inputs
from shardeck._base.topology import Shard
from shardeck._orders.base import Order, order_from
from shardeck._plans import skips
from shardeck._plans.base import POSITIONS, Batching, Origin, Pass, Update, chunk_len, whole_batches
from shardeck._plans.batch_schedule import BatchSchedule, splice
from shardeck._plans.layout import Layout
from shardeck._plans.skips import Skips


class Scheduled(Batching):
    """Its places are all in epoch 0, and their positions run on across the order's epochs."""

    kind = "scheduled"
    noun = "scheduled batches"
    unit = "scheduled samples"
    counts_updates = True
    _caches = ("json", "_table", "_timetables")

    def __init__(
        self, samples: Order, batch_size: int | None, global_batch_size: Any, num_updates: int
    ) -> None:
        super().__init__(samples)
        if batch_size is not None:
            self.batch_size = checks.integer("batch_size", batch_size, 1)
        #: The schedule as given, and the one really followed: a saved run's past, then the given.
        self.given = self.schedule = BatchSchedule(global_batch_size)
        self._given_updates = self.num_updates = checks.integer("num_updates", num_updates, 1)
        #: Every skip heard of, and those that the run has made or will make. An update that was
        #: trained on before its skip was asked for is only in the first, until a rollback.
        self.wanted: Skips = ()
        self.skips: Skips = ()
        if not samples.size:
            raise ValueError(f"num_updates is {num_updates}, but there are no samples")
        self.samples.check_epoch((self.end - 1) // samples.size)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Scheduled":
        samples = order_from(saved["samples"], inputs)
        run = cls(samples, inputs.get("batch_size"), saved["schedule"], saved["num_updates"])
        return run.replace(skips=skips.from_description(saved["skips"]))

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "schedule": [list(entry) for entry in self.schedule],
            "num_updates": self.num_updates,
            "skips": [list(skip) for skip in self.skips],
            "samples": self.samples.describe(),
        }

    @property
    def end(self) -> int:
        return self.schedule.samples_before(self.num_updates)

    @cached_property
    def _timetables(self) -> dict[int, _core.Timetable]:
        return {}

    def timetable(self, replicas: int) -> _core.Timetable:
        if replicas not in self._timetables:
            self._timetables[replicas] = _core.Timetable(
                _core.Schedule(list(self.schedule)),
                self.num_updates,
                self.skips,
                replicas,
                self.batch_size,
            )
        return self._timetables[replicas]

    def layout(self, shard: Shard, *, drop_last: bool, pad: bool) -> Layout:
        # No batch is short, so the sampler's flags for the last step have nothing to decide.
        cut = "turns" if self.samples.by_turns else "runs"
        return Layout(*shard, self.batch_size or 1, cut=cut)  # type: ignore[arg-type]

    def _plan(self, layout: Layout, start: Place) -> "ScheduledPass":
        return ScheduledPass(self, layout, start._replace(epoch=0))

    def start_for(self, place: Place, requested: int | None) -> Place:
        if requested:
            raise ValueError(
                f"set_epoch({requested}) cannot apply: one pass over scheduled batches is the "
                f"whole run of {self.num_updates} updates. Leave out the loop over epochs"
            )
        return Place(0, self.end, finished=True, unit=self.unit) if place.epoch else place

    def standing_at(self, place: Place) -> "Scheduled":
        update = self.schedule.update_at(place.position)
        ahead = ((max(start, update), stop) for start, stop in self.wanted)
        made = skips.merged(itertools.chain(self.skips, ahead))
        return self if made == self.skips else self.replace(skips=made)

    def skipping(self, updates: Any) -> "Scheduled":
        more = skips.parse(updates, self.num_updates)
        return self.replace(wanted=skips.merged(self.wanted + more))

    def write(self, place: Place, data_json: str | None) -> dict[str, Any]:
        self._check_unit(place)
        # A checkpoint holds no half-summed gradients, so it stands for the update's start.
        start = self.schedule.samples_before(self.schedule.update_at(place.position))
        return super().write(place._replace(position=start), data_json)

    def restore(self, saved: dict[str, Any], place: Place, remix: bool) -> tuple[Batching, Place]:
        self.check_same(saved, but=("schedule", "num_updates", "skips", "samples"))
        try:
            is_given = saved["schedule"] == [list(entry) for entry in self.given]
            past = self.given if is_given else BatchSchedule(saved["schedule"])
            made = skips.from_description(saved["skips"])
            if not isinstance(saved["samples"], dict):
                raise ValueError(f"samples is {checks.show(saved['samples'])}")
        except (TypeError, ValueError) as error:
            raise ValueError(f"state's order is damaged: {error}") from None
        position, update = place.position, past.update_at(place.position)
        if place.epoch or place.bookmark or past.samples_before(update) != position:
            raise ValueError(
                f"state's epoch {place.epoch} and position {position} are not the start of an "
                "update of its schedule"
            )
        restored = self.replace(
            samples=self.samples.continuing(saved["samples"], 0, position, remix),
            schedule=splice(past, self.given, update),
            num_updates=max(self._given_updates, update),
            skips=made,
            wanted=skips.merged(self.wanted + made),
        )
        self._warn_of_moved_phases(restored, update)
        finished = position >= restored.end
        place = Place(0, position, finished, unit=self.unit) if position else Place(0)
        return restored.standing_at(place), place

    def _warn_of_moved_phases(self, restored: "Scheduled", update: int) -> None:
        """A mixture's phase is placed by the given schedule, but reached by the followed one."""
        position = restored.schedule.samples_before(update)
        if (counted := self.given.samples_before(update)) == position:
            return
        for start, _ in self.samples.phases:
            if start > min(counted, position):
                checks.warn(
                    f"the run took {position:,} samples before update {update}, but this schedule "
                    f"counts {counted:,}. So the mixture's phase at {start:,} starts at update "
                    f"{restored.schedule.update_at(max(start, position))}, not "
                    f"{self.given.update_at(start)}: keep the schedule's past entries as they were"
                )
                return

    def origins(self, positions: Indices) -> list[Origin]:
        """Ascending positions of the run, as those of its order's epochs."""
        epochs, offsets = np.divmod(positions, self.samples.size)
        if epochs[0] == epochs[-1]:
            return [Origin(int(epochs[0]), offsets)]
        bounds = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist(), len(epochs)]
        return [Origin(int(epochs[a]), offsets[a:b]) for a, b in itertools.pairwise(bounds)]

    def check_update(self, update: Any) -> int:
        if not 0 <= (number := checks.whole("update", update)) < self.num_updates:
            raise IndexError(
                f"update {checks.show(number)} is out of range for a run of {self.num_updates} "
                "updates, counted from 0"
            )
        return number

    def origins_of(self, update: int) -> list[Origin]:
        """Where all ranks' samples of an update stand."""
        update = self.check_update(update)
        start, stop = map(self.schedule.samples_before, (update, update + 1))
        return self.origins(POSITIONS.slice(start, 1, stop - start))

    def indices(self, origins: list[Origin]) -> Indices:
        orders = ((self.samples.at(epoch), at.view(np.uint64)) for epoch, at in origins)
        return np.concatenate([order.take(positions) for order, positions in orders])

    def positions_of(self, index: int) -> list[int]:
        """Every position of the run that holds a sample, those of skipped updates too."""
        size, end = self.samples.size, self.end
        found = (
            epoch * size + position
            for epoch in range(-(-end // size))
            for position in self.samples.at(epoch).positions_of(index).tolist()
        )
        return [position for position in found if position < end]

    def is_skipped(self, update: int) -> bool:
        return any(start <= update < stop for start, stop in self.skips)


class ScheduledPass(Pass):
    batching: Scheduled

    def __init__(self, batching: Scheduled, layout: Layout, start: Place) -> None:
        super().__init__(batching, layout, start)
        self._table = batching.timetable(layout.replicas)
        self._first = self._table.step_at(start.position)
        self._steps = self._table.steps - self._first

    def check(self) -> None:
        self._table.check_from(self._first)
        self.samples.check_reach(0, self.batching.end)

    @property
    def steps(self) -> int:
        return self._steps

    def update_of(self, step: int) -> Update:
        return Update(*self._table.step(self._first + step))

    def turning_points(self) -> list[Update]:
        schedule = self.batching.schedule
        firsts = (first for first, _ in schedule if first < self.batching.num_updates)
        steps = {self._table.step_at(schedule.samples_before(first)) for first in firsts}
        ahead = {max(step - self._first, 0) for step in steps}
        return [self.update_of(step) for step in sorted(ahead) if step < self._steps]

    def _deal(self, step: int) -> tuple[_core.Deal, int, int]:
        """A deal that holds a step, the step's first slot there, and its rows."""
        deal, inner = self._table.deal(self._first + step, self.layout.rank, self.layout.cut)
        rows = deal.real_rows(inner)
        return deal, inner * rows, rows

    def origins(self, step: int) -> list[Origin]:
        return self.batching.origins(POSITIONS.dealt(*self._deal(step)))

    def batch(self, step: int) -> list[int]:
        batch: list[int] = self.batching.indices(self.origins(step)).tolist()
        return batch

    def chunk(self, step: int) -> list[Indices]:
        deal, slot, rows = self._deal(step)
        positions = POSITIONS.dealt(
            deal, slot, min(chunk_len(step * rows, rows), deal.slots - slot)
        )
        # Not into later epochs than the first batch needs: an epoch's order can be slow to build.
        end = (int(positions[rows - 1]) // self.samples.size + 1) * self.samples.size
        positions = positions[
            : np.searchsorted(positions, min(end, checks.MAX_SIZE)) // rows * rows
        ]
        return list(self.batching.indices(self.batching.origins(positions)).reshape(-1, rows))

    def real_rows(self, step: int) -> int:
        return self._deal(step)[2]

    def rows_before_padding(self) -> int:
        return 0

    def place_after(self, steps: int) -> Place:
        if steps >= self._steps:
            position = self.batching.end
        elif not steps:
            return self.start
        else:
            position = self._table.position_after(self._first + steps - 1)
        return Place(0, position, steps >= self._steps, unit=self.batching.unit)

    def steps_for(self, consumed_samples: Any, handed_out: int) -> int:
        if (size := self.batching.batch_size) is None:
            return super().steps_for(consumed_samples, handed_out)
        return whole_batches(consumed_samples, size, handed_out * size, self._steps * size)

    def locate(self, index: int) -> list[tuple[int, int]]:
        batching, seen = self.batching, set()
        for position in batching.positions_of(index):
            if not batching.is_skipped(batching.schedule.update_at(position)):
                step = self._table.step_at(position)
                deal, _ = self._table.deal(step, 0, self.layout.cut)
                seen.add((step, deal.locate(position)[0][1]))
        return sorted(seen)

    def summary(self) -> dict[str, int]:
        total = self.batching.num_updates
        skipped = sum(min(stop, total) - min(start, total) for start, stop in self.batching.skips)
        return {"updates": total, "skipped_updates": skipped, "samples": self.batching.end}
