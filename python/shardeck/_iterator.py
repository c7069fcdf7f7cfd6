"""The iterator of samplers and batch samplers."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from shardeck._cursor import Progress
from shardeck._source import Source


class _Feed:
    """Supplies the iterator's runs. It does not point back, so neither waits for the collector."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.progress: Progress | None = None
        self.was_loaded = self.is_spent = False

    def runs(self) -> Iterator[Iterable[Any]]:
        cursor = self.source._root._cursor
        try:
            while self.progress is None:
                if self.was_loaded and cursor.upcoming(loader=False).finished:
                    # torchdata throws this iterator away for a new one, which must be empty too.
                    return
                progress, runs = self.source._open()
                self.progress = progress
                for run in runs:
                    if cursor.latest is not progress:
                        cursor.reclaim(progress)
                    yield run
                    if self.progress is None:
                        break
                else:
                    progress.exhausted = True
                    cursor.reclaim(progress)
        finally:
            self.is_spent = True


class PassIterator(itertools.chain[Any]):
    """Takes its epoch and start at the first `next`, because torch makes spare iterators.

    It inherits `next` from `itertools.chain`, so no Python runs between two samples.
    """

    _feed: _Feed

    @classmethod
    def over(cls, source: Source) -> "PassIterator":
        feed = _Feed(source)
        iterator = cls.from_iterable(feed.runs())
        assert isinstance(iterator, cls)
        iterator._feed = feed
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """The position after what this iterator has yielded."""
        source, progress = self._feed.source, self._feed.progress
        place = progress.place if progress else source._root._cursor.upcoming(loader=False)
        return source._write(place)

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Loads the state into the sampler, and continues from there."""
        feed = self._feed
        if feed.is_spent:
            raise RuntimeError("this iterator has ended: load the state into a new one")
        feed.source.load_state_dict(state_dict, remix=remix)
        if feed.progress is not None:
            feed.progress.take_back_chunk()
        feed.progress, feed.was_loaded = None, True
