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
from shardeck._run.feed import Feed
from shardeck._run.progress import Progress


class Reader:
    """A sampler's or batch sampler's."""

    is_loaders = False

    def __init__(self, feed: Feed) -> None:
        self.feed, self.stream = feed, feed.stream

    @property
    def cursor(self) -> Cursor:
        return self.stream.cursor()

    def set_epoch(self, epoch: int) -> None:
        self.stream.set_epoch(epoch, on_loader=self.is_loaders)

    def upcoming(self, layout: Layout) -> Pass:
        return self.feed.plan(layout, self.cursor.upcoming())

    def whole_epoch(self, layout: Layout) -> Pass:
        """The pass that `len` counts."""
        return self.feed.plan(layout, Place(self.cursor.epoch))

    def steps_done(self, layout: Layout) -> int:
        """How many of a whole epoch's batches the next pass leaves out."""
        plan = self.upcoming(layout)
        if not plan.start.position:
            return 0
        return self.feed.plan(layout, Place(plan.start.epoch)).steps - plan.steps

    def begin(self, layout: Layout) -> Progress:
        progress = self.stream.begin(self.upcoming(layout), by_loader=False, leads=False)
        self.feed.remember(progress)
        return progress

    def runs(self, progress: Progress) -> Iterator[Iterator[Any]]:
        """A pass's items, a few at a time, counted into `progress` as they go."""
        plan = progress.plan
        while plan.has_step(progress.steps):
            if plan.batching.yields_batches:
                yield map(np.ndarray.tolist, progress.hand_out(plan.chunk(progress.steps)))
            else:
                samples = array("q")
                samples.frombytes(plan.flat_chunk(progress.steps).data.cast("B"))
                yield progress.hand_out(samples)

    def place(self, consumed_samples: int | None = None) -> Place:
        """What a state saved now says."""
        at = self.cursor.describing()
        if not isinstance(at, Progress):
            if consumed_samples is not None and checks.whole("consumed_samples", consumed_samples):
                raise ValueError(
                    f"consumed_samples is {consumed_samples}, but no pass is under way"
                )
            return at
        if consumed_samples is None:
            return at.place
        return at.plan.place_after(at.plan.steps_for(consumed_samples, at.taken))


class LoaderReader(Reader):
    is_loaders = True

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
        plan = self.feed.plan(layout, cursor.upcoming())
        self.progress = self.stream.begin(plan, by_loader=True, leads=self.replaced is None)
        self.feed.remember(self.progress)
        return self.progress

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
