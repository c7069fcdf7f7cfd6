"""What a user's code does with the indices that it is given, as seen from the sources under it."""

from collections.abc import Hashable, Set
from contextvars import ContextVar
from typing import Any, NamedTuple

from shardeck import _core
from shardeck._base import shared_words
from shardeck._sources.draws import Draw, Draws, Moved
from shardeck._sources.source import Source

_KINDS = (Draw, Moved, int)


class Expected(NamedTuple):
    """What a loader knows of the sources that its fetches reach."""

    identities: Set[Hashable]
    #: Those that a plain int would rob of their lap.
    need_laps: Set[Hashable]
    counts: _core.ReadCounts | None = None


#: Set while a loader runs a user's code, through which nothing else can be passed.
EXPECTED: ContextVar[Expected | None] = ContextVar("expected", default=None)


def watch(source: Source) -> None:
    """From now on, it notes which kinds of index any worker gives it."""
    if source.seen is None:
        source.seen = shared_words(len(_KINDS))


def was_moved(source: Source) -> bool:
    """Plain ints beside draws are only somebody's look at an item."""
    drawn, moved, plain = source.seen
    return bool(moved or (plain and not drawn))


def fetch_watched(source: Source, draws: Draws) -> list[Any]:
    """Raises if a loader is reading, and a wrapper hides the source or the lap."""
    for kind in () if source.seen is None else set(draws.kinds):
        source.seen[_KINDS.index(kind)] = 1
    if draws.kinds and (expected := EXPECTED.get()) and source.holds_data:
        if source.description.identity not in expected.identities:
            what = "Sequences" if source.description.is_corpus else "Records"
            laps = "they would repeat lap 0, and " * source.varies_by_lap
            raise ValueError(
                f"the loader reads {what} that it cannot see inside its dataset, so {laps}saved "
                "state would not notice other data: give the wrapper a method shardeck_datasets() "
                "that returns them in a list"
            )
        if int in draws.kinds and source.description.identity in expected.need_laps:
            raise ValueError(
                "a wrapper gives Sequences an index that has lost its lap, so every epoch would "
                "have the same sequences: pass the index on as it is, or as "
                "shardeck.with_lap(row, of=index)"
            )
    return source.fetch(draws)
