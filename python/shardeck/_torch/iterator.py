"""The iterator of samplers and batch samplers."""

import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from shardeck._run.host import host_of, reader_of
from shardeck._run.progress import Progress
from shardeck._torch.source import Source


class _Failure(Iterator[Any]):
    """Raises for ever. Were the supply to raise, a later `next` would look like the epoch's end."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __next__(self) -> Any:
        raise self._error


class _Supply:
    """Supplies the iterator's runs. It does not point back, so neither waits for the collector."""

    def __init__(self, source: Source) -> None:
        self.source, self.reader = source, reader_of(source)
        self.progress: Progress | None = None
        self.jumps = 0
        self.was_loaded = self.is_spent = False

    def runs(self) -> Iterator[Iterable[Any]]:
        # Held here, since at exit the module's names are gone before this generator is closed.
        reader, stream, is_finalizing = self.reader, self.reader.stream, sys.is_finalizing
        try:
            while self.progress is None:
                if self.was_loaded and reader.cursor.upcoming().finished:
                    # A resuming loader throws this iterator away for a new one, which is empty too.
                    return
                progress, runs = host_of(self.source).open(reader)
                self.progress, self.jumps = progress, stream.jumps
                try:
                    for run in runs:
                        stream.reclaim(progress, by_loader=False)
                        yield run
                        if self.progress is None or self.jumps != stream.jumps:
                            break
                    else:
                        progress.exhausted = True
                        stream.reclaim(progress, by_loader=False)
                finally:
                    if not is_finalizing():
                        stream.close(progress)
                if self.progress is not None and not progress.exhausted:
                    self.progress = None  # a load or seek came in mid-pass
                    if reader.has_jumped_to_an_end:
                        return
        except (Exception, KeyboardInterrupt) as error:
            self.is_spent = True
            yield _Failure(error)
        finally:
            self.is_spent = True


class _OneAtATime(Iterator[Iterator[Any]]):
    """Refuses threads that want a run at once. `chain` would crash, or drop one of their runs."""

    def __init__(self, runs: Iterator[Iterable[Any]]) -> None:
        self._runs, self._lock = runs, threading.Lock()
        self._latest: Iterator[Any] = iter(())
        self._failure: _Failure | None = None

    def __next__(self) -> Iterator[Any]:
        if self._lock.acquire(blocking=False):
            try:
                # If the latest run is not spent, another thread has yet to hand it to `chain`.
                if self._failure is None and next(self._latest, None) is None:
                    self._latest = iter(next(self._runs))
                    return self._latest
            finally:
                self._lock.release()
        self._failure = _Failure(
            RuntimeError(
                "several threads are reading one iterator of a sampler: put a lock around next()"
            )
        )
        return self._failure


class PassIterator(itertools.chain[Any]):
    """Takes its epoch and start at the first `next`, because torch makes spare iterators.

    It inherits `next` from `itertools.chain`, so no Python runs between two samples.
    """

    _supply: _Supply

    @classmethod
    def over(cls, source: Source) -> "PassIterator":
        supply = _Supply(source)
        iterator = cls.from_iterable(_OneAtATime(supply.runs()))
        assert isinstance(iterator, cls)
        vars(iterator).update(_supply=supply)
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """The position after what this iterator has yielded."""
        supply, reader = self._supply, self._supply.reader
        if supply.progress is None or (supply.jumps != reader.stream.jumps and not supply.is_spent):
            return reader.feed.write(reader.next_start())
        return reader.feed.write(supply.progress.place)

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Loads the state into the sampler, and continues from there."""
        supply = self._supply
        if supply.is_spent:
            raise RuntimeError("this iterator has ended: load the state into a new one")
        host_of(supply.source).note_iterator_load()
        supply.source.load_state_dict(state_dict, remix=remix)
        if supply.progress is not None:
            supply.progress.take_back_chunk()
        supply.progress, supply.was_loaded = None, True
