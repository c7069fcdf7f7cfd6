"""What the `shardeck` command asks of a run, whether that counts steps across epochs or updates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from shardeck._base import Position, checks
from shardeck._cli.search import Piece
from shardeck._orders import Order
from shardeck._plans import Layout
from shardeck._state import Data, located, number_in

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
    def plan(self, epochs: int | None, data: Data) -> Answer: ...

    def _sources(self, end: int, data: Data) -> Answer:
        """What the run takes from each source before an absolute position."""
        rows = [use._asdict() for use in self.order.usage_before(end)]
        lengths: dict[str, set[int]] = {}
        for name, part, _ in located(self.order, data):
            lengths.setdefault(name, set()).add(number_in(part, "seq_len"))
        if rows and all(len(lengths.get(row["source"], ())) == 1 for row in rows):
            tokens = [row["draws"] * min(lengths[row["source"]]) for row in rows]
            total = max(sum(tokens), 1)
            pairs = zip(rows, tokens, strict=True)
            rows = [row | {"tokens": own, "share_of_tokens": own / total} for row, own in pairs]
            # A mean of weights over sequences of several lengths is no share of anything.
            for row in rows if len(set.union(*lengths.values())) > 1 else ():
                del row["weight"]
        return {"sources": rows} if rows else {}

    @abstractmethod
    def position_of(self, when: Answer) -> int:
        """The absolute position at which a step, as its facts give it, starts."""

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
