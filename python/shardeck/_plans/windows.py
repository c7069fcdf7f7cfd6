"""One epoch's batches by number, packed a window of samples at a time."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from shardeck._base.checks import MAX_SIZE, Indices
from shardeck._base.codec import Bookmark
from shardeck._orders.base import Order


class Packer(Protocol):
    samples: Order

    @property
    def window_len(self) -> int:
        """The samples in a window."""

    def pack(
        self, labels: Indices, indices: Indices, epoch: int, window: int
    ) -> tuple[Indices, list[int]]:
        """Batches a window's samples: their labels, batch after batch, and the batches' bounds.

        The labels are the indices themselves, or else positions. They decide nothing.
        """

    def digest(self, indices: Indices) -> int:
        """A 63-bit fingerprint of all that decides how these samples are packed."""


class Window(NamedTuple):
    """The batches packed from one window of samples. They are numbered from `first`."""

    first: int
    rows: Indices
    bounds: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.bounds) - 1

    def batches(self, numbers: Iterable[int]) -> list[Indices]:
        first, rows, bounds = self
        return [rows[bounds[n - first] : bounds[n - first + 1]] for n in numbers]


class Windows:
    """A window is packed when first needed, and a few are kept."""

    def __init__(self, packer: Packer, epoch: int, bookmark: Bookmark | None = None) -> None:
        self.epoch = epoch
        self._packer, self._samples, self._window_len = packer, packer.samples, packer.window_len
        self._total = -(-self._samples.size // self._window_len)
        # (first batch, window), ascending, for each window whose first batch is known.
        self._starts = [(0, 0)]
        if bookmark is not None and bookmark.window:
            self._starts.append((bookmark.first_batch, bookmark.window))
        self._packed: dict[tuple[int, bool], Window] = {}
        self._digests: dict[int, int] = {}

    def count(self, limit: int = MAX_SIZE) -> int:
        """How many batches there are, counting no further than `limit`."""
        if limit <= self._starts[-1][0]:
            return limit
        first, window = self._walk(len(self._starts) - 1, limit - 1)
        return first if window == self._total else limit

    def start_of(self, batch: int) -> tuple[int, int]:
        """(first batch, window) for the window that holds an existing batch."""
        return self._walk(bisect.bisect_left(self._starts, (batch + 1,)) - 1, batch)

    def holding(self, batch: int) -> Window:
        return self._pack(*self.start_of(batch))

    def batch(self, number: int) -> Indices:
        return self.holding(number).batches([number])[0]

    def positions(self, number: int) -> Indices:
        """Where a batch's samples stand in the order."""
        return self._pack(*self.start_of(number), as_positions=True).batches([number])[0]

    def digest(self, window: int) -> int:
        if window not in self._digests:
            self._digests = {window: self._packer.digest(self._indices(window))}
        return self._digests[window]

    def batches_with(self, index: int) -> Iterator[int]:
        """The number of each batch that holds a sample."""
        positions = self._samples.at(self.epoch).positions_of(index)
        first = 0
        for wanted in np.unique(positions // self._window_len).tolist():
            while (start := self.start_of(first))[1] < wanted:
                first = self._pack(*start).end
            window = self._pack(*start)
            rows = np.flatnonzero(window.rows == index)
            yield from (np.searchsorted(window.bounds, rows, "right") - 1 + window.first).tolist()

    def _walk(self, at: int, batch: int) -> tuple[int, int]:
        starts = self._starts
        while True:
            first, window = starts[at]
            # A window has at least one batch, so its first needs no packing to be found.
            if window == self._total or batch == first:
                return first, window
            if at + 1 == len(starts) or starts[at + 1][1] != window + 1:
                starts.insert(at + 1, (self._pack(first, window).end, window + 1))
            if batch < starts[at + 1][0]:
                return first, window
            at += 1

    def _indices(self, window: int) -> Indices:
        samples, start = self._samples, window * self._window_len
        return samples.at(self.epoch).slice(start, 1, min(self._window_len, samples.size - start))

    def _pack(self, first: int, window: int, *, as_positions: bool = False) -> Window:
        if (window, as_positions) not in self._packed:
            labels = indices = self._indices(window)
            if as_positions:
                labels = np.arange(len(indices), dtype=np.int64) + window * self._window_len
            epoch = self.epoch if self._samples.shuffled else 0
            batches = self._packer.pack(labels, indices, epoch, window)
            if len(self._packed) == 4:
                del self._packed[next(iter(self._packed))]
            self._packed[window, as_positions] = Window(first, *batches)
        return self._packed[window, as_positions]
