"""The inspector's answers, as data."""

import itertools
from typing import Any

from shardeck._base import checks
from shardeck._base.codec import Place
from shardeck._plans.base import Batching, Pass
from shardeck._plans.layout import Layout

Answer = dict[str, Any]

# Beyond this an answer is no longer a list to read, and may not fit in memory.
_MAX_ROWS = 10**7
# About ten minutes' work.
_MAX_SAMPLES_TO_PACK = 3 * 10**10


class Run:
    """A whole run at one layout. Its steps count from 0 and go on across epochs."""

    def __init__(self, batching: Batching, layout: Layout, saved: Place | None) -> None:
        self.batching, self.samples = batching, batching.samples
        self.layout, self.saved = layout, saved
        self._varies = not batching.has_fixed_length
        self._first_steps = [0]

    def _pass(self, epoch: int, rank: int = 0) -> Pass:
        return self.batching.plan(self.layout._replace(rank=rank), Place(epoch))

    def _first_step(self, epoch: int) -> int:
        if not self._varies:
            return epoch * self._pass(0).steps
        self._check_countable(epoch)
        while len(self._first_steps) <= epoch:
            self._first_steps.append(
                self._first_steps[-1] + self._pass(len(self._first_steps) - 1).steps
            )
        return self._first_steps[epoch]

    def _check_countable(self, epochs: int) -> None:
        # An epoch has a fixed cost too, however few its samples.
        if epochs * max(self.samples.size, 10**5) > _MAX_SAMPLES_TO_PACK:
            raise ValueError(
                f"{self.batching.noun} are counted by packing them, and {epochs:,} epochs of "
                f"{self.samples.size:,} samples would take too long"
            )

    def _epoch_of(self, step: int) -> int:
        if not self._pass(0).has_step(0):
            raise ValueError("an epoch has no steps at this --world-size and --batch-size")
        if not self._varies:
            return step // self._pass(0).steps
        if not self._pass(0).has_step(step):
            self._check_countable(step // self._first_step(1))
        return next(
            e for e in itertools.count() if self._pass(e).has_step(step - self._first_step(e))
        )

    def _source(self, index: int) -> Answer:
        found = self.samples.source_of(index)
        return {} if found is None else {"source": found[0], "source_index": found[1]}

    def _epochs(self, given: int | None) -> int:
        default = self.saved.epoch + 1 if self.saved else 1
        return default if given is None else checks.integer("--epochs", given, 1)

    def plan(self, epochs: int | None) -> Answer:
        epochs, first = self._epochs(epochs), self._pass(0)
        answer: Answer = {
            "order": self.batching.describe()["kind"],
            "seed": self.samples.seed,
            "samples_per_epoch": self.samples.size,
            "world_size": self.layout.replicas,
            **first.summary(),
            "steps_per_epoch": first.steps,
            "epochs": epochs,
            "steps": self._first_step(epochs),
        }
        if self.saved is not None:
            epoch, position = self.saved.epoch, self.saved.position
            left = self.batching.plan(self.layout, self.saved).steps
            answer |= {"saved_epoch": epoch, "saved_position": position}
            answer["saved_step"] = self._first_step(epoch + 1) - left
        if usage := self.samples.usage(epochs):
            answer["sources"] = [use._asdict() for use in usage]
        return answer

    def step(self, step: int, epoch: int | None, only_rank: int | None) -> Answer:
        step = checks.integer("step", step)
        if epoch is None:
            epoch = self._epoch_of(step)
            step -= self._first_step(epoch)
        elif not self._pass(epoch).has_step(step):
            raise IndexError(
                f"epoch {epoch} has {self._pass(epoch).steps} steps, so no step {step}"
            )
        replicas = self.layout.replicas
        ranks = (
            range(replicas)
            if only_rank is None
            else [checks.integer("--rank", only_rank, 0, replicas - 1)]
        )
        _check_listable(len(ranks) * self.layout.batch_size, "rows in the step; try --rank")
        rows: list[Answer] = []
        for rank in ranks:
            plan = self._pass(epoch, rank)
            if plan.has_step(step):
                real = plan.real_rows(step)
                batch = enumerate(plan.batch(step))
                rows += [
                    {"rank": rank, "row": row, "index": i, "padding": row >= real}
                    for row, i in batch
                ]
        rows = [row | self._source(row["index"]) for row in rows]
        return {**self._when(epoch, step), "samples": rows}

    def _when(self, epoch: int, step: int) -> Answer:
        return {"step": self._first_step(epoch) + step, "epoch": epoch, "step_in_epoch": step}

    def sample(self, index: int, epoch: int | None, epochs: int | None) -> Answer:
        index = checks.subscript("index", index, self.samples.dataset_size, from_end=False)
        searched = range(self._epochs(epochs)) if epoch is None else range(epoch, epoch + 1)
        _check_listable(len(searched), "epochs to search; try --epoch")
        seen = [
            {**self._when(epoch, step), "rank": rank}
            for epoch in searched
            for step, rank in self._pass(epoch).locate(index)
        ]
        span = {"first_epoch": searched[0], "last_epoch": searched[-1]}
        return {"index": index, **self._source(index), **span, "seen": seen}


def _check_listable(count: int, what: str) -> None:
    if count > _MAX_ROWS:
        raise ValueError(f"there are {count:,} {what}")
