"""The iterator of samplers and batch samplers."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from shardeck._hosts import fit_loop
from shardeck._run.progress import Progress
from shardeck._torch.source import Source


class _Failure(Iterator[Any]):
    """Raises for ever. Were the feed to raise, a later `next` would look like the epoch's end."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __next__(self) -> Any:
        raise self._error


class _Feed:
    """Supplies the iterator's runs. It does not point back, so neither waits for the collector."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.progress: Progress | None = None
        self.was_loaded = self.is_spent = False

    def runs(self) -> Iterator[Iterable[Any]]:
        cursors = self.source._root._cursors
        try:
            while self.progress is None:
                if self.was_loaded and cursors.own.upcoming().finished:
                    # torchdata throws this iterator away for a new one, which must be empty too.
                    return
                progress, runs = self.source._open()
                self.progress = progress
                try:
                    for run in runs:
                        if cursors.own.current is not progress:
                            cursors.own.reclaim(progress)
                        yield run
                        if self.progress is None:
                            break
                    else:
                        progress.exhausted = True
                        cursors.own.reclaim(progress)
                finally:
                    cursors.close(progress)
        except (Exception, KeyboardInterrupt) as error:
            self.is_spent = True
            yield _Failure(error)
        finally:
            self.is_spent = True


class PassIterator(itertools.chain[Any]):
    """Takes its epoch and start at the first `next`, because torch makes spare iterators.

    It inherits `next` from `itertools.chain`, so no Python runs between two samples.
    """

    _feed: _Feed

    def state_dict(self) -> dict[str, Any]:
        """The position after what this iterator has yielded."""
        source, progress = self._feed.source, self._feed.progress
        return source._write(progress.place if progress else source._root._cursors.own.upcoming())

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Loads the state into the sampler, and continues from there."""
        feed = self._feed
        if feed.is_spent:
            raise RuntimeError("this iterator has ended: load the state into a new one")
        fit_loop.warn_of_foreign_resume()
        feed.source.load_state_dict(state_dict, remix=remix)
        if feed.progress is not None:
            feed.progress.take_back_chunk()
        feed.progress, feed.was_loaded = None, True


def iterate(source: Source) -> PassIterator:
    feed = _Feed(source)
    iterator = PassIterator.from_iterable(feed.runs())
    assert isinstance(iterator, PassIterator)
    iterator._feed = feed
    return iterator
