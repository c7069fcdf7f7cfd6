"""Sets of skipped updates."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from shardeck._base import checks, show

#: (start, stop) of each range of updates: ascending, not empty, and with gaps between them.
Skips: TypeAlias = tuple[tuple[int, int], ...]


def merged(ranges: Iterable[tuple[int, int]]) -> Skips:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(joined[-1][1], stop))
        elif start < stop:
            joined.append((start, stop))
    return tuple(joined)


class SkipLog:
    """Skips that are merged only when read, so that adding them one at a time is linear."""

    def __init__(self, ranges: Skips = (), earlier: "SkipLog | None" = None) -> None:
        self._links = ranges, earlier

    def adding(self, ranges: Skips) -> "SkipLog":
        return SkipLog(ranges, self)

    @property
    def ranges(self) -> Skips:
        ranges, earlier = self._links
        if earlier is not None:
            every = list(ranges)
            while earlier is not None:
                ranges, earlier = earlier._links  # noqa: SLF001 (of this same class)
                every += ranges
            self._links = merged(every), None
        return self._links[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return SkipLog, (self.ranges,)  # A long chain would overflow the pickler's stack.


def parse(updates: Any, num_updates: int) -> Skips:
    """Checks what a user asks to skip: a range, one update, or a list of those."""
    spans = list(_spans(updates.tolist() if hasattr(updates, "tolist") else updates))
    if any(start < stop and not 0 <= start < num_updates for start, stop in spans):
        raise ValueError(f"updates must start between 0 and {num_updates - 1}, got {show(updates)}")
    return merged((start, min(stop, checks.MAX_SIZE)) for start, stop in spans)


def _spans(updates: Any, depth: int = 1) -> Iterator[tuple[int, int]]:
    if isinstance(updates, range) and updates.step == 1:
        if updates.start > updates.stop:
            raise ValueError(f"updates must not run backwards, got {updates}")
        yield updates.start, updates.stop
    elif isinstance(updates, range | list) and depth:
        for item in updates:
            yield from _spans(item, depth - 1)
    elif hasattr(updates, "__index__"):
        yield (first := checks.integer("an update", updates)), first + 1
    else:  # A tuple could mean two updates, or the range between them.
        raise TypeError(
            f"updates must be range(a, b), an integer or a list of those, got {show(updates)}"
            if depth
            else f"each of updates must be range(a, b) or an integer, got {show(updates)}"
        )


def from_description(saved: Any) -> Skips:
    if not isinstance(saved, list) or not all(isinstance(s, list) and len(s) == 2 for s in saved):
        raise ValueError(f"skips are {show(saved)}")
    return merged((checks.integer("a skip", a), checks.integer("a skip", b)) for a, b in saved)
