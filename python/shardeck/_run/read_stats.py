"""What a loader has asked of storage, in its own process and in its workers."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck import _core

#: What `ReadCounts.totals` gives, in its order.
COUNTS = ("requests", "bytes", "retries", "replaced")


class ReadStats:
    def __init__(self, earlier: NDArray[np.int64] | None = None, seconds_waited: float = 0) -> None:
        self.seconds_waited = float(seconds_waited)
        self.here = _core.ReadCounts()
        self._earlier = np.zeros(len(COUNTS), np.int64) if earlier is None else earlier
        self._tables: list[tuple[weakref.ref[Any], NDArray[np.int64]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadStats, (self._elsewhere() + self.here.totals(), self.seconds_waited)

    def include(self, table: NDArray[np.int64], owner: object) -> None:
        """Adds shared memory with a row for each worker, who may write while `owner` lives."""
        tables, self._tables = self._tables, [(weakref.ref(owner), table)]
        for alive, older in tables:
            if alive() is None:  # Each table holds a file open.
                self._earlier = self._earlier + older.sum(0)
            else:
                self._tables.append((alive, older))

    def _elsewhere(self) -> NDArray[np.int64]:
        return sum((table.sum(0) for _, table in self._tables), self._earlier)

    def totals(self) -> dict[str, float]:
        counts = (self._elsewhere() + self.here.totals()).tolist()
        return dict(zip(COUNTS, counts, strict=True), seconds_waited=self.seconds_waited)
