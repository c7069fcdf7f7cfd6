"""Timing, and the rows of the results table."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

ALL_CORES = sorted(os.sched_getaffinity(0))


class Row(NamedTuple):
    measure: str
    ours: float
    peer: float
    unit: str
    peer_name: str
    #: The least `peer / ours` that meets the target, if there is one.
    faster: float | None = None
    #: The most `ours / peer` that meets it.
    at_most: float | None = None
    #: A label, if the chart shows this row.
    headline: str | None = None

    @property
    def ratio(self) -> str:
        if self.at_most is None and self.unit != "%" and self.peer > self.ours:
            return f"{figure(self.peer / self.ours)}x faster"
        return f"{self.ours / self.peer:.2f}x"

    @property
    def verdict(self) -> str:
        if self.faster is not None:
            met, target = self.peer / self.ours >= self.faster, f"{self.faster:g}x faster"
        elif self.at_most is not None:
            met, target = self.ours / self.peer <= self.at_most, f"at most {self.at_most:g}x"
        else:
            return ""
        return f"{target}: {'met' if met else 'MISSED'}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def seconds(*jobs: Callable[[], object], repeats: int = 5) -> list[float]:
    """Each job's best time. They take turns, so that drift in the machine hits all alike."""
    best = [math.inf] * len(jobs)
    for _ in range(repeats):
        for at, job in enumerate(jobs):
            started = time.perf_counter()
            job()
            best[at] = min(best[at], time.perf_counter() - started)
    return best


def drain(items: Iterable[object]) -> None:
    for _ in items:
        pass


@contextmanager
def cores(count: int) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, ALL_CORES[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
