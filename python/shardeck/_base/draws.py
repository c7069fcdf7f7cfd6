"""What reaches a dataset whose items change from lap to lap.

`dataset.set_epoch` cannot carry the lap: it misses persistent workers, and one batch of a mixture
holds several laps. So the lap travels with the index.
"""

from typing import Any

from shardeck._base import checks


class Draw(int):
    """A dataset index that knows in which lap over its source it was drawn."""

    lap: int

    def __new__(cls, index: int, lap: int) -> "Draw":
        draw = super().__new__(cls, index)
        draw.lap = lap
        return draw

    def __sub__(self, start: int) -> "Draw":
        # This is how a ConcatDataset turns an index into a row of one of its parts.
        row = super().__sub__(start)
        return row if row is NotImplemented else type(self)(row, self.lap)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (int(self), self.lap)


class Moved(Draw):
    """One that a wrapper has computed, so that saved state cannot tell which items were read."""


def lap_of(index: object) -> int:
    return index.lap if isinstance(index, Draw) else 0


def with_lap(row: int, of: int) -> int:
    """`row` as an index that reads `Sequences` in the lap in which the index `of` was drawn.

    It is for a dataset that wraps `Sequences` and computes an index of its own. If `of` is a plain
    int, the lap is 0.
    """
    is_same = checks.whole("of", of) == (row := checks.whole("row", row)) and type(of) is Draw
    return of if is_same else Moved(row, lap_of(of))
