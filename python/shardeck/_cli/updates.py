"""A run counted in updates. Its state has all its history, so the job's shape is optional."""

from collections.abc import Iterator

from shardeck._base import Position
from shardeck._cli.limits import check_listable
from shardeck._cli.orders import Flags, flag
from shardeck._cli.run import Answer, Course, Run, Step, ranks_of
from shardeck._cli.search import Piece
from shardeck._orders import EpochPositions
from shardeck._plans import Layout, Scheduled
from shardeck._state import Data


class UpdateRun(Run):
    unit = "update"
    in_rows = ("update", "status")

    def __init__(
        self, batching: Scheduled, layout: Layout | None, saved: Position, flags: Flags
    ) -> None:
        for name in filter(flags.get, ("drop_last", "full_batches", "no_pad", "strided")):
            raise ValueError(f"{flag(name)} does not apply: this run is counted in updates")
        if layout is None and flags.get("batch_size") is not None:
            raise ValueError("--batch-size needs --world-size")
        super().__init__(batching.order, saved)
        self._batching, self._schedule, self._layout = batching, batching.schedule, layout
        self._saved_update = self._schedule.update_at(saved.offset)

    def _when(self, update: int) -> Answer:
        status = "trained" if update < self._saved_update else "to come"
        return {
            "update": update,
            "status": "skipped" if self._batching.is_skipped(update) else status,
        }

    def _sizes(self) -> list[tuple[int, int]]:
        return [entry for entry in self._schedule if entry[0] < self._batching.num_updates]

    def _skips(self) -> list[tuple[int, int]]:
        total = self._batching.num_updates
        return [(start, min(stop, total)) for start, stop in self._batching.skips if start < total]

    def plan(self, epochs: int | None, data: Data) -> Answer:
        _refuse_epochs(epochs)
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
                for first, size in self._sizes()
            ],
        }
        if len(phases := run.order.phases) > 1:
            answer["phases"] = [
                {"from_update": self._schedule.update_at(at), "samples_before": at}
                | {f"share_of_{name}": share for name, share in shares.items()}
                for at, shares in phases
            ]
        if skips := self._skips():
            answer["skips"] = [{"first_skipped": a, "last_skipped": b - 1} for a, b in skips]
        return answer | self._sources(run.end, data)

    def position_of(self, when: Answer) -> int:
        return self._schedule.samples_before(when["update"])

    def course(self, epochs: int | None, points: int) -> Course:
        total = self._batching.num_updates
        updates = sorted({total * point // points for point in range(points + 1)})
        positions = list(map(self._schedule.samples_before, updates))
        return Course(
            "update", updates, positions, self._sizes(), self._saved_update, self._skips()
        )

    def step(self, step: int, epoch: int | None, only_rank: int | None) -> Step:
        _refuse_epochs(epoch)
        self._batching.check_update(step)
        start, stop = map(self._schedule.samples_before, (step, step + 1))
        check_listable(stop - start, "samples in the update")
        rows: list[Answer] = []
        laps = []
        for place, positions in self._batches(step, only_rank):
            indices = self._batching.indices(positions).tolist()
            rows += [{**place, "row": row, "index": index} for row, index in enumerate(indices)]
            laps += self.order.laps(positions).tolist()
        rows = [row | {"lap": lap} for row, lap in zip(rows, laps, strict=True)]
        facts = {"global_batch_size": stop - start, "samples_before": start}
        return Step(self._when(step) | facts, rows, laps)

    def _batches(
        self, update: int, only_rank: int | None
    ) -> Iterator[tuple[Answer, list[EpochPositions]]]:
        """The update as one list; or, for a job of a given shape, batch by batch."""
        if self._layout is None:
            if only_rank is not None:
                raise ValueError("--rank needs --world-size, and --batch-size if the run had one")
            yield {}, self._batching.positions_in(update)
            return
        ranks = ranks_of(self._layout, only_rank)
        # This update alone, since the shape need not fit any other.
        alone = Scheduled(self.order, self._batching.batch_size, self._schedule, update + 1)
        start = Position(0, self._schedule.samples_before(update), unit=alone.unit)
        for rank in ranks:
            plan = alone.plan(self._layout._replace(rank=rank), start)
            plan.check()
            for batch in range(plan.steps):
                yield {"rank": rank, "batch": batch}, plan.positions(batch)

    def to_search(self, epoch: int | None, epochs: int | None) -> tuple[range, Answer]:
        _refuse_epochs(epoch, epochs)
        return range(self._batching.end), {"updates": self._batching.num_updates}

    def sightings(self, piece: Piece, index: int, lap: int | None = None) -> list[Answer]:
        return [
            self._when(self._schedule.update_at(position)) | {"lap": own_lap}
            for position, own_lap in piece.draws(index, lap)
        ]


def _refuse_epochs(*given: int | None) -> None:
    if any(flag is not None for flag in given):
        raise ValueError("--epoch and --epochs do not apply: this run is counted in updates")
