"""Fetching a batch while the reads of later ones are under way, here or in a worker."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from shardeck import _core
from shardeck._base import checks
from shardeck._run import COUNTS, ReadStats
from shardeck._sources import Draws, Source, Ticket, judge_guesses, start_reads

# By default a loader may be this far ahead: at 30 ms a read, enough for 8,000 reads a second.
_REQUESTS, _BATCHES, _BATCHES_A_WORKER = 256, 8, 2
# However much the user allows, this bounds the plans in memory, and those before the first batch.
_MOST, _MOST_AT_ONCE = 1024, 16
# Batches ahead at first, over all workers: few, so that a thousand ranks start with no burst.
_FIRST_DEPTH = 4
# Those beyond so many bytes wait for the first batch, which would have to share the link with them.
_FIRST_BYTES = 4 << 20
#: Batches are planned and started so many at a time. After a training step the CPU's caches are
#: cold and the threads that read are asleep, so four cost little more than one.
BUNCH = 4
_BUDGET_VARIABLE, _MOST_MIB = "SHARDECK_READ_AHEAD_MIB", 2**30


class Announced(NamedTuple):
    draws: Draws
    #: The fetcher's batches after those that it has been told of.
    later: list[Draws]
    #: Whether all that it has been told of is void, because a pass begins.
    is_first: bool


def announced(
    batches: Iterator[Draws], workers: int, limit: int | None, chunk: int = 1
) -> Iterator[Announced]:
    """The same batches, for workers that take turns, or else for one process."""
    fetchers, coming, failure = max(workers, 1), deque[Draws](), None
    told: dict[int, int] = {}  # how many of its coming batches each fetcher knows
    for fetcher in cycle(range(fetchers)):
        if failure and not coming:
            raise failure
        if (batch := coming.popleft() if coming else next(batches, None)) is None:
            return
        usual = _REQUESTS * chunk // max(len(batch.indices), 1)
        usual = max(usual, _BATCHES, _BATCHES_A_WORKER * workers)
        most = min(usual if limit is None else limit, _MOST)
        known, later = max(told.get(fetcher, 0) - 1, 0), []
        if known < BUNCH or known + BUNCH <= most // fetchers:
            wanted = min(most - len(coming), _MOST_AT_ONCE * fetchers)
            try:
                coming.extend(islice(batches, max(wanted, 0)))
            except Exception as error:  # A plan's error waits for the step that it belongs to.
                batches, failure = iter(()), error
            later = list(islice(coming, (known + 1) * fetchers - 1, most, fetchers))
        is_first, told[fetcher] = fetcher not in told, known + len(later)
        yield Announced(batch, later, is_first)


def _budget() -> int:
    """The bytes that a rank's reads may take."""
    if not (text := os.getenv(_BUDGET_VARIABLE, "").strip()):
        return _core.DEFAULT_READ_BUDGET
    if not (text.isdecimal() and len(text) < 20 and 0 < int(text) <= _MOST_MIB):
        raise ValueError(
            f"{_BUDGET_VARIABLE} must be a whole number of MiB, from 1 to {_MOST_MIB}, "
            f"got {checks.show(text)}"
        )
    return int(text) << 20


class ReadAhead:
    """It goes one further ahead with each batch, and twice as far if one is late.

    Growing only after a wait would make the loop pay for each read that is slower than all before.
    """

    def __init__(self, stats: ReadStats, workers: int) -> None:
        self._depth = self._first_depth = max(_FIRST_DEPTH // max(workers, 1), 1)
        self._budget = _budget() // max(workers, 1)
        self._first_bytes = _FIRST_BYTES // max(workers, 1)
        #: The most of it that one batch has taken.
        self._largest = 0
        self._coming: deque[Draws] = deque()
        #: The reads of the first few of those.
        self._started: deque[list[Ticket]] = deque()
        self._table: torch.Tensor | None = None
        if workers:
            table = torch.zeros(workers, len(COUNTS), dtype=torch.int64, device="cpu")
            self._table = table.share_memory_()
            stats.include(table.numpy(), owner=self)
        else:
            self._counts = stats.here

    @cached_property
    def _counts(self) -> _core.ReadCounts:
        """A worker's own."""
        return _core.ReadCounts()

    def __call__(self, batch: Announced, source: Source, fetch: Callable[[Draws], Any]) -> Any:
        draws, tickets = self._advance(batch, source)
        try:
            fetched = fetch(draws)
            judge_guesses(tickets)
            if batch.is_first:
                self._start_up_to(source, self._depth)
            return fetched
        except BaseException:
            self._started.clear()  # The loop may not go on, and the traceback keeps this object.
            raise
        finally:
            tickets.clear()
            if self._table is not None and (worker := get_worker_info()) is not None:
                self._table.numpy()[worker.id] = self._counts.totals()

    def _advance(self, batch: Announced, source: Source) -> tuple[Draws, list[Ticket]]:
        """Returns this batch with its reads, and starts those of later ones."""
        coming, started, draws = self._coming, self._started, batch.draws
        if batch.is_first:
            _core.set_read_budget(self._budget)
            self._depth = self._first_depth
            coming.clear()
            started.clear()
        if coming and ((known := coming.popleft()) is draws or known.is_same(draws)):
            draws = known  # A worker's earlier copy has been routed.
        coming.extend(batch.later)
        for each in (draws, *batch.later):
            each.counts = self._counts
        if started:
            own = started.popleft()
            if self._depth < len(coming):
                self._depth += 1 if all(ticket.is_ready for ticket in own) else self._depth
        else:
            own = self._start(source, draws)
        if batch.is_first:
            self._start_up_to(source, min(self._depth, self._first_bytes // max(self._largest, 1)))
        elif len(started) < self._depth:
            self._start_up_to(source, max(self._depth, len(started) + BUNCH))
        return draws, own

    def _start_up_to(self, source: Source, depth: int) -> None:
        for later in islice(self._coming, len(self._started), depth):
            if _core.room_for_reads() < self._largest:
                break
            self._started.append(self._start(source, later))

    def _start(self, source: Source, draws: Draws) -> list[Ticket]:
        room, tickets = _core.room_for_reads(), start_reads(source, draws)
        self._largest = max(self._largest, room - _core.room_for_reads())
        return tickets
