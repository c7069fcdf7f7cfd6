"""Datasets that read laps: what a run must know of them, and the check that it does."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from numpy.typing import NDArray

from shardeck._base.checks import subscript, warn
from shardeck._base.draws import Draw, lap_of
from shardeck._base.reads import Ticket

Arrays: TypeAlias = dict[str, NDArray[Any]]
#: Each row's (index, lap). The index is in range, and not negative.
Draws: TypeAlias = Sequence[tuple[int, int]]


def checked_draws(indices: Iterable[int], size: int) -> Draws:
    return [(subscript("index", index, size), lap_of(index)) for index in indices]


class Stretch(NamedTuple):
    """The tokens from `start` to `stop` of one file."""

    file: Hashable
    start: int
    stop: int


def identity_of(description: dict[str, Any]) -> Hashable:
    return repr(sorted(description.items()))


class Tokens(ABC):
    """What a lap reader cuts its items from: `describe`, `spans`, `fill` and `will_need`."""

    #: Whether the items differ from lap to lap.
    shuffle: bool | Literal["cuts"]
    #: Whether positions restart at each document.
    isolation: bool | Literal["positions"] = False
    #: Whether a batch of them also has its documents' boundaries.
    varlen = False
    #: The token that fills up a row, or None if the rows are not packed.
    pad_token: int | None = None
    #: Whether a loss mask takes some targets away.
    has_loss_masks = False
    #: Whether the items are only what an earlier run had left of a lap.
    is_rest = False
    #: Whether reads wait for storage, so that `will_need` pays.
    reads_by_ranges = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that decides the items, as JSON data. It is part of the state format."""

    @abstractmethod
    def spans(self, index: int, lap: int) -> list[tuple[int, int, int]]:
        """Where an item's tokens lie, as (document, start, stop)."""

    @abstractmethod
    def fill(self, batch: Arrays, slots: list[bool], draws: Draws, style: str) -> None:
        """Writes the marked rows of a batch, which it allocates if that is empty."""

    @abstractmethod
    def exclusions(self) -> dict[str, Any] | None:
        """The `count` and `digest` of the excluded documents, if there are any."""

    @abstractmethod
    def stretches(self) -> list[Stretch]:
        """Where the tokens are stored."""

    @abstractmethod
    def fingerprint_of_start(self, documents: int, tokens: int) -> str | None:
        """That of the corpus's start, if it has one of so many documents and tokens."""

    def will_need(self, draws: Draws) -> Ticket:
        """Starts to read these (index, lap) pairs by ranges. Their errors wait for their rows."""
        raise NotImplementedError

    @cached_property
    def identity(self) -> Hashable:
        return identity_of(self.describe())

    def check_read(self, indices: Iterable[object]) -> None:
        """Warns if a loader is reading these, and a wrapper hides the tokens or the lap."""
        if (expected := EXPECTED.get()) is None:
            return
        if self.identity not in expected.identities:
            warn(
                "the loader reads Sequences that it cannot see inside its dataset, so they may "
                "repeat lap 0, saved state would not notice other data, and a Trainer would not "
                "keep documents apart: give the wrapper a method shardeck_datasets() that returns "
                "them in a list"
            )
        elif expected.has_laps and self.shuffle and not all(type(i) is Draw for i in indices):
            warn(
                "a wrapper gives Sequences an index that has lost its lap, so every epoch has the "
                "same cuts: pass the index on as it is, or as shardeck.with_lap(row, of=index)"
            )


class LapReader:
    """A dataset that must be given draws, and that saved state must recognise."""

    _numpy: Tokens


def tokens_of(reader: LapReader) -> Tokens:
    return reader._numpy  # noqa: SLF001 (a public attribute would be permanent)


class Expected(NamedTuple):
    """What a loader knows of the lap readers that its fetches reach."""

    identities: frozenset[Hashable]
    has_laps: bool


#: Set while a shardeck loader fetches, and in its workers.
EXPECTED: ContextVar[Expected | None] = ContextVar("expected", default=None)
