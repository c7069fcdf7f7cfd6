"""A run's steps, counted across epochs."""

import itertools
from collections.abc import Iterator

from shardeck._base import Position, checks
from shardeck._cli.orders import Flags
from shardeck._cli.output import Answer
from shardeck._cli.steps import Course, Piece, Step, check_listable, layout_from, ranks_from
from shardeck._plans import Batching, Plan

# About ten minutes' work.
_MAX_SAMPLES_TO_PACK = 3 * 10**10


class EpochTimeline:
    """A whole run at one layout. Its steps count from 0 and go on across epochs."""

    unit = "step"
    #: The facts about a step that its rows need, where several steps share a table.
    in_rows = ("step", "epoch")

    def __init__(self, batching: Batching, saved: Position | None, flags: Flags) -> None:
        if (layout := layout_from(batching, saved, flags)) is None:
            raise ValueError("steps depend on the number of ranks: pass --world-size")
        self.order, self.batching, self.saved = batching.order, batching, saved
        self.layout = layout._replace(cut="turns") if flags.get("strided") else layout
        self._ranks, self._epoch = ranks_from(layout, flags), flags.get("epoch")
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
