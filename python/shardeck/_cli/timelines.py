"""A run's steps, counted in either of two ways: across epochs, or in updates."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardeck._base import EpochPositions, Position, Shard, checks
from shardeck._cli.balance import CostsIn
from shardeck._cli.orders import Flags, flag
from shardeck._cli.output import Answer
from shardeck._orders import Order
from shardeck._plans import Balanced, Batching, Layout, Plan, Scheduled

# Beyond this an answer is no longer a list to read, and may not fit in memory.
_MAX_ROWS = 10**7
# About ten minutes' work.
_MAX_SAMPLES_TO_PACK = 3 * 10**10


def check_listable(count: int, what: str) -> None:
    if count > _MAX_ROWS:
        raise ValueError(f"there are {count:,} {what}")


class Piece(NamedTuple):
    """One epoch of the run's order, or of the same stream cut into longer epochs."""

    order: Order
    epoch: int
    #: The absolute position at which the whole search ends.
    end: int

    def laps(self, index: int) -> range:
        """The laps that the dataset which holds an index may be in."""
        start = self.epoch * self.order.size
        return self.order.laps_in(range(start, min(start + self.order.size, self.end)), index)

    def draws(self, index: int, lap: int | None) -> list[tuple[int, int]]:
        """The absolute position and the lap of each draw of an index: in any lap, or in that."""
        offsets = self.order.at(self.epoch).positions_of(index).astype(np.int64)
        laps = self.order.laps([EpochPositions(self.epoch, offsets)]).tolist()
        start = self.epoch * self.order.size
        return [
            (start + offset, own_lap)
            for offset, own_lap in zip(offsets.tolist(), laps, strict=True)
            if start + offset < self.end and lap in (None, own_lap)
        ]


def pieces(order: Order, positions: range, index: int) -> Iterator[Piece]:
    """About one for each lap over an index's dataset, if the order's own epochs are shorter.

    Shorter pieces are mostly searched in vain. Longer ones are searched again for each lap of a
    document, which lies in other sequences every time.
    """
    laps = order.laps_in(positions, index)
    count = max(laps.stop - laps.start, 1)
    check_listable(count, "laps to search")
    if not positions.start:
        order = order.in_few_epochs(-(-positions.stop // count))
    epochs = range(positions.start // order.size, -(-positions.stop // order.size))
    check_listable(epochs.stop - epochs.start, "epochs to search")
    return (Piece(order, epoch, positions.stop) for epoch in epochs)


class Step(NamedTuple):
    when: Answer
    #: Each has an "index".
    rows: list[Answer]
    laps: list[int]


class Course(NamedTuple):
    """Points along a whole run, to draw it by."""

    axis: str
    times: Sequence[float]
    #: The samples before each point.
    positions: Sequence[int]
    #: (time, size) for each change, if it is known.
    batch_sizes: Sequence[tuple[float, int]]
    saved: float | None = None
    skipped: Sequence[tuple[int, int]] = ()


class EpochTimeline:
    """A whole run at one layout. Its steps count from 0 and go on across epochs."""

    unit = "step"
    #: The facts about a step that its rows need, where several steps share a table.
    in_rows = ("step", "epoch")

    def __init__(self, batching: Batching, saved: Position | None, flags: Flags) -> None:
        if (layout := _layout_of(batching, saved, flags)) is None:
            raise ValueError("steps depend on the number of ranks: pass --world-size")
        self.order, self.batching, self.saved = batching.order, batching, saved
        self.layout = layout._replace(cut="turns") if flags.get("strided") else layout
        self._ranks, self._epoch = _ranks_of(layout, flags), flags.get("epoch")
        self._epochs = saved.epoch + 1 if saved else 1
        if (epochs := flags.get("epochs")) is not None:
            self._epochs = checks.integer("--epochs", epochs, 1)
        self._first_steps = [0]

    def check_can_balance(self, name: str) -> None:
        raise ValueError(f"{name} does not apply: only a run that is counted in updates has it")

    def _plan_of(self, epoch: int, rank: int = 0) -> Plan:
        return self.batching.plan(self.layout._replace(rank=rank), Position(epoch))

    def _first_step(self, epoch: int) -> int:
        if self.batching.has_fixed_length:
            return epoch * self._plan_of(0).steps
        self._check_countable(epoch)
        for uncounted in range(len(self._first_steps) - 1, epoch):
            self._first_steps.append(self._first_steps[-1] + self._plan_of(uncounted).steps)
        return self._first_steps[epoch]

    def _check_countable(self, epochs: int) -> None:
        # An epoch has a fixed cost too, however few its samples.
        if epochs * max(self.order.size, 10**5) > _MAX_SAMPLES_TO_PACK:
            raise ValueError(
                f"{self.batching.noun} are counted by packing them, and {epochs:,} epochs of "
                f"{self.order.size:,} samples would take too long"
            )

    def _epoch_of(self, step: int) -> int:
        if not self._plan_of(0).has_step(0):
            raise ValueError("an epoch has no steps at this --world-size and --batch-size")
        if self.batching.has_fixed_length:
            return step // self._plan_of(0).steps
        if not self._plan_of(0).has_step(step):
            self._check_countable(step // self._first_step(1))
        return next(
            e for e in itertools.count() if self._plan_of(e).has_step(step - self._first_step(e))
        )

    def plan(self) -> Answer:
        epochs, first = self._epochs, self._plan_of(0)
        answer: Answer = {
            "order": self.batching.describe()["kind"],
            "seed": self.order.seed,
            "samples_per_epoch": self.order.size,
            "world_size": self.layout.replicas,
            **first.summary(),
            "steps_per_epoch": first.steps,
            "epochs": epochs,
            "steps": self._first_step(epochs),
        }
        if self.saved is not None:
            left = self.batching.plan(self.layout, self.saved).steps
            answer |= {"saved_epoch": self.saved.epoch, "saved_position": self.saved.offset}
            answer["saved_step"] = self._first_step(self.saved.epoch + 1) - left
        self.order.check_reach(self.order.check_epoch(epochs - 1), 0, self.order.size)
        return answer

    def position_of(self, when: Answer) -> int:
        """The absolute position at which a step, as its facts give it, starts."""
        plan = self._plan_of(when["epoch"])
        position = plan.position_after(when["step"] - self._first_step(when["epoch"]))
        return position.epoch * self.order.size + (0 if position.bookmark else position.offset)

    def course(self, points: int) -> Course:
        size, rows = self.order.size, self.batching.batch_size
        positions = sorted({self._epochs * size * point // points for point in range(points + 1)})
        saved = None
        if self.saved is not None and self.saved.bookmark is None and size:
            saved = self.saved.epoch + self.saved.offset / size
        sizes = [] if rows is None else [(0, rows * self.layout.replicas)]
        return Course("epoch", [at / max(size, 1) for at in positions], positions, sizes, saved)

    def step(self, step: int) -> Step:
        step, epoch = checks.integer("step", step), self._epoch
        if epoch is None:
            epoch = self._epoch_of(step)
            step -= self._first_step(epoch)
        elif not (plan := self._plan_of(epoch)).has_step(step):
            raise IndexError(f"epoch {epoch} has {plan.steps} steps, so no step {step}")
        check_listable(len(self._ranks) * self.layout.batch_size, "rows in the step; try --rank")
        rows, laps = [], []
        for rank in self._ranks:
            plan = self._plan_of(epoch, rank)
            if plan.has_step(step):
                real = plan.real_rows(step)
                for row, (index, lap) in enumerate(self._draws(plan, step)):
                    rows.append({"rank": rank, "row": row, "index": index, "padding": row >= real})
                    laps.append(lap)
        return Step(self._when(epoch, step), rows, laps)

    def _when(self, epoch: int, step: int) -> Answer:
        return {"step": self._first_step(epoch) + step, "epoch": epoch, "step_in_epoch": step}

    def extent(self) -> tuple[range, Answer]:
        """The absolute positions that the flags ask about, and the facts that say so."""
        first, last = (0, self._epochs - 1) if self._epoch is None else (self._epoch, self._epoch)
        size, last = self.order.size, self.order.check_epoch(last)
        return range(first * size, (last + 1) * size), {"first_epoch": first, "last_epoch": last}

    def sightings(self, piece: Piece, index: int, lap: int | None = None) -> list[Answer]:
        """When a sample is read in a piece of the run: in any lap, or in that one."""
        epochs = {piece.epoch}
        if piece.order is not self.order:
            epochs = {position // self.order.size for position, _ in piece.draws(index, lap)}
        return [
            {**self._when(epoch, step), "rank": rank}
            for epoch in sorted(epochs)
            for step, rank in self._plan_of(epoch).locate(index)
            if lap is None or (index, lap) in self._draws(self._plan_of(epoch, rank), step)
        ]

    def _draws(self, plan: Plan, step: int) -> Iterator[tuple[int, int]]:
        """The index and the lap of each row of a batch."""
        return zip(plan.batch(step), self.order.laps(plan.positions(step)).tolist(), strict=True)


class UpdateTimeline:
    """A scheduled run. Its state has all its history, so the job's shape is optional."""

    unit = "update"
    in_rows = ("update", "status")

    def __init__(self, batching: Scheduled, saved: Position, flags: Flags) -> None:
        layout = _layout_of(batching, saved, flags)
        for name in filter(flags.get, ("drop_last", "full_batches", "no_pad", "strided")):
            raise ValueError(f"{flag(name)} does not apply: this run is counted in updates")
        if layout is None and flags.get("batch_size") is not None:
            raise ValueError("--batch-size needs --world-size")
        if flags.get("epoch") is not None or flags.get("epochs") is not None:
            raise ValueError("--epoch and --epochs do not apply: this run is counted in updates")
        if layout is None and flags.get("rank") is not None:
            raise ValueError("--rank needs --world-size, and --batch-size if the run had one")
        self.order, self._flags = batching.order, flags
        self._batching, self._schedule, self._layout = batching, batching.schedule, layout
        self.costs_in: CostsIn = lambda update: None
        self._saved_update = self._schedule.update_at(saved.offset)
        total = batching.num_updates
        self._sizes = [(first, size) for first, size in self._schedule if first < total]
        self._skips = [(start, min(stop, total)) for start, stop in batching.skips if start < total]

    def check_can_balance(self, name: str) -> None:
        if self._layout is None:
            raise ValueError(f"{name} needs --world-size, and --batch-size if the run had one")

    def _when(self, update: int) -> Answer:
        status = "trained" if update < self._saved_update else "to come"
        is_skipped = self._batching.is_skipped(update)
        return {"update": update, "status": "skipped" if is_skipped else status}

    def plan(self) -> Answer:
        run, before = self._batching, self._schedule.samples_before
        run.order.check_reach(0, before(self._saved_update), run.end)
        answer: Answer = {
            "order": run.order.kind,
            "seed": run.order.seed,
            "updates": run.num_updates,
            "samples": run.end,
            "saved_update": self._saved_update,
            "saved_position": before(self._saved_update),
            "schedule": [
                {"from_update": first, "samples_before": before(first), "global_batch_size": size}
                for first, size in self._sizes
            ],
        }
        if len(phases := run.order.phases) > 1:
            answer["phases"] = [
                {"from_update": self._schedule.update_at(at), "samples_before": at}
                | {f"share_of_{name}": share for name, share in shares.items()}
                for at, shares in phases
            ]
        if skips := self._skips:
            answer["skips"] = [{"first_skipped": a, "last_skipped": b - 1} for a, b in skips]
        return answer

    def position_of(self, when: Answer) -> int:
        return self._schedule.samples_before(when["update"])

    def course(self, points: int) -> Course:
        total = self._batching.num_updates
        updates = sorted({total * point // points for point in range(points + 1)})
        positions = list(map(self._schedule.samples_before, updates))
        return Course("update", updates, positions, self._sizes, self._saved_update, self._skips)

    def step(self, step: int) -> Step:
        self._batching.check_update(step)
        start, stop = map(self._schedule.samples_before, (step, step + 1))
        check_listable(stop - start, "samples in the update")
        rows: list[Answer] = []
        for place, positions in self._batches(step):
            indices, laps = self._batching.indices(positions), self.order.laps(positions)
            for row, (index, lap) in enumerate(zip(indices.tolist(), laps.tolist(), strict=True)):
                rows.append({**place, "row": row, "index": index, "lap": lap})
        facts = {"global_batch_size": stop - start, "samples_before": start}
        if self._layout is not None:  # Unless the flags have said so, it is only assumed.
            facts["balanced"] = self.costs_in(step) is not None
        return Step(self._when(step) | facts, rows, [row["lap"] for row in rows])

    def _batches(self, update: int) -> Iterator[tuple[Answer, list[EpochPositions]]]:
        """The update as one list; or, for a job of a given shape, batch by batch."""
        if self._layout is None:
            yield {}, self._batching.positions_in(update)
            return
        # This update alone, since the shape need not fit any other.
        shape = self.order, self._batching.batch_size, self._schedule, update + 1
        costs = self.costs_in(update)
        alone = Scheduled(*shape) if costs is None else Balanced(*shape, costs)
        start = Position(0, self._schedule.samples_before(update), unit=alone.unit)
        for rank in _ranks_of(self._layout, self._flags):
            plan = alone.plan(self._layout._replace(rank=rank), start)
            plan.check()
            for batch in range(plan.steps):
                yield {"rank": rank, "batch": batch}, plan.positions(batch)

    def extent(self) -> tuple[range, Answer]:
        return range(self._batching.end), {"updates": self._batching.num_updates}

    def sightings(self, piece: Piece, index: int, lap: int | None = None) -> list[Answer]:
        return [
            self._when(self._schedule.update_at(position)) | {"lap": own_lap}
            for position, own_lap in piece.draws(index, lap)
        ]


def _layout_of(batching: Batching, saved: Position | None, flags: Flags) -> Layout | None:
    if (size := flags.get("world_size")) is None:
        return None
    shard = Shard(checks.integer("--world-size", size, 1), 0)
    layout = batching.layout(shard, drop_last=flags.get("drop_last"), pad=not flags.get("no_pad"))
    batching.check_job(layout, saved, flags)
    return layout


def _ranks_of(layout: Layout, flags: Flags) -> Sequence[int]:
    ranks, only = range(layout.replicas), flags.get("rank")
    return ranks if only is None else [checks.integer("--rank", only, 0, ranks[-1])]


Timeline = EpochTimeline | UpdateTimeline


def timeline_of(batching: Batching, saved: Position | None, flags: Flags) -> Timeline:
    if isinstance(batching, Scheduled) and saved is not None:
        return UpdateTimeline(batching, saved, flags)
    return EpochTimeline(batching, saved, flags)
