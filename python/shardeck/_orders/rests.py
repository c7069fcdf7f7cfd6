"""A dataset that is the rest of an earlier run's lap, as an order must know it."""

import math
from fractions import Fraction
from typing import NamedTuple

from shardeck import _core


class Rest(NamedTuple):
    """The dataset's later laps are stretches of the corpus's own shuffled laps.

    An order reads those in sequence. A shuffle would mix the end of one lap with the next.
    """

    first: int
    size: int
    #: The sequences in the rest, which may be none, and those in a lap of the corpus.
    rows: int
    lap_rows: int
    #: The corpus's laps over all stages, once the rest has been read.
    laps: int

    def is_shuffled(self, lap: int) -> bool:
        return lap == 0 < self.rows

    def lap_of_source(self, seed: int, source: int, lap: int) -> _core.Order:
        if self.is_shuffled(lap):
            return _core.Order.source_lap(self.size, seed, source, lap)
        return _core.Order.sequential(self.size)

    def laps_after(self, draws: int) -> float:
        return self.laps + (draws - self.rows) / self.lap_rows

    def draws_within(self, laps: Fraction) -> int:
        return max(self.rows + math.floor((laps - self.laps) * self.lap_rows), 0)


def whole_rest(rests: tuple[Rest, ...], size: int) -> Rest | None:
    """The one that is all of a dataset of this size, if there is one."""
    return rests[0] if rests and (rests[0].first, rests[0].size) == (0, size) else None
