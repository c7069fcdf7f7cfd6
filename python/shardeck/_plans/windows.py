"""One epoch's batches by number, packed a window of samples at a time."""

import bisect
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardeck import _core
from shardeck._base import MAX_SIZE, Bookmark, Indices, checks
from shardeck._orders import Order
from shardeck._plans.columns import Column

# Packed windows are kept for a loop that lags behind its workers: this many samples, or four.
_KEPT_SAMPLES = 2**19
# Of so many samples, between two looks at the clock.
_COUNTED_TOGETHER = 2**23
# A count that has taken this many seconds, and needs as many more, says so.
_PATIENCE = 0.5
# With fewer samples left than this, a slow count is only a busy machine.
_LONG_COUNT = 2**22


class Window(NamedTuple):
    """The batches packed from one window of samples. They are numbered from `first`."""

    first: int
    rows: Indices
    bounds: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.bounds) - 1

    def batches(self, number: int, count: int = 1, apart: int = 1) -> list[Indices]:
        first, rows, bounds = self
        at, stop = number - first, number - first + count * apart
        spans = zip(bounds[at:stop:apart], bounds[at + 1 : stop + 1 : apart], strict=True)
        return [rows[start:end] for start, end in spans]


class PackedWindows:
    """What each of an epoch's windows holds. No window is counted twice."""

    def __init__(
        self, order: Order, epoch: int, packer: _core.Packer, column: Column, drop_last: bool
    ) -> None:
        self.order, self.epoch, self.window_len = order, epoch, packer.window_len
        self._packer, self._column, self._drop_last = packer, column, drop_last
        self.total = -(-self.order.size // self.window_len)
        self._counts: dict[int, int] = {}
        self._packed: dict[tuple[int, bool], tuple[Indices, list[int]]] = {}
        self._digests: dict[int, int] = {}

    def count(self, window: int, *, by_packing: bool) -> int:
        """A window's batches. Counting them takes a third of the time of packing them."""
        if by_packing and window not in self._counts:
            self.pack(window)
        elif window not in self._counts:
            indices = self._indices(window)
            self._note_count(window, self._packer.count(indices, self._column.at(indices)))
        return self._counts[window]

    def is_counted(self, window: int) -> bool:
        return window in self._counts

    def count_together(self, first: int, count: int) -> None:
        """Counts some of so many windows ahead of `count`, on several threads."""
        stop = min(first + min(count, _COUNTED_TOGETHER // self.window_len), self.total)
        if stop > first + 1 and not self.is_counted(first):
            order, values = self.order.at(self.epoch), self._column.values
            counts = self._packer.count_windows(order, values, first, stop)
            self._counts.update(each for each in counts if each[1])  # An empty one may be an error.

    def pack(self, window: int, *, as_positions: bool = False) -> tuple[Indices, list[int]]:
        """A window's samples, or their positions, batch after batch; and the batches' bounds."""
        if (window, as_positions) not in self._packed:
            rows = indices = self._indices(window)
            if as_positions:
                rows = np.arange(len(indices), dtype=np.int64) + window * self.window_len
            key = (self.order.seed_bits, self.epoch if self.order.shuffled else 0, window)
            rows, bounds = self._packer.pack(rows, self._column.at(indices), *key)
            self._note_count(window, len(bounds) - 1)
            if len(self._packed) >= max(_KEPT_SAMPLES // self.window_len, 4):
                del self._packed[next(iter(self._packed))]
            self._packed[window, as_positions] = rows, bounds
        return self._packed[window, as_positions]

    def digest(self, window: int) -> int:
        if window not in self._digests:
            values = self._column.at(self._indices(window))
            self._digests = {window: self._column.fingerprint(values)}
        return self._digests[window]

    def may_be_empty(self, window: int) -> bool:
        return self._drop_last and window == self.total - 1

    def _note_count(self, window: int, count: int) -> None:
        if not count and not self.may_be_empty(window):
            raise ValueError(
                f"drop_last=True would drop {self.window_len:,} samples in a row, among which no "
                "batch is full: use fewer groups, or drop_last=False"
            )
        self._counts[window] = count

    def _indices(self, window: int) -> Indices:
        order, start = self.order, window * self.window_len
        return order.at(self.epoch).slice(start, 1, min(self.window_len, order.size - start))


class Windows:
    """Numbers the batches, from the epoch's start and from a bookmark, as far as it is asked."""

    def __init__(self, packed: PackedWindows, bookmark: Bookmark | None = None) -> None:
        self.packed, self.bookmark = packed, bookmark
        # (first batch, window), ascending, for each window whose first batch is known.
        self._starts = [(0, 0)]
        if bookmark is not None and bookmark.window:
            self._starts.append((bookmark.first_batch, bookmark.window))
        # The batches in the latest window counted, or the most that there can be.
        self._usual = packed.window_len

    def count(self, limit: int = MAX_SIZE) -> int:
        """How many batches there are, counting no further than `limit`."""
        if limit <= self._starts[-1][0]:
            return limit
        first, window = self._walk(len(self._starts) - 1, limit - 1)
        return first if window == self.packed.total else limit

    def start_of(self, batch: int) -> tuple[int, int]:
        """(first batch, window) for the window that holds an existing batch."""
        return self._walk(bisect.bisect_left(self._starts, (batch + 1,)) - 1, batch)

    def holding(self, batch: int, *, as_positions: bool = False) -> Window:
        first, window = self.start_of(batch)
        return Window(first, *self.packed.pack(window, as_positions=as_positions))

    def batch(self, number: int, *, as_positions: bool = False) -> Indices:
        return self.holding(number, as_positions=as_positions).batches(number)[0]

    def batches_with(self, index: int) -> Iterator[int]:
        """The number of each batch that holds a sample."""
        packed, first = self.packed, 0
        positions = packed.order.at(packed.epoch).positions_of(index)
        for wanted in np.unique(positions // packed.window_len).tolist():
            while (start := self.start_of(first))[1] < wanted:
                first = start[0] + packed.count(start[1], by_packing=False)
            rows, bounds = packed.pack(wanted)
            found = np.searchsorted(bounds, np.flatnonzero(rows == index), "right")
            yield from (found - 1 + start[0]).tolist()

    def _walk(self, at: int, batch: int) -> tuple[int, int]:
        starts, packed, wait = self._starts, self.packed, None
        while True:
            first, window = starts[at]
            # A window's first batch needs no count to be found.
            if window == packed.total or (batch == first and not packed.may_be_empty(window)):
                return first, window
            if at + 1 == len(starts) or starts[at + 1][1] != window + 1:
                # A rank that is reading on from window to window will want this one's batches.
                is_next = wait is None and batch - first < self._usual
                wait = wait or _Wait(first, window)
                packed.count_together(window, (batch - first) // max(self._usual, 1))
                self._usual = packed.count(window, by_packing=is_next)
                starts.insert(at + 1, (first + self._usual, window + 1))
                if not packed.is_counted(window + 1):
                    wait.warn_if_long(*starts[at + 1], batch, packed)
            if batch < starts[at + 1][0]:
                return first, window
            at += 1


class _Wait:
    """Times a count. A progress bar starts one unasked, and the run would seem to hang."""

    def __init__(self, first: int, window: int) -> None:
        self._first, self._window, self._began = first, window, time.monotonic()
        self._has_warned = False

    def warn_if_long(self, first: int, window: int, goal: int, packed: PackedWindows) -> None:
        spent = time.monotonic() - self._began
        if spent < _PATIENCE or self._has_warned:
            return
        done = window - self._window
        left = min(packed.total - window, (goal - first) * done // max(first - self._first, 1))
        if spent * left / done >= _PATIENCE and left * packed.window_len >= _LONG_COUNT:
            self._has_warned = True
            checks.warn(
                f"counting the batches in {left * packed.window_len:,} more samples will take "
                f"about {spent * left / done:,.0f} s. If len() asked for that, as a progress bar "
                "does, give the bar a total, or give the batch sampler steps_per_epoch"
            )
