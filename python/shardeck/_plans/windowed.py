"""Batches that are packed a window at a time, whatever the ranks, and then dealt whole."""

from abc import abstractmethod
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import MAX_SIZE, Bookmark, EpochPositions, Indices, Inputs, Position, checks
from shardeck._orders import Order, inner_description
from shardeck._plans.base import POSITIONS, Batching, Layout, Plan, Restored
from shardeck._plans.columns import Column
from shardeck._plans.windows import PackedWindows, Windows


class Windowed(Batching):
    """Its positions count batches. A subclass packs, and describes its order as "samples"."""

    column: Column
    #: The latest epoch's windows, numbered from its start and from the latest bookmark.
    _latest: tuple[Windows, Windows] | None = None

    def __init__(self, order: Order, steps_per_epoch: int | None) -> None:
        super().__init__(order)
        if steps_per_epoch is not None:
            steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, 1)
            if order.size == 0:
                raise ValueError(f"steps_per_epoch is {steps_per_epoch}, but there are no samples")
        self.steps_per_epoch, self.has_fixed_length = steps_per_epoch, steps_per_epoch is not None

    @abstractmethod
    def _packer(self) -> _core.Packer: ...

    @abstractmethod
    def _as_in(self, saved: dict[str, Any], is_remixed: bool) -> "Windowed":
        """With the saved run's value for each setting that a load may change."""

    def tells_apart(self, indices: range) -> str | None:
        if self.column.varies_in(indices):
            return f"another value in {self.column.name}"
        return super().tells_apart(indices)

    def check_padding(self, pad: bool) -> None:
        if self.steps_per_epoch is not None and not pad:
            raise ValueError(
                "pad=False gives each sample exactly once, so "
                f"steps_per_epoch={self.steps_per_epoch} cannot apply"
            )

    def agreed_on(self, *, thorough: bool) -> dict[str, object]:
        fields: dict[str, object] = {"steps_per_epoch": self.steps_per_epoch}
        if thorough:
            fields[f"the digest of {self.column.name}"] = self.column.thorough_digest()
        return fields

    def plan(self, layout: Layout, start: Position) -> Plan:
        return WindowedPlan(self, layout, start)

    def windows(self, position: Position) -> Windows:
        if self._latest is None or self._latest[0].packed.epoch != position.epoch:
            packing = self._packer(), self.column, self.drop_last
            whole = Windows(PackedWindows(self.order, position.epoch, *packing))
            self._latest = (whole, whole)
        whole, resumed = self._latest
        if position.bookmark is None:
            return whole
        # Numbered apart: a bookmark comes from outside, and must not colour other counts.
        if resumed.bookmark != position.bookmark:
            resumed = Windows(whole.packed, position.bookmark)
            self._latest = (whole, resumed)
        return resumed

    def _check_same_packing(self, saved: dict[str, Any], is_remixed: bool) -> None:
        own, but = self._as_in(saved, is_remixed), ["samples"]
        if is_remixed:
            count, fields = saved.get(self.column.name), self.column.describe()
            own = own.replace(column=self.column.before_remix(count))
            if self.order.rearranges(saved) and "source" not in (count, fields[self.column.name]):
                but += fields
        own.check_same(saved, but)

    def restore(self, saved: dict[str, Any], position: Position, remix: bool) -> Restored:
        # A framework loads without `remix`, after the script has loaded with it.
        self._check_same_packing(saved, remix or self.order.is_remix)
        inner = inner_description(saved)
        size, bookmark = self.order.size, position.bookmark or Bookmark(0, 0, 0, 0)
        window_len, offset = self._packer().window_len, position.offset
        if not bookmark.window <= bookmark.first_batch <= bookmark.window * window_len <= size:
            raise ValueError(f"state's bookmark {list(bookmark)} does not fit this order")
        checks.integer("state's position", offset, 0, bookmark.end or size)
        # A window is packed as a whole, so new weights must wait for the next window.
        cut = min((bookmark.window + 1) * window_len, size) if offset else 0
        restored = self.over(self.order.continuing(inner, position.epoch, cut, remix))
        if not offset:
            return restored, Position(position.epoch)
        if position.bookmark is None:
            raise ValueError(f"state's position is {offset}, but its order has no bookmark")
        windows = restored.windows(position)
        if windows.packed.digest(bookmark.window) != bookmark.digest:
            raise ValueError(
                "state belongs to another order: its bookmark does not match these "
                f"{self.column.name}"
            )
        end = bookmark.end or windows.count(offset + 1)
        checks.integer("state's position", offset, 0, end)
        return restored, position._replace(finished=offset == end, unit=self.unit)

    def check_job(self, layout: Layout, saved: Position | None, inputs: Inputs) -> None:
        steps = self.steps_per_epoch
        if layout.tail == "uneven" and steps is not None:
            raise ValueError("--no-pad gives each sample once, so --steps-per-epoch cannot apply")
        if not (saved and saved.bookmark):
            return
        if not (end := saved.bookmark.end) and steps is not None:
            raise ValueError(
                "this run did not fix the length of its epochs: omit --steps-per-epoch"
            )
        if end != (steps or 0) * layout.replicas:
            raise ValueError(
                f"this run fixed its epochs at {end:,} batches: pass --steps-per-epoch and "
                "--world-size with that product, or under global_batch_size that many steps"
            )


class WindowedPlan(Plan):
    """Deals whole batches as a sampler deals samples, without first counting them all."""

    def __init__(self, batching: Windowed, layout: Layout, start: Position) -> None:
        super().__init__(batching, layout, start)
        self.windows = batching.windows(start)
        #: The layout by which whole batches are dealt.
        self._dealing = layout
        # A resumed epoch keeps its saved end, whatever the new number of ranks.
        saved_end = start.bookmark.end if start.bookmark else 0
        self._end = saved_end or (batching.steps_per_epoch or 0) * layout.replicas
        checks.integer("steps_per_epoch x num_replicas", self._end)
        self._end = self._end and max(self._end, start.offset)

    def _size(self, steps: int) -> int:
        """The epoch's batches, or a lower bound that is as good for the first `steps` steps."""
        horizon = self.start.offset + steps * self._dealing.replicas + 1
        return self._end or self.windows.count(min(horizon, MAX_SIZE))

    def _deal(self, steps: int) -> _core.Deal:
        return self._dealing.deal(self._size(steps), self.start.offset)

    def _number(self, step: int) -> tuple[int, bool]:
        """The number of this rank's batch at a step, and whether it is not a repeat."""
        deal = self._deal(step + 1)
        (position,) = POSITIONS.dealt(deal, step, 1).tolist()
        batches = self.windows.count(position + 1)
        if not batches:
            raise ValueError("steps_per_epoch is set, but with drop_last=True there are no batches")
        return position % batches, position < batches and deal.real_rows(step) > 0

    @property
    def steps(self) -> int:  # type: ignore[override]
        return self._deal(MAX_SIZE).steps

    def has_step(self, step: int) -> bool:
        return step < self._deal(step + 1).steps

    def array(self, step: int) -> Indices:
        return self.windows.batch(self._number(step)[0])

    def chunk(self, step: int) -> list[Indices]:
        number, is_real = self._number(step)
        window, steps = self.windows.holding(number), 1
        if is_real:  # Later steps that end inside this window need no more counting.
            end = min(window.end, self._end or MAX_SIZE)
            inside = self._dealing._replace(tail="drop").deal(end, self.start.offset)
            steps = max(inside.steps - step, 1)
        return window.batches(number, steps, self._dealing.replicas)

    def positions(self, step: int) -> list[EpochPositions]:
        offsets = self.windows.batch(self._number(step)[0], as_positions=True)
        return [EpochPositions(self.start.epoch, offsets)]

    def real_rows(self, step: int) -> int:
        number, is_real = self._number(step)
        return len(self.windows.batch(number)) if is_real else 0

    def rows_before_padding(self) -> int:
        size, replicas = self._size(MAX_SIZE), self._dealing.replicas
        last_step = self.start.offset + (self.steps - 1) * replicas
        real = range(last_step, self.windows.count(size))
        if not self.steps or self._dealing.tail != "pad" or len(real) >= replicas:
            return 0
        return sum(len(self.windows.batch(number)) for number in real)

    def position_after(self, steps: int) -> Position:
        offset = self._deal(steps + 1).position_after(steps)
        if not offset:
            return Position(self.start.epoch)
        first, window = self.windows.start_of(self.windows.count(offset) - 1)
        finished = offset == self._size(steps + 1)
        bookmark = Bookmark(window, first, self._end, self.windows.packed.digest(window))
        return Position(self.start.epoch, offset, finished, bookmark, self.batching.unit)

    def locate(self, index: int) -> list[tuple[int, int]]:
        size, deal = self._size(MAX_SIZE), self._deal(MAX_SIZE)
        batches = self.windows.count(size)
        numbers = self.windows.batches_with(index)
        positions = (position for number in numbers for position in range(number, size, batches))
        return sorted({seen for position in positions for seen in deal.locate(position)})

    def summary(self) -> dict[str, int]:
        batches, layout = self.windows.count(), self._dealing
        surplus = 0 if layout.tail == "uneven" else self.steps * layout.replicas - batches
        repeated, dropped = max(surplus, 0), max(-surplus, 0)
        return {"batches": batches, "repeated_batches": repeated, "dropped_batches": dropped}


class SplitPlan(WindowedPlan):
    """Each step is one batch, cut into a run for each rank, and padded with its own first rows."""

    def __init__(self, batching: Windowed, layout: Layout, start: Position) -> None:
        super().__init__(batching, Layout(1, 0), start)
        self.layout = layout

    def _width(self, size: int) -> int:
        return -(-size // self.layout.replicas)

    def _share(self, step: Indices) -> Indices:
        width, rank = self._width(len(step)), self.layout.rank
        if width * self.layout.replicas == len(step):
            return step[rank * width : (rank + 1) * width]
        return step[POSITIONS.dealt(self._split(len(step)), 0, width)]

    def _split(self, size: int) -> _core.Deal:
        return Layout(self.layout.replicas, self.layout.rank, self._width(size)).deal(size)

    def array(self, step: int) -> Indices:
        return self._share(super().array(step))

    def chunk(self, step: int) -> list[Indices]:
        return list(map(self._share, super().chunk(step)))

    def positions(self, step: int) -> list[EpochPositions]:
        return [EpochPositions(epoch, self._share(at)) for epoch, at in super().positions(step)]

    def real_rows(self, step: int) -> int:
        size = super().real_rows(step)
        return size and self._split(size).real_rows(0)

    def rows_before_padding(self) -> int:
        size = super().real_rows(self.steps - 1) if self.steps else 0
        return size if size % self.layout.replicas else 0

    def locate(self, index: int) -> list[tuple[int, int]]:
        seen = set()
        for step, _ in super().locate(index):
            whole = super().array(step)
            for row in np.flatnonzero(whole == index).tolist():
                seen |= {(step, rank) for _, rank in self._split(len(whole)).locate(row)}
        return sorted(seen)
