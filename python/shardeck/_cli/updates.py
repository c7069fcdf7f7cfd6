"""A scheduled run's steps, counted in updates."""

from collections.abc import Iterator

from shardeck._base import EpochPositions, Position
from shardeck._cli.balance import CostsIn
from shardeck._cli.orders import Flags, flag
from shardeck._cli.output import Answer
from shardeck._cli.run_corpora import UNKNOWN
from shardeck._cli.steps import Course, Piece, Step, check_listable, layout_from, ranks_from
from shardeck._plans import Balanced, Layout, Scheduled, ScheduledPlan


class UpdateTimeline:
    """A scheduled run. Its state has all its history, so the job's shape is optional."""

    unit = "update"
    in_rows = ("update", "status")

    def __init__(self, batching: Scheduled, saved: Position, flags: Flags) -> None:
        layout = layout_from(batching, saved, flags)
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
        self._alone: Scheduled | None = None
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
        if self._layout is not None:  # Only the flags can say.
            facts["assumed_balanced"] = self.costs_in(step) is not None
        return Step(self._when(step) | facts, rows, [row["lap"] for row in rows])

    def _batches(self, update: int) -> Iterator[tuple[Answer, list[EpochPositions]]]:
        """The update as one list; or, for a job of a given shape, batch by batch."""
        if self._layout is None:
            yield {}, self._batching.positions_in(update)
            return
        for rank in ranks_from(self._layout, self._flags):
            plan = self._plan_of(update, self._layout._replace(rank=rank))
            for batch in range(plan.steps):
                yield {"rank": rank, "batch": batch}, plan.positions(batch)

    def _plan_of(self, update: int, layout: Layout) -> ScheduledPlan:
        """Of this update alone, since the job's shape need not fit any other."""
        if self._alone is None or self._alone.num_updates != update + 1:
            shape = self.order, self._batching.batch_size, self._schedule, update + 1
            costs = self.costs_in(update)
            self._alone = Scheduled(*shape) if costs is None else Balanced(*shape, costs)
        start = Position(0, self._schedule.samples_before(update), unit=self._alone.unit)
        (plan := self._alone.plan(layout, start)).check()
        return plan

    def _place_of(self, position: int) -> Answer:
        """Its rank and its batch, for a job of a given shape."""
        if (layout := self._layout) is None:
            return {}
        update, before = self._schedule.update_at(position), self._schedule.samples_before
        place: Answer = dict.fromkeys(("rank", "batch"), UNKNOWN)
        if (before(update + 1) - before(update)) % (layout.replicas * layout.batch_size) == 0:
            plan = self._plan_of(update, layout)
            step, place["rank"] = plan.place_of(position)
            place["batch"] = step - plan.first_step
        return place | {"assumed_balanced": self.costs_in(update) is not None}

    def extent(self) -> tuple[range, Answer]:
        return range(self._batching.end), {"updates": self._batching.num_updates}

    def sightings(self, piece: Piece, index: int, lap: int | None = None) -> list[Answer]:
        return [
            self._when(self._schedule.update_at(position))
            | self._place_of(position)
            | {"lap": own_lap}
            for position, own_lap in piece.draws(index, lap)
        ]
