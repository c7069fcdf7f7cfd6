"""What the `shardeck` command asks of a run, whether that counts steps across epochs or updates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from shardeck._base import checks
from shardeck._base.codec import Position
from shardeck._cli.search import Piece
from shardeck._orders.base import Order
from shardeck._plans.layout import Layout

Answer = dict[str, Any]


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
    batch_sizes: Sequence[tuple[int, int]]
    saved: float | None = None
    skipped: Sequence[tuple[int, int]] = ()


class Run(ABC):
    #: What it counts.
    unit: ClassVar[str]
    #: The facts about a step that its rows need, where several steps share a table.
    in_rows: ClassVar[tuple[str, ...]]

    def __init__(self, order: Order, saved: Position | None) -> None:
        self.order, self.saved = order, saved

    @abstractmethod
    def plan(self, epochs: int | None) -> Answer: ...

    @abstractmethod
    def course(self, epochs: int | None, points: int) -> Course: ...

    @abstractmethod
    def step(self, step: int, epoch: int | None, only_rank: int | None) -> Step: ...

    @abstractmethod
    def to_search(self, epoch: int | None, epochs: int | None) -> tuple[range, Answer]:
        """The absolute positions that these flags stand for, and the facts that say so."""

    @abstractmethod
    def sightings(self, piece: Piece, index: int, lap: int | None = None) -> list[Answer]:
        """When a sample is read in a piece of the run: in any lap, or in that one."""


def ranks_of(layout: Layout, only: int | None) -> Sequence[int]:
    ranks = range(layout.replicas)
    return ranks if only is None else [checks.integer("--rank", only, 0, ranks[-1])]
