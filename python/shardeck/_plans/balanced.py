"""A scheduled run whose ranks share out each update by cost. `rust/core/src/balance.rs` deals it.

An update keeps its samples, so the description and the state are those of the plain run.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardeck import _core
from shardeck._base import EpochPositions, Indices, Position
from shardeck._orders import Order
from shardeck._plans.base import Layout, Rows
from shardeck._plans.costs import Costs
from shardeck._plans.scheduled import Scheduled, ScheduledPlan


class _Dealt(NamedTuple):
    """Some rows' absolute positions, indices and laps."""

    positions: Indices
    indices: Indices
    laps: Indices


class Balanced(Scheduled):
    #: The latest pool and update, and its rows by rank and batch.
    _latest: tuple[tuple[int, ...], _Dealt] | None = None

    def __init__(
        self,
        order: Order,
        batch_size: int | None,
        global_batch_size: Any,
        num_updates: int,
        costs: Costs,
    ) -> None:
        super().__init__(order, batch_size, global_batch_size, num_updates)
        self._costs = costs
        if locality := order.locality():
            raise ValueError(
                f"balance would part the neighbours that {locality} keeps on one rank: "
                "leave one of the two out"
            )
        if (size := max(size for _, size in self.schedule)) > _core.MAX_BALANCED:
            raise ValueError(
                f"balance takes updates of at most {_core.MAX_BALANCED:,} samples, but "
                f"global_batch_size is {size:,}"
            )

    def agreed_on(self, *, thorough: bool) -> dict[str, object]:
        return {"balance": self._costs.agreed_on}

    def plan(self, layout: Layout, start: Position) -> ScheduledPlan:
        kind = BalancedPlan if layout.replicas > 1 else ScheduledPlan
        return kind(self, layout, start._replace(epoch=0))

    def dealt(self, layout: Layout, step: int) -> _Dealt:
        """A rank's batches in the update that a step of the timetable belongs to."""
        table = self.timetable(layout.replicas)
        pool, (update, _, accumulation) = table.pool(step, layout.rank), table.step(step)
        first, stop = pool.ranks
        key, latest = (layout.replicas, first, update), self._latest
        if latest is None or latest[0] != key:
            positions = pool.positions()
            by_epoch = EpochPositions.of(positions, self.order.size)
            indices, laps = self.indices(by_epoch), self.order.laps(by_epoch)
            if len(positions) == stop - first:  # With one row a rank there is nothing to gain.
                slots = np.arange(len(positions))
            else:
                slots = pool.deal(self._costs.of(indices, laps))
            batches = slots.reshape(stop - first, accumulation, -1)
            dealt = _Dealt(positions[batches], indices[batches], laps[batches])
            self._latest = latest = key, dealt
        return _Dealt(*(each[layout.rank - first] for each in latest[1]))


class BalancedPlan(ScheduledPlan):
    batching: Balanced

    def _from(self, step: int) -> _Dealt:
        """This rank's batches from a step to the end of its update."""
        dealt = self.batching.dealt(self.layout, self.first_step + step)
        batch = self.update_of(step).batch
        return _Dealt(*(each[batch:] for each in dealt))

    def positions(self, step: int) -> list[EpochPositions]:
        return EpochPositions.of(self._from(step).positions[0], self.order.size)

    def array(self, step: int) -> Indices:
        indices: Indices = self._from(step).indices[0]
        return indices

    def chunk(self, step: int) -> list[Indices]:
        return list(self._from(step).indices)

    def _laps_of(self, step: int, chunk: list[Indices]) -> Indices:
        return self._from(step).laps

    def row_runs(self) -> Iterator[Rows]:
        for step in range(self.steps):
            positions, indices, _ = self._from(step)
            yield Rows(positions[0], indices[0], indices[0, :0])

    def place_of(self, position: int) -> tuple[int, int]:
        step, holder = self._table.step_at(position), self._rank_of(position, "runs")
        start = step - self._table.step(step)[1]
        ranks = range(*self._table.pool(step, holder).ranks)
        dealt = [self.batching.dealt(self.layout._replace(rank=rank), step) for rank in ranks]
        rank, batch, _ = np.argwhere(np.stack([each.positions for each in dealt]) == position)[0]
        return start + int(batch), ranks[rank]
