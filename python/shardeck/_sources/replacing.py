"""Another item in the place of one that a map has failed on."""

import errno
import logging
from collections.abc import Callable
from itertools import count
from typing import Any

from shardeck import _core
from shardeck._base import ReadError
from shardeck._sources.draws import Draws
from shardeck._sources.source import Source

#: Failures are frequent once they are so many more than this share of the items.
_FEWEST_EXCESS, _MOST_EXCESS, _TOLERATED_SHARE = 10, 100, 0.05
#: After so many failures, a process logs only each power of two.
_ALL_LOGGED = 16
_OUTAGES = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENOMEM, errno.EMFILE, errno.ENOSPC)


def is_outage(error: Exception) -> bool:
    """Whether the same item may work later, so that to replace it would change the run."""
    is_passing = isinstance(error, ReadError | ConnectionError | TimeoutError | MemoryError)
    return is_passing or (isinstance(error, OSError) and error.errno in _OUTAGES)


class Replacing:
    def __init__(self, source: Source) -> None:
        self._source, self._excess, self._failures = source, 0.0, 0
        self._limit = min(max(len(source) // 10, _FEWEST_EXCESS), _MOST_EXCESS)

    def note_given(self, items: int) -> None:
        self._excess = max(self._excess - _TOLERATED_SHARE * items, 0)

    def item(
        self, make: Callable[[Draws], Any], draw: Draws, error: Exception | None = None
    ) -> Any:
        """What `make` gives for the draw, unless it has raised `error`; or else for another."""
        index = int(draw.indices[0])
        # From the same part of a concatenation, so that a mixture keeps its weights.
        part, tried = self._source.part_at(index), draw
        # Another one in each lap, or a few items would count twice for the whole run.
        size, lap = len(part.source), 0 if draw.laps is None else int(draw.laps[0]) % 2**63
        for attempt in count():
            try:
                if attempt == 0 and error is not None:
                    raise error
                item = make(tried)
                break
            except Exception as failure:
                self._note(failure, int(tried.indices[0]))
            row = _core.Order.permutation(size, index - part.first, lap).at(attempt % size)
            tried = draw.only(0, part.first + row)
        if tried is not draw and draw.counts is not None:
            draw.counts.add_replaced()
        return item

    def _note(self, failure: Exception, index: int) -> None:
        if is_outage(failure):
            raise failure
        self._excess, self._failures = self._excess + 1, self._failures + 1
        is_frequent = self._excess > self._limit
        if not (is_frequent or self._failures <= _ALL_LOGGED or self._failures.bit_count() == 1):
            return
        name = self._source.name_of(index) or f"item {index}"
        if is_frequent:
            raise RuntimeError(
                f"fn fails on over {_TOLERATED_SHARE:.0%} of the items, which is too many to "
                f"replace: mend it, or leave those out. The latest was {name}, with {failure!r}"
            ) from failure
        words = "shardeck: replacing %s, after %r. That is failure %d in this process"
        logging.getLogger("shardeck").warning(words, name, failure, self._failures)
