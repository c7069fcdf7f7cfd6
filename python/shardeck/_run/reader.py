"""What a sampler or a loader does with a feed: plan passes, begin them, and save its place."""

from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardeck._base import checks
from shardeck._base.checks import warn
from shardeck._base.codec import Place
from shardeck._plans.base import Pass
from shardeck._plans.layout import Layout
from shardeck._run.cursor import Cursor
from shardeck._run.draws import as_draws
from shardeck._run.feed import Feed
from shardeck._run.progress import Progress
from shardeck._run.stream import Stream


class Reader:
    """A sampler's or batch sampler's."""

    is_loaders = False
    #: Whether anybody has asked for its length.
    was_counted = False

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    @property
    def stream(self) -> Stream:
        return self.feed.stream

    @property
    def cursor(self) -> Cursor:
        return self.stream.cursor()

    @property
    def gives_draws(self) -> bool:
        return bool(self.stream.fingerprints.own)

    def set_epoch(self, epoch: int) -> None:
        self.feed.batching.start_for(Place(epoch), epoch)  # for a prompt refusal
        self.stream.set_epoch(epoch, on_loader=self.is_loaders)

    def next_start(self, cursor: Cursor | None = None) -> Place:
        cursor = cursor or self.cursor
        return self.feed.batching.start_for(cursor.upcoming(), cursor.requested)

    @property
    def has_jumped_to_an_end(self) -> bool:
        """Whether a loop that follows the latest load is over, as the saved run's was."""
        return self.cursor.start.finished and self.cursor.current is None

    def upcoming(self, layout: Layout) -> Pass:
        return self.feed.plan(layout, self.next_start())

    def whole_epoch(self, layout: Layout) -> Pass:
        """The pass that `len` counts."""
        return self.feed.plan(layout, Place(self.cursor.epoch))

    def steps_done(self, layout: Layout) -> int:
        """How many of a whole epoch's batches the next pass leaves out."""
        plan = self.upcoming(layout)
        if not plan.start.position:
            return 0
        return self.feed.plan(layout, Place(plan.start.epoch)).steps - plan.steps

    def _plan_next(self, layout: Layout, cursor: Cursor) -> Pass:
        start = self.next_start(cursor)
        self.feed.stand_at(start)
        return self.feed.plan(layout, start)

    def begin(self, layout: Layout) -> Progress:
        plan = self._plan_next(layout, self.cursor)
        progress = self.stream.begin(plan, by_loader=False, leads=False)
        self.feed.remember(progress)
        return progress

    def drawn(self, plan: Pass, step: int, batch: list[int]) -> list[int]:
        """A step's batch as the dataset needs it."""
        return as_draws(plan.samples, plan.origins(step), batch) if self.gives_draws else batch

    def batches(self, plan: Pass) -> Iterator[list[int]]:
        if not self.gives_draws:
            return plan.batches()
        return (self.drawn(plan, step, batch) for step, batch in enumerate(plan.batches()))

    def runs(self, progress: Progress) -> Iterator[Iterator[Any]]:
        """A pass's items, a few at a time, counted into `progress` as they go."""
        plan = progress.plan
        run = self._run_of_batches if plan.batching.yields_batches else self._run_of_samples
        while plan.has_step(progress.steps):
            yield run(progress, plan, progress.steps)

    def _run_of_batches(self, progress: Progress, plan: Pass, step: int) -> Iterator[list[int]]:
        if self.gives_draws:
            return progress.hand_out([self.drawn(plan, step, plan.batch(step))])
        return map(np.ndarray.tolist, progress.hand_out(plan.chunk(step)))

    def _run_of_samples(self, progress: Progress, plan: Pass, step: int) -> Iterator[int]:
        samples = array("q")
        samples.frombytes(plan.flat_chunk(step).data.cast("B"))
        if self.gives_draws:
            origins = plan.flat_origins(step, len(samples))
            return progress.hand_out(as_draws(plan.samples, origins, samples))
        return progress.hand_out(samples)

    def place(
        self, consumed_samples: int | None = None, consumed_batches: int | None = None
    ) -> Place:
        """What a state saved now says, if the loop has used only so much of the current pass."""
        at = self.cursor.describing()
        if consumed_samples is not None and consumed_batches is not None:
            raise ValueError("pass either consumed_samples or consumed_batches, not both")
        if not isinstance(at, Progress):
            for name, count in (("samples", consumed_samples), ("batches", consumed_batches)):
                if count is not None and checks.whole(f"consumed_{name}", count):
                    raise ValueError(f"consumed_{name} is {count}, but no pass is under way")
            return self.feed.batching.start_for(at, self.cursor.requested)
        if consumed_samples is not None:
            return at.plan.place_after(at.plan.steps_for(consumed_samples, at.taken))
        if consumed_batches is not None:
            steps = checks.integer("consumed_batches", consumed_batches, 0, at.taken)
            return at.plan.place_after(steps)
        return at.place

    def seek(self, place: Place) -> None:
        self.feed.stand_at(place)
        self.stream.seek(place)

    def skip(self, updates: Any) -> None:
        skipping, place = self.feed.batching.skipping(updates), self.place()
        self.feed.batching = skipping.standing_at(place)
        if (running := self.cursor.current) is not None and running.is_under_way:
            self.stream.seek(place)  # so that the loop plans the rest again


class LoaderReader(Reader):
    is_loaders = True
    #: Whether the loader seeds each sample, which no other make of loader would do.
    seeds_samples = False

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        #: The pass whose batch the loop has.
        self.progress: Progress | None = None
        #: Why the loader's count is void, once a host reads its batch sampler in its place.
        self.replaced: str | None = None

    @property
    def cursor(self) -> Cursor:
        return self.stream.cursor(of_loaders=self.replaced is None)

    def check_not_replaced(self) -> None:
        if self.replaced is not None:
            raise RuntimeError(self.replaced)

    def whole_epoch(self, layout: Layout) -> Pass:
        """Lengths can vary by epoch: a loop asks about its own, and then about the next."""
        current = self.cursor.current
        if current is not None and current.finished and not current.is_open:
            return self.feed.plan(layout, Place(self.cursor.upcoming().epoch))
        return super().whole_epoch(layout)

    def begin(self, layout: Layout) -> Progress:
        cursor = self.stream.cursor(of_loaders=True)
        if self.progress is not None and cursor.current not in (None, *self.feed.recent):
            warn("two loaders take turns on one sampler's epochs: give each its own")
        plan = self._plan_next(layout, cursor)
        self.progress = self.stream.begin(plan, by_loader=True, leads=self.replaced is None)
        self.feed.remember(self.progress)
        return self.progress

    def next_step(self, layout: Layout) -> tuple[Pass, int]:
        """The pass and step of the batch that the loop gets next, if there is one."""
        running = self.cursor.current
        if running is not None and running.is_under_way and self.cursor.requested is None:
            return running.plan, running.taken
        return self.upcoming(layout), 0

    def close(self, progress: Progress) -> None:
        speaker = self.stream.close(progress)
        if self.progress is progress:
            self.progress = speaker

    def latest_step(self, name: str) -> tuple[Pass, int]:
        """The pass and step of the batch just yielded, for the loader's attribute `name`."""
        self.check_not_replaced()
        if self.progress is None or not self.progress.steps:
            raise RuntimeError(f"{name} is not known before the first batch")
        return self.progress.plan, self.progress.steps - 1
