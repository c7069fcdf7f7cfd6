"""The batches that one process would evaluate, dealt to many.

A loss is a mean over its batch, so no batch mixes real rows with padding. And a step may hold a
collective, so all its batches have one length: the short last batch gets a step to itself. A rank
that has no batch in a step repeats another rank's.
"""

import numpy as np

from shardeck._base.checks import Indices
from shardeck._base.codec import Place
from shardeck._plans.base import Origin, Pass
from shardeck._plans.fixed import Fixed
from shardeck._plans.layout import Layout


class WholeBatches(Fixed):
    def _plan(self, layout: Layout, start: Place) -> "WholeBatchesPass":  # type: ignore[override]
        return WholeBatchesPass(self, layout, start)


class WholeBatchesPass(Pass):
    def __init__(self, batching: WholeBatches, layout: Layout, start: Place) -> None:
        super().__init__(batching, layout, start)
        size, rows = self.samples.size, layout.batch_size
        self._whole_end = size - (size - start.position) % rows
        self._whole_steps = range(start.position, self._whole_end, rows * layout.replicas)

    @property
    def steps(self) -> int:
        return len(self._whole_steps) + (self._whole_end < self.samples.size)

    def span(self, step: int) -> range:
        """The positions of all ranks' real rows in a step."""
        if step >= len(self._whole_steps):
            return range(self._whole_end, self.samples.size)
        first = self._whole_steps[step]
        return range(first, min(first + self._whole_steps.step, self._whole_end))

    def _batch_starts(self, step: int) -> range:
        return self.span(step)[:: self.layout.batch_size]

    def has_repeats(self, step: int) -> bool:
        return len(self._batch_starts(step)) < self.layout.replicas

    def _positions(self, step: int) -> Indices:
        starts = self._batch_starts(step)
        first = starts[self.layout.rank % len(starts)]
        return np.arange(first, min(first + self.layout.batch_size, self.samples.size))

    # The order is the dataset's own, so a position is an index.
    def batch(self, step: int) -> list[int]:
        batch: list[int] = self._positions(step).tolist()
        return batch

    def chunk(self, step: int) -> list[Indices]:
        return [self._positions(step)]

    def origins(self, step: int) -> list[Origin]:
        return [Origin(self.start.epoch, self._positions(step))]

    def real_rows(self, step: int) -> int:
        is_real = self.layout.rank < len(self._batch_starts(step))
        return len(self._positions(step)) if is_real else 0

    def rows_before_padding(self) -> int:
        last = self.steps - 1
        return len(self.span(last)) if self.steps and self.has_repeats(last) else 0

    def place_after(self, steps: int) -> Place:
        position = self.span(steps - 1).stop if steps else self.start.position
        return Place(self.start.epoch, position, finished=position == self.samples.size)

    def locate(self, index: int) -> list[tuple[int, int]]:
        found = []
        for step in (step for step in range(self.steps) if index in self.span(step)):
            starts = self._batch_starts(step)
            first_rank = (index - starts.start) // self.layout.batch_size
            found += [(step, rank) for rank in range(first_rank, self.layout.replicas, len(starts))]
        return found

    def summary(self) -> dict[str, int]:
        return {"batch_size": self.layout.batch_size}
