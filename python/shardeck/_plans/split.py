"""A plan whose every step is one packed batch, split among the ranks."""

import numpy as np

from shardeck import _core
from shardeck._base import Indices, Position
from shardeck._orders import EpochPositions
from shardeck._plans.base import POSITIONS, Plan
from shardeck._plans.layout import Layout
from shardeck._plans.windowed import Windowed, WindowedPlan


class SplitPlan(Plan):
    """Ranks take a run each. A step that does not divide is padded with its own first samples."""

    def __init__(self, batching: Windowed, layout: Layout, start: Position) -> None:
        super().__init__(batching, layout, start)
        self._whole = WindowedPlan(batching, Layout(1, 0), start)

    def _width(self, size: int) -> int:
        return -(-size // self.layout.replicas)

    def _share(self, step: Indices) -> Indices:
        width, rank = self._width(len(step)), self.layout.rank
        if width * self.layout.replicas == len(step):
            return step[rank * width : (rank + 1) * width]
        return step[POSITIONS.dealt(self._deal(len(step)), 0, width)]

    def _deal(self, size: int) -> _core.Deal:
        return Layout(self.layout.replicas, self.layout.rank, self._width(size)).deal(size)

    @property
    def steps(self) -> int:
        return self._whole.steps

    def has_step(self, step: int) -> bool:
        return self._whole.has_step(step)

    def array(self, step: int) -> Indices:
        return self._share(self._whole.array(step))

    def chunk(self, step: int) -> list[Indices]:
        return list(map(self._share, self._whole.chunk(step)))

    def positions(self, step: int) -> list[EpochPositions]:
        return [EpochPositions(epoch, self._share(at)) for epoch, at in self._whole.positions(step)]

    def real_rows(self, step: int) -> int:
        size = self._whole.real_rows(step)
        return size and self._deal(size).real_rows(0)

    def rows_before_padding(self) -> int:
        size = self._whole.real_rows(self.steps - 1) if self.steps else 0
        return size if size % self.layout.replicas else 0

    def position_after(self, steps: int) -> Position:
        return self._whole.position_after(steps)

    def locate(self, index: int) -> list[tuple[int, int]]:
        seen = set()
        for step, _ in self._whole.locate(index):
            whole = self._whole.array(step)
            for row in np.flatnonzero(whole == index).tolist():
                seen |= {(step, rank) for _, rank in self._deal(len(whole)).locate(row)}
        return sorted(seen)

    def summary(self) -> dict[str, int]:
        return self._whole.summary()
