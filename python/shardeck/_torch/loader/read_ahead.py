"""Fetching a batch while the reads of later ones are under way, here or in a worker."""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch.utils.data import get_worker_info

from shardeck import _core
from shardeck._base import COUNTED
from shardeck._corpus import Draws
from shardeck._run import BUNCH, COUNTS, AnnouncingBatch, ReadStats, draws_of
from shardeck._torch.routes import Route, Started, fetch_started, route_of, start_reads

# Batches ahead at first, over all workers: few, so that a thousand ranks start with no burst.
_FIRST_DEPTH = 4


class ReadAhead:
    """Wraps a fetch. It goes one further ahead with each batch, and twice as far if one is late.

    Growing only after a wait would make the loop pay for each read that is slower than all before.
    """

    def __init__(
        self, dataset: Any, fetch: Callable[[Any], Any], stats: ReadStats, workers: int
    ) -> None:
        self._dataset, self._fetch = dataset, fetch
        self._depth = self._first_depth = max(_FIRST_DEPTH // max(workers, 1), 1)
        self._coming: deque[Draws] = deque()
        #: The reads of the first few of those.
        self._started: deque[Started] = deque()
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

    @cached_property
    def _route(self) -> Route | None:
        """Found late, since `worker_init_fn` may change the dataset."""
        return route_of(self._dataset)

    def __call__(self, batch: AnnouncingBatch) -> Any:
        outer = COUNTED.set(self._counts)
        try:
            return fetch_started(self._advance(batch), self._fetch, batch.batch)
        except BaseException:
            self._started.clear()  # The loop may not go on, and the traceback keeps this object.
            raise
        finally:
            COUNTED.reset(outer)
            if self._table is not None and (worker := get_worker_info()) is not None:
                self._table.numpy()[worker.id] = self._counts.totals()

    def _advance(self, batch: AnnouncingBatch) -> Started:
        """Returns this batch's reads, and starts those of later ones."""
        coming, started = self._coming, self._started
        if batch.is_first:
            self._depth = self._first_depth
            coming.clear()
            started.clear()
        draws = coming.popleft() if coming else draws_of(batch)
        coming.extend(batch.later)
        if started:
            own = started.popleft()
            if self._depth < len(coming):
                is_ready = all(ticket.is_ready for _, ticket in own)
                self._depth += 1 if is_ready else self._depth
        else:
            own = start_reads(self._route, draws)
        if len(started) < self._depth:
            stop = self._depth if batch.is_first else max(self._depth, len(started) + BUNCH)
            for later in islice(coming, len(started), stop):
                started.append(start_reads(self._route, later))
        return own
