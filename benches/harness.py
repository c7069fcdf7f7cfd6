"""Timing, and the rows of the results table."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

ALL_CORES = sorted(os.sched_getaffinity(0))
_TIME_UNITS = ("ns", "µs", "ms", "s")


class Row(NamedTuple):
    measure: str
    ours: float
    #: With no `peer_name`, this is only a limit for `at_most`, and is not shown.
    peer: float
    unit: str
    peer_name: str = ""
    #: The least `peer / ours` that meets the target, if there is one.
    faster: float | None = None
    #: The most `ours / peer` that meets it.
    at_most: float | None = None
    #: A label, if the chart shows this row. Rows with one label stand together.
    headline: str | None = None
    is_modelled: bool = False

    @property
    def cells(self) -> tuple[str, ...]:
        peer = f"{self.peer_name}: {figure(self.peer)} {self.unit}" if self.peer_name else ""
        return self.measure, f"{figure(self.ours)} {self.unit}", peer, self.ratio

    @property
    def ratio(self) -> str:
        """The larger figure over the smaller. Percentages are easier to compare as they are."""
        smaller, larger = sorted((self.ours, self.peer))
        if not self.peer_name or self.unit == "%" or smaller <= 0:
            return ""
        if larger < 1.05 * smaller:
            return "the same"
        is_time = self.unit.partition("/")[0] in _TIME_UNITS
        less, more = ("faster", "as long") if is_time else ("less", "as much")
        return f"{figure(larger / smaller)}x {less if self.ours < self.peer else more}"

    @property
    def verdict(self) -> str:
        if self.faster is not None:
            met, target = self.peer >= self.faster * self.ours, f"{self.faster:g}x faster"
        elif self.at_most is not None:
            limit = self.at_most * self.peer
            most = f"{self.at_most:g}x" if self.peer_name else f"{figure(limit)} {self.unit}"
            met, target = self.ours <= limit, f"at most {most}"
        else:
            return ""
        return f"{target}: {'met' if met else 'MISSED'}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def seconds(*jobs: Callable[[], object], repeats: int = 5) -> list[float]:
    """Each job's best time. They take turns, so that drift in the machine hits all alike.

    Each runs at least twice: a first run also pays for fresh memory and cold caches.
    """
    best = [math.inf] * len(jobs)
    for _ in range(max(repeats, 2)):
        for at, job in enumerate(jobs):
            started = time.perf_counter()
            job()
            best[at] = min(best[at], time.perf_counter() - started)
    return best


def fresh_process(code: str, **environment: str) -> float | None:
    """The number that `code` prints, or None if this CPU lacks the back end asked for."""
    command, env = [sys.executable, "-c", code], os.environ | environment
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if "no back end" in done.stderr:
        return None
    done.check_returncode()
    return float(done.stdout)


def on_two_ranks(module: str, argument: object) -> list[bytes]:
    """What each rank prints. The module is run with the argument and the rank."""
    command = [sys.executable, "-m", module, str(argument)]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE) for rank in "01"]
    try:
        return [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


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
