"""The pieces in which a run is searched for a sample."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardeck._cli.limits import check_listable
from shardeck._orders import EpochPositions, Order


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
