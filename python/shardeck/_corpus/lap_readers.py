"""Datasets that read laps: what a run must know of them, and the check that it does."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from numpy.typing import NDArray

from shardeck._base import Draw, Moved, Ticket, lap_of, shared_words, subscript
from shardeck._state import Stretch, identity_of

Arrays: TypeAlias = dict[str, NDArray[Any]]
#: Each row's (index, lap). The index is in range, and not negative.
Draws: TypeAlias = Sequence[tuple[int, int]]


def checked_draws(indices: Iterable[int], size: int) -> Draws:
    return [(subscript("index", index, size), lap_of(index)) for index in indices]


_KINDS_OF_INDEX = (Draw, Moved, int)


class Tokens(ABC):
    """What a lap reader cuts its items from: `describe`, `spans`, `fill` and `will_need`."""

    shuffle: bool | Literal["cuts"]
    #: Whether positions restart at each document.
    isolation: bool | Literal["positions"] = False
    #: Whether a batch of them also has its documents' boundaries.
    varlen = False
    #: The token that fills up a row, or None if the rows are not packed.
    pad_token: int | None = None
    #: Whether a loss mask takes some targets away.
    has_loss_masks = False
    #: Whether the first lap's items are only what an earlier run had left of a lap.
    is_rest = False
    #: Whether reads wait for storage, so that `will_need` pays.
    reads_by_ranges = False
    #: Under a wrapper: whether any worker has been given each of the kinds of index.
    seen: Any = None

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
    def stretches(self) -> list[Stretch]:
        """Where the tokens are stored."""

    @abstractmethod
    def starts_with(self, saved: dict[str, Any]) -> bool:
        """Whether a described corpus is this one, or its start."""

    def will_need(self, draws: Draws) -> Ticket:
        """Starts to read these (index, lap) pairs by ranges. Their errors wait for their rows."""
        raise NotImplementedError

    @cached_property
    def description(self) -> dict[str, Any]:
        return self.describe()

    @cached_property
    def identity(self) -> Hashable:
        return identity_of(self.description)

    def watch(self) -> None:
        if self.seen is None:
            self.seen = shared_words(len(_KINDS_OF_INDEX))

    @property
    def was_moved(self) -> bool:
        """Plain ints beside draws are only somebody's look at an item."""
        drawn, moved, plain = self.seen
        return bool(moved or (plain and not drawn))

    def check_read(self, indices: Sequence[object]) -> None:
        """Raises if a loader is reading these, and a wrapper hides the tokens or the lap."""
        if self.seen is not None:
            for kind in set(map(type, indices)):
                self.seen[_KINDS_OF_INDEX.index(kind if issubclass(kind, Draw) else int)] = 1
        if (expected := EXPECTED.get()) is None:
            return
        if self.identity not in expected.identities:
            raise ValueError(
                "the loader reads Sequences that it cannot see inside its dataset, so they would "
                "repeat lap 0, and saved state would not notice other data: give the wrapper a "
                "method shardeck_datasets() that returns them in a list"
            )
        needs_laps = expected.has_laps and (self.shuffle or self.is_rest)
        is_lost = needs_laps and not all(isinstance(index, Draw) for index in indices)
        if is_lost and self.identity not in expected.in_lap_0:
            raise ValueError(
                "a wrapper gives Sequences an index that has lost its lap, so every epoch would "
                "have the same sequences: pass the index on as it is, or as "
                "shardeck.with_lap(row, of=index)"
            )


class LapReader:
    """A dataset that must be given draws, and that saved state must recognise."""

    _numpy: Tokens


def tokens_of(reader: LapReader) -> Tokens:
    return reader._numpy  # noqa: SLF001 (a public attribute would be permanent)


class Expected(NamedTuple):
    """What a loader knows of the lap readers that its fetches reach."""

    identities: frozenset[Hashable]
    #: Those that are read in part, or through a `Subset`.
    in_lap_0: frozenset[Hashable]
    has_laps: bool


#: Set while a shardeck loader fetches, and in its workers.
EXPECTED: ContextVar[Expected | None] = ContextVar("expected", default=None)
