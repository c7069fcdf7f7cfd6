"""The way from a dataset's indices to the tokens inside it that are read by ranges."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from torch.utils.data import ConcatDataset, Subset

from shardeck._base import Ticket
from shardeck._corpus import Draws, LapReader, Tokens, tokens_of
from shardeck._sources import Search

_Fetched = TypeVar("_Fetched")

# So many batches in a row that a guess has read for nothing end it.
_MISSES = 3

#: A batch's reads.
Started: TypeAlias = list[tuple["_End", Ticket]]

#: Whether the batch being fetched has had its reads started, by a loader or an outer mixture.
IS_STARTED = ContextVar("is_started", default=False)


class Route(Protocol):
    def start(self, draws: Draws, started: Started) -> None: ...


def route_of(dataset: Any) -> Route | None:
    (search := Search()).inside(dataset)
    return _route(dataset, search, is_guess=False)


def start_reads(route: Route | None, draws: Draws) -> Started:
    started: Started = []
    if route is not None:
        with suppress(Exception):  # A bad index fails in its own turn, when it is fetched.
            route.start(draws, started)
    return started


def fetch_started(started: Started, fetch: Callable[[Any], _Fetched], indices: Any) -> _Fetched:
    """Fetches a batch, and lets go of its reads."""
    outer = IS_STARTED.set(bool(started))
    try:
        fetched = fetch(indices)
        for end, ticket in started:
            end.note_use(ticket)
        return fetched
    finally:
        IS_STARTED.reset(outer)
        started.clear()  # An error's traceback would keep them.


def _route(dataset: Any, search: Search, is_guess: bool) -> Route | None:
    # Any other class may do with an index what it likes.
    is_guess = is_guess or not type(dataset).__module__.startswith(("shardeck.", "torch."))
    if not any(place.tokens.reads_by_ranges for place in search.inside(dataset)):
        return None
    if isinstance(dataset, LapReader):
        return _End(tokens_of(dataset), is_guess)
    if isinstance(dataset, ConcatDataset) and hasattr(dataset, "cumulative_sizes"):
        parts = [_route(part, search, is_guess) for part in dataset.datasets]
        return _Parts([0, *dataset.cumulative_sizes], parts)
    if isinstance(dataset, Subset) and hasattr(dataset, "dataset"):
        inner = _route(dataset.dataset, search, is_guess)
        return inner and _Chosen(dataset, inner)
    wrapped = search.passed_through(dataset)
    return None if wrapped is None else _route(wrapped, search, is_guess=True)


class _End:
    def __init__(self, tokens: Tokens, is_guess: bool) -> None:
        self._tokens, self._is_guess, self._misses = tokens, is_guess, 0

    def start(self, draws: Draws, started: Started) -> None:
        if self._misses < _MISSES:
            started.append((self, self._tokens.will_need(draws)))

    def note_use(self, ticket: Ticket) -> None:
        if self._is_guess and self._misses < _MISSES:
            self._misses = 0 if ticket.was_used else self._misses + 1


class _Parts(NamedTuple):
    firsts: list[int]
    routes: list[Route | None]

    def start(self, draws: Draws, started: Started) -> None:
        shares = defaultdict(list)
        for index, lap in draws:
            part = bisect_right(self.firsts, index) - 1
            shares[part].append((index - self.firsts[part], lap))
        for part, share in shares.items():
            if (route := self.routes[part]) is not None:
                route.start(share, started)


class _Chosen(NamedTuple):
    subset: Any
    inner: Route

    def start(self, draws: Draws, started: Started) -> None:
        rows, size = self.subset.indices, len(self.subset.dataset)
        self.inner.start([(int(rows[index]) % size, 0) for index, _ in draws], started)
