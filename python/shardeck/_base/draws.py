"""What reaches a dataset whose items change from lap to lap.

`dataset.set_epoch` cannot carry the lap: it misses persistent workers, and one batch of a mixture
holds several laps. So the lap travels with the index.
"""

from abc import ABC, abstractmethod
from typing import Any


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
        return row if row is NotImplemented else Draw(row, self.lap)

    def __reduce__(self) -> tuple[Any, ...]:
        return Draw, (int(self), self.lap)


def lap_of(index: object) -> int:
    return index.lap if isinstance(index, Draw) else 0


class LapReader(ABC):
    """A dataset that must be given draws, and that saved state must recognise."""

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """Everything that decides the items, as flat JSON data. It is part of the state format."""


def description_of(reader: LapReader) -> dict[str, Any]:
    return reader._describe()  # noqa: SLF001 (a public method would be permanent)
