"""A run of epochs."""

import itertools

from shardeck._base import Position, checks
from shardeck._cli.limits import check_listable
from shardeck._cli.orders import Flags
from shardeck._cli.run import Answer, Course, Run, Step, ranks_of
from shardeck._cli.search import Piece
from shardeck._plans import Batching, Layout, Plan
from shardeck._state import Data

# About ten minutes' work.
_MAX_SAMPLES_TO_PACK = 3 * 10**10


class EpochRun(Run):
    """A whole run at one layout. Its steps count from 0 and go on across epochs."""

    unit = "step"
    in_rows = ("step", "epoch")

    def __init__(
        self, batching: Batching, layout: Layout | None, saved: Position | None, flags: Flags
    ) -> None:
        if layout is None:
            raise ValueError("steps depend on the number of ranks: pass --world-size")
        super().__init__(batching.order, saved)
        self.batching = batching
        self.layout = layout._replace(cut="turns") if flags.get("strided") else layout
        self._varies = not batching.has_fixed_length
        self._first_steps = [0]

    def _plan_of(self, epoch: int, rank: int = 0) -> Plan:
        return self.batching.plan(self.layout._replace(rank=rank), Position(epoch))

    def _first_step(self, epoch: int) -> int:
        if not self._varies:
            return epoch * self._plan_of(0).steps
        self._check_countable(epoch)
        while len(self._first_steps) <= epoch:
            self._first_steps.append(
                self._first_steps[-1] + self._plan_of(len(self._first_steps) - 1).steps
            )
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
        if not self._varies:
            return step // self._plan_of(0).steps
        if not self._plan_of(0).has_step(step):
            self._check_countable(step // self._first_step(1))
        return next(
            e for e in itertools.count() if self._plan_of(e).has_step(step - self._first_step(e))
        )

    def _epochs(self, given: int | None) -> int:
        default = self.saved.epoch + 1 if self.saved else 1
        return default if given is None else checks.integer("--epochs", given, 1)

    def plan(self, epochs: int | None, data: Data) -> Answer:
        epochs, first = self._epochs(epochs), self._plan_of(0)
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
            epoch, position = self.saved.epoch, self.saved.offset
            left = self.batching.plan(self.layout, self.saved).steps
            answer |= {"saved_epoch": epoch, "saved_position": position}
            answer["saved_step"] = self._first_step(epoch + 1) - left
        last, size = self.order.check_epoch(epochs - 1), self.order.size
        self.order.check_reach(last, 0, size)
        return answer | self._sources((last + 1) * size, data)

    def position_of(self, when: Answer) -> int:
        plan = self._plan_of(when["epoch"])
        position = plan.position_after(when["step"] - self._first_step(when["epoch"]))
        return position.epoch * self.order.size + (0 if position.bookmark else position.offset)

    def course(self, epochs: int | None, points: int) -> Course:
        size, rows = self.order.size, self.batching.batch_size
        end = self._epochs(epochs) * size
        positions = sorted({end * point // points for point in range(points + 1)})
        saved = None
        if self.saved is not None and self.saved.bookmark is None and size:
            saved = self.saved.epoch + self.saved.offset / size
        sizes = [] if rows is None else [(0, rows * self.layout.replicas)]
        return Course("epoch", [at / max(size, 1) for at in positions], positions, sizes, saved)

    def step(self, step: int, epoch: int | None, only_rank: int | None) -> Step:
        step = checks.integer("step", step)
        if epoch is None:
            epoch = self._epoch_of(step)
            step -= self._first_step(epoch)
        elif not self._plan_of(epoch).has_step(step):
            raise IndexError(
                f"epoch {epoch} has {self._plan_of(epoch).steps} steps, so no step {step}"
            )
        ranks = ranks_of(self.layout, only_rank)
        check_listable(len(ranks) * self.layout.batch_size, "rows in the step; try --rank")
        rows: list[Answer] = []
        laps = []
        for rank in ranks:
            plan = self._plan_of(epoch, rank)
            if plan.has_step(step):
                real = plan.real_rows(step)
                batch = enumerate(plan.batch(step))
                rows += [
                    {"rank": rank, "row": row, "index": i, "padding": row >= real}
                    for row, i in batch
                ]
                laps += self.order.laps(plan.positions(step)).tolist()
        return Step(self._when(epoch, step), rows, laps)

    def _when(self, epoch: int, step: int) -> Answer:
        return {"step": self._first_step(epoch) + step, "epoch": epoch, "step_in_epoch": step}

    def to_search(self, epoch: int | None, epochs: int | None) -> tuple[range, Answer]:
        first, last = (0, self._epochs(epochs) - 1) if epoch is None else (epoch, epoch)
        size, last = self.order.size, self.order.check_epoch(last)
        return range(first * size, (last + 1) * size), {"first_epoch": first, "last_epoch": last}

    def sightings(self, piece: Piece, index: int, lap: int | None = None) -> list[Answer]:
        epochs = {piece.epoch}
        if piece.order is not self.order:
            epochs = {position // self.order.size for position, _ in piece.draws(index, lap)}
        return [seen for epoch in sorted(epochs) for seen in self._seen_in(epoch, index, lap)]

    def _seen_in(self, epoch: int, index: int, lap: int | None) -> list[Answer]:
        def is_in_lap(step: int, rank: int) -> bool:
            plan = self._plan_of(epoch, rank)
            rows = zip(
                plan.batch(step), self.order.laps(plan.positions(step)).tolist(), strict=True
            )
            return any(row == (index, lap) for row in rows)

        return [
            {**self._when(epoch, step), "rank": rank}
            for step, rank in self._plan_of(epoch).locate(index)
            if lap is None or is_in_lap(step, rank)
        ]
