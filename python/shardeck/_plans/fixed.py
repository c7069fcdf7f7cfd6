"""Batches of one size. A bare sampler is dealt as batches of one."""

from collections.abc import Iterator
from typing import Any

from shardeck import _core
from shardeck._base import EpochPositions, Indices, Inputs, Position, Shard, another_order, checks
from shardeck._orders import Order, order_from
from shardeck._plans.base import Batching, Layout, Plan, Restored, Rows, chunk_len, tail_of

_RUN = 2**15
_LOAD_HINT = (
    ". Load it into what saved it: a loader, or the batch sampler or sampler around this one"
)


class Fixed(Batching):
    """It adds nothing to its order's description, so that a state loads under any batch size."""

    batch_size: int
    _padding_last = False

    def __init__(
        self, order: Order, batch_size: int = 1, drop_last: bool = False, full_batches: bool = False
    ) -> None:
        super().__init__(order)
        self.batch_size, self.drop_last, self.full_batches = batch_size, drop_last, full_batches

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Fixed":
        return cls.from_inputs(order_from(saved, inputs), inputs)

    @classmethod
    def from_inputs(cls, order: Order, inputs: Inputs) -> "Fixed":
        size = inputs.need("batch_size", "steps depend on the batch size")
        full_batches = inputs.get("full_batches", False)
        return cls(order, checks.integer("--batch-size", size, 1), full_batches=full_batches)

    def describe(self) -> dict[str, Any]:
        return self.order.describe()

    @property
    def json(self) -> str:
        return self.order.json

    def check_padding(self, pad: bool) -> None:
        tail_of(drop_last=self.drop_last, pad=pad, full_batches=self.full_batches)

    def share(self, processes: int, option: str) -> int:
        if self.batch_size % processes:
            raise ValueError(
                f"{option}=True cannot split batch_size={self.batch_size} among "
                f"{processes} processes"
            )
        return self.batch_size // processes

    def with_padding_last(self) -> "Fixed":
        return self.replace(_padding_last=True)

    def layout(self, shard: Shard, *, drop_last: bool, pad: bool) -> Layout:
        drop_last = drop_last or self.drop_last
        tail = tail_of(drop_last=drop_last, pad=pad, full_batches=self.full_batches)
        layout = Layout(*shard, self.batch_size, tail, "turns" if self.order.by_turns else "runs")
        return layout.with_padding_last() if self._padding_last else layout

    def plan(self, layout: Layout, start: Position) -> "FixedPlan":
        return FixedPlan(self, layout, start)

    def restore(self, saved: dict[str, Any], position: Position, remix: bool) -> Restored:
        if isinstance(saved.get("samples"), dict) and saved.get("kind") != self.order.kind:
            raise another_order("kind", saved.get("kind"), self.order.kind, _LOAD_HINT)
        order, position = self.order.restore(saved, position, remix)
        return self.over(order), position


class Single(Fixed):
    """A sampler's own batching."""

    yields_batches = False


class WholeBatches(Fixed):
    """The batches that one process would make, for a loss that is a mean over its batch."""

    def layout(self, shard: Shard, *, drop_last: bool, pad: bool) -> Layout:
        return Layout(*shard, self.batch_size, "whole")


class FixedPlan(Plan):
    def __init__(self, batching: Fixed, layout: Layout, start: Position) -> None:
        super().__init__(batching, layout, start)
        self.deal = layout.deal(self.order.size, start.offset)
        self.steps, self._slots = self.deal.steps, self.deal.slots

    def indices(self, first: int, count: int) -> Indices:
        """Up to `count` of this rank's samples, from slot `first` on."""
        return self._dealt(self.order.at(self.start.epoch), first, count)

    def _offsets(self, first: int, count: int) -> Indices:
        return self._dealt(_core.Order.sequential(self.order.size), first, count)

    def _dealt(self, order: _core.Order, first: int, count: int) -> Indices:
        return order.dealt(self.deal, first, min(count, self._slots - first))

    def array(self, step: int) -> Indices:
        return self.indices(step * self.layout.batch_size, self.layout.batch_size)

    def flat_chunk(self, step: int) -> Indices:
        size = self.layout.batch_size
        return self.indices(step * size, chunk_len(step * size, size))

    def chunk(self, step: int) -> list[Indices]:
        rows, size = self.flat_chunk(step), self.layout.batch_size
        if len(rows) < size:
            return [rows]
        return list(rows[: len(rows) - len(rows) % size].reshape(-1, size))

    def _laps_of(self, step: int, chunk: list[Indices]) -> Indices:
        return self.order.laps(self.positions(step, len(chunk))).reshape(len(chunk), -1)

    def positions(self, step: int, steps: int = 1) -> list[EpochPositions]:
        size = self.layout.batch_size
        return [EpochPositions(self.start.epoch, self._offsets(step * size, steps * size))]

    def real_rows(self, step: int) -> int:
        return self.deal.real_rows(step)

    def rows_before_padding(self) -> int:
        return self.deal.rows_before_padding(max(self.steps - 1, 0))

    def row_runs(self) -> Iterator[Rows]:
        for first in range(0, self._slots, _RUN):
            rows, real = self.indices(first, _RUN), max(self.deal.real_slots - first, 0)
            yield Rows(self._offsets(first, _RUN)[:real], rows[:real], rows[real:])

    def position_after(self, steps: int) -> Position:
        offset = self.deal.position_after(steps)
        return Position(self.start.epoch, offset, finished=offset == self.order.size)

    def locate(self, index: int) -> list[tuple[int, int]]:
        positions = self.order.at(self.start.epoch).positions_of(index).tolist()
        return sorted({seen for position in positions for seen in self.deal.locate(position)})

    def summary(self) -> dict[str, int]:
        return {
            "batch_size": self.layout.batch_size,
            "padding_per_epoch": self.deal.padding,
            "dropped_per_epoch": self.deal.left_over if self.layout.tail == "drop" else 0,
        }
