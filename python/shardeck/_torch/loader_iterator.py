"""The loader's iterator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardeck._hosts import fit_loop
from shardeck._run.progress import Progress

if TYPE_CHECKING:
    from shardeck._torch.loader import DataLoader


class LoaderIterator(Iterator[Any]):
    """Starts at the first `next`, because Lightning calls `iter` before `set_epoch`.

    It is not a generator, since a loop may catch a bad sample's error and carry on.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._cursors = loader._batches.sampler._cursors
        self._progress: Progress | None = None
        self._batches: Iterator[Any] = iter(())
        # Batches that torch has moved past, the failed ones included.
        self._passed = 0

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        progress, (own, loaders) = self._progress, self._cursors
        if progress is None or not own.current is loaders.current is progress:
            progress = self._take_over()
        try:
            batch = next(self._batches)
        except StopIteration:
            self._end(progress)
            raise
        except BaseException:
            # A failed batch is lost; but a wait for a worker that timed out loses nothing.
            self._passed = getattr(self._batches, "_rcvd_idx", self._passed + 1)
            raise
        progress.steps = self._passed = self._passed + 1
        return batch

    def _take_over(self) -> Progress:
        loader, progress = self._loader, self._progress
        if progress is None:
            if fit_loop.has_counted_all(loader):
                raise StopIteration
            self._passed = 0
            progress, self._batches = loader._begin()
            self._progress = progress
        elif not progress.exhausted:
            if not progress.is_open:
                raise RuntimeError(
                    "a newer pass over this loader has taken its persistent workers, "
                    "so this one cannot continue"
                )
            for cursor in self._cursors:
                cursor.reclaim(progress)
            loader._progress = progress
        return progress

    def _end(self, progress: Progress) -> None:
        if progress.plan.has_step(self._passed):
            raise RuntimeError("this pass cannot continue after its earlier error") from None
        progress.exhausted = True
        self._close()

    def _close(self) -> None:
        self._batches = iter(())
        if self._progress is not None:
            speaker = self._cursors.close(self._progress)
            if self._loader._progress is self._progress:
                self._loader._progress = speaker

    def __del__(self) -> None:
        self._close()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that this iterator yielded."""
        place = self._progress.place if self._progress else self._cursors.loaders.upcoming()
        return self._loader._batches._write(place)

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Loads the state into the loader, and continues from there."""
        self._loader.load_state_dict(state_dict, remix=remix)
        self._close()
        self._progress = None
