"""Progress on standard error: redrawn on a terminal, and now and then a line in a log."""

import sys
import time
from collections.abc import Iterator


class Bar:
    def __init__(self, name: str, total: int = 1, *, is_shown: bool = True) -> None:
        self._name, self._total, self._done = name, max(total, 1), 0
        self._is_shown, self._live, self._due = is_shown, is_shown and sys.stderr.isatty(), 0.0
        self.show(0, self._total)

    def steps(self, count: int, step: int) -> Iterator[tuple[int, int]]:
        for start in range(0, count, step):
            yield start, min(start + step, count)
            self.show(self._done + min(step, count - start), self._total)

    def show(self, done: int, total: int) -> None:
        self._done = done
        if not self._is_shown or (done < total and time.monotonic() < self._due):
            return
        bar = f"{self._name} [{'#' * (40 * done // total):.<40}] {100 * done // total:3}%"
        print(bar, end="\r" if self._live else "\n", file=sys.stderr, flush=True)
        self._due = time.monotonic() + (0.1 if self._live else 30)

    def close(self) -> None:
        if self._live:
            print(file=sys.stderr)
