"""The loader's iterator."""

import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch.utils.data import default_collate

from shardeck._run.progress import Progress
from shardeck._run.reader import LoaderReader
from shardeck._torch.loader.rows import rows_in


class _Loader(Protocol):
    collate_fn: Any

    def __len__(self) -> int: ...
    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None: ...


class LoaderIterator(Iterator[Any]):
    """Starts at the first `next`, because a host may call `iter` before `set_epoch`.

    It is not a generator, since a loop may catch a bad sample's error and carry on.
    """

    def __init__(
        self,
        loader: _Loader,
        reader: LoaderReader,
        begin: Callable[[], tuple[Progress, Iterator[Any]] | None],
    ) -> None:
        self._loader, self._reader, self._begin = loader, reader, begin
        self._progress: Progress | None = None
        self._batches: Iterator[Any] = iter(())
        # Batches that torch has moved past, the failed ones included.
        self._passed = 0
        self._jumps, self._has_ended = 0, False
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        with self._lock:
            progress = self._progress
            if progress is None or not self._reader.stream.is_at(progress):
                progress = self._take_over()
            try:
                batch = next(self._batches)
            except StopIteration:
                self._end(progress)
                raise
            except BaseException:
                # A failed batch is lost; but a wait for a worker that timed out loses nothing.
                # Only torch's own count tells the two apart.
                self._passed = getattr(self._batches, "_rcvd_idx", self._passed + 1)
                raise
            progress.steps = self._passed = self._passed + 1
            if self._loader.collate_fn is not default_collate:
                progress.note_collated(rows_in(batch))
            return batch

    @property
    def _must_follow(self) -> bool:
        """Whether a load or seek has come in the middle of this pass."""
        is_running = self._progress is not None and not self._progress.exhausted
        return is_running and self._jumps != self._reader.stream.jumps

    def _take_over(self) -> Progress:
        reader = self._reader
        if self._must_follow:
            self._close()
            self._progress, self._has_ended = None, reader.has_jumped_to_an_end
        if (progress := self._progress) is None:
            if self._has_ended or (begun := self._begin()) is None:
                raise StopIteration
            progress, self._batches = begun
            self._progress, self._passed, self._jumps = progress, 0, reader.stream.jumps
        elif not progress.exhausted:
            if not progress.is_open:
                raise RuntimeError(
                    "a newer pass over this loader has taken its persistent workers, "
                    "so this one cannot continue"
                )
            reader.stream.reclaim(progress, by_loader=True)
            reader.progress = progress
        return progress

    def _end(self, progress: Progress) -> None:
        if progress.plan.has_step(self._passed):
            raise RuntimeError("this pass cannot continue after its earlier error") from None
        progress.exhausted = True
        self._close()

    def _close(self) -> None:
        self._batches = iter(())
        if self._progress is not None:
            self._reader.close(self._progress)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then, the names that closing needs may be gone.
            self._close()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that this iterator yielded."""
        reader = self._reader
        if self._progress is None or self._must_follow:
            return reader.feed.write(reader.next_start(reader.stream.cursor(of_loaders=True)))
        return reader.feed.write(self._progress.place)

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Loads the state into the loader, and continues from there."""
        self._loader.load_state_dict(state_dict, remix=remix)
        self._close()
        self._progress, self._has_ended = None, False
