"""Token batches: an order whose positions count batches, packed a window at a time."""

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import MAX_SIZE, Indices, show
from shardeck._orders.base import Described, Order, digest
from shardeck._base.codec import Bookmark, Place

# How many evenly spaced lengths the saved state fingerprints. All of them would take a pass.
_DIGEST_SAMPLES = 256
# `verify` can afford a run of this many at each of those places.
_THOROUGH_RUN = 2**16


class TokenBatches(Described):
    _latest: "Windows | None" = None

    def __init__(
        self, samples: Order, lengths: Any, max_tokens: int, cost: str, steps_per_epoch: int | None
    ) -> None:
        self.samples = samples
        self.lengths = checks.vector("lengths", lengths, integers=True)
        if len(self.lengths) != samples.dataset_size:
            raise ValueError(
                f"lengths has {len(self.lengths)} entries, for {samples.dataset_size} samples"
            )
        self.max_tokens = checks.integer("max_tokens", max_tokens, 1)
        if cost not in ("padded", "sum"):
            raise ValueError(f"cost must be 'padded' or 'sum', got {show(cost)}")
        self.cost = cost
        if steps_per_epoch is not None:
            steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, 1)
            if samples.size == 0:
                raise ValueError(f"steps_per_epoch is {steps_per_epoch}, but there are no samples")
        self.steps_per_epoch = steps_per_epoch

    @property
    def shuffled(self) -> bool:
        return self.samples.shuffled

    @property
    def budget(self) -> _core.Budget:
        return _core.Budget(self.max_tokens, self.cost == "padded")

    def describe(self) -> dict[str, Any]:
        spaced = self.lengths[:: len(self.lengths) // _DIGEST_SAMPLES + 1]
        return {
            "kind": "tokens",
            "max_tokens": self.max_tokens,
            "cost": self.cost,
            "lengths": len(self.lengths),
            "lengths_digest": digest(spaced.astype(np.int64)),
            "samples": self.samples.describe(),
        }

    def thorough_digest(self) -> str:
        spacing = max(len(self.lengths) // _DIGEST_SAMPLES + 1, _THOROUGH_RUN)
        runs = (
            self.lengths[at : at + _THOROUGH_RUN] for at in range(0, len(self.lengths), spacing)
        )
        return digest(np.array([_digest_lengths(run) for run in runs], np.int64))

    def windows(self, place: Place) -> "Windows":
        if place.bookmark is not None:
            # Not shared: a bookmark comes from outside, and must not colour other counts.
            return Windows(self, place.epoch, place.bookmark)
        if self._latest is None or self._latest.epoch != place.epoch:
            self._latest = Windows(self, place.epoch)
        return self._latest

    def restore(self, saved: dict[str, Any], place: Place, remix: bool) -> tuple[Order, Place]:
        """The order of samples, and the place, with which to continue a saved run."""
        counted = saved.get("lengths")
        # Sources appended by a remix, now or earlier, bring more lengths.
        may_grow = remix or getattr(self.samples, "remixed", None) is not None
        own = (
            self.replace(lengths=self.lengths[:counted])
            if may_grow and type(counted) is int
            else self
        )
        own.check_same(saved, but=("samples",))
        if not isinstance(saved["samples"], dict):
            raise ValueError(f"state's order is damaged: samples is {show(saved['samples'])}")
        window_len, bookmark = self.budget.window_len, place.bookmark or Bookmark(0, 0, 0, 0)
        if (
            not bookmark.window
            <= bookmark.first_batch
            <= bookmark.window * window_len
            <= self.samples.size
        ):
            raise ValueError(f"state's bookmark {list(bookmark)} does not fit this order")
        checks.integer("state's position", place.position, 0, bookmark.end or self.samples.size)
        # A window's batches are shuffled, so new weights must wait for the next window.
        cut = min((bookmark.window + 1) * window_len, self.samples.size) if place.position else 0
        samples = self.samples.continuing(saved["samples"], place.epoch, cut, remix)
        if not place.position:
            return samples, Place(place.epoch)
        if place.bookmark is None:
            raise ValueError(f"state's position is {place.position}, but its order has no bookmark")
        windows = self.replace(samples=samples).windows(place)
        if windows.digest(bookmark.window) != bookmark.digest:
            raise ValueError(
                "state belongs to another order: its bookmark does not match these lengths"
            )
        end = bookmark.end or windows.count(place.position + 1)
        checks.integer("state's position", place.position, 0, end)
        return samples, place._replace(finished=place.position == end)


def _digest_lengths(lengths: NDArray[Any]) -> int:
    return _core.digest(lengths.astype(np.int64).view(np.uint64)) >> 1


class Window(NamedTuple):
    """The batches packed from one window of samples. They are numbered from `first`."""

    first: int
    indices: Indices
    bounds: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.bounds) - 1

    def batches(self, numbers: list[int]) -> Iterator[list[int]]:
        first, indices, bounds = self
        return (indices[bounds[n - first] : bounds[n - first + 1]].tolist() for n in numbers)


class Windows:
    """One epoch's batches by number. A window is packed when first needed, and a few are kept."""

    def __init__(self, order: TokenBatches, epoch: int, bookmark: Bookmark | None = None) -> None:
        self.epoch = epoch
        self._samples, self._lengths, self._budget = order.samples, order.lengths, order.budget
        self._total = -(-order.samples.size // self._budget.window_len)
        # (first batch, window), ascending, for each window whose first batch is known.
        self._starts = [(0, 0)]
        if bookmark is not None and bookmark.window:
            self._starts.append((bookmark.first_batch, bookmark.window))
        self._packed: dict[int, Window] = {}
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

    def batch(self, number: int) -> list[int]:
        return next(self.holding(number).batches([number]))

    def digest(self, window: int) -> int:
        if window not in self._digests:
            self._digests = {window: _digest_lengths(self._lengths[self._indices(window)])}
        return self._digests[window]

    def batches_with(self, index: int) -> Iterator[int]:
        """The number of each batch that holds a sample."""
        positions = self._samples.at(self.epoch).positions_of(index)
        first = 0
        for wanted in np.unique(positions // self._budget.window_len).tolist():
            while (start := self.start_of(first))[1] < wanted:
                first = self._pack(*start).end
            window = self._pack(*start)
            rows = np.flatnonzero(window.indices == index)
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
        samples, size = self._samples, self._budget.window_len
        start = window * size
        return samples.at(self.epoch).slice(start, 1, min(size, samples.size - start))

    def _pack(self, first: int, window: int) -> Window:
        if window not in self._packed:
            samples, indices = self._samples, self._indices(window)
            lengths = self._lengths[indices]
            if lengths.dtype == np.uint64:  # so that a huge one is not reported as negative
                lengths = lengths.clip(max=MAX_SIZE)
            lengths = lengths.astype(np.int64, copy=False)
            epoch = self.epoch if samples.shuffled else 0
            batches = self._budget.pack(indices, lengths, samples.seed_bits, epoch, window)
            if len(self._packed) == 4:
                del self._packed[next(iter(self._packed))]
            self._packed[window] = Window(first, *batches)
        return self._packed[window]
