"""What both timelines speak of: a step, a piece of a run to search, and the job's shape."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardeck._base import EpochPositions, Position, Shard, checks
from shardeck._cli.orders import Flags
from shardeck._cli.output import Answer
from shardeck._orders import Order
from shardeck._plans import Batching, Layout

# Beyond this an answer is no longer a list to read, and may not fit in memory.
_MAX_ROWS = 10**7


def check_listable(count: int, what: str) -> None:
    if count > _MAX_ROWS:
        raise ValueError(f"there are {count:,} {what}")


class Piece(NamedTuple):
    """One epoch of the run's order, or of the same stream cut into longer epochs."""

    order: Order
    epoch: int
    #: The absolute position at which the whole search ends.
    end: int

    def laps(self, index: int) -> range:
        """The laps that the dataset which holds an index may be in."""
        start = self.epoch * self.order.size
        return self.order.laps_in(range(start, min(start + self.order.size, self.end)), index)

    def draws(self, index: int, lap: int | None) -> list[tuple[int, int]]:
        """The absolute position and the lap of each draw of an index: in any lap, or in that."""
        offsets = self.order.at(self.epoch).positions_of(index).astype(np.int64)
        laps = self.order.laps([EpochPositions(self.epoch, offsets)]).tolist()
        start = self.epoch * self.order.size
        return [
            (start + offset, own_lap)
            for offset, own_lap in zip(offsets.tolist(), laps, strict=True)
            if start + offset < self.end and lap in (None, own_lap)
        ]


def pieces(order: Order, positions: range, index: int) -> Iterator[Piece]:
    """About one for each lap over an index's dataset, if the order's own epochs are shorter.

    Shorter pieces are mostly searched in vain. Longer ones are searched again for each lap of a
    document, which lies in other sequences every time.
    """
    laps = order.laps_in(positions, index)
    count = max(laps.stop - laps.start, 1)
    check_listable(count, "laps to search")
    if not positions.start:
        order = order.in_few_epochs(-(-positions.stop // count))
    epochs = range(positions.start // order.size, -(-positions.stop // order.size))
    check_listable(epochs.stop - epochs.start, "epochs to search")
    return (Piece(order, epoch, positions.stop) for epoch in epochs)


class Step(NamedTuple):
    when: Answer
    #: Each has an "index".
    rows: list[Answer]
    laps: list[int]


class Course(NamedTuple):
    """Points along a whole run, to draw it by."""

    axis: str
    times: Sequence[float]
    #: The samples before each point.
    positions: Sequence[int]
    #: (time, size) for each change, if it is known.
    batch_sizes: Sequence[tuple[float, int]]
    saved: float | None = None
    skipped: Sequence[tuple[int, int]] = ()


def layout_from(batching: Batching, saved: Position | None, flags: Flags) -> Layout | None:
    if (size := flags.get("world_size")) is None:
        return None
    shard = Shard(checks.integer("--world-size", size, 1), 0)
    layout = batching.layout(shard, drop_last=flags.get("drop_last"), pad=not flags.get("no_pad"))
    batching.check_job(layout, saved, flags)
    return layout


def ranks_from(layout: Layout, flags: Flags) -> Sequence[int]:
    ranks, only = range(layout.replicas), flags.get("rank")
    return ranks if only is None else [checks.integer("--rank", only, 0, ranks[-1])]
