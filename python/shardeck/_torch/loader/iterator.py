"""The loader's iterator."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, cast

from torch.utils.data import default_collate

from shardeck._base import ReadError, checks
from shardeck._plans import ScheduledPlan
from shardeck._run import LoaderDealer, Pass
from shardeck._torch.loader.placing import Placing

#: A pass's batches from a step on, given whether that step has been tried before.
Fetch: TypeAlias = Callable[[int, bool], Iterator[Any]]


class LoaderIterator(Iterator[Any]):
    """Starts at the first `next`, because a host may call `iter` before `set_epoch`.

    It is not a generator, since a loop may catch a bad sample's error and carry on.
    """

    def __init__(
        self, loader: Any, dealer: LoaderDealer, begin: Callable[[], tuple[Pass, Fetch] | None]
    ) -> None:
        self._loader, self._dealer, self._begin = loader, dealer, begin
        self._pass: Pass | None = None
        self._batches: Iterator[Any] = iter(())
        # What makes `_batches` anew, and the step that they began at.
        self._fetch: Fetch | None = None
        self._first = 0
        self._moves, self._has_ended = 0, False
        self._may_be_bad_sample = False
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        with self._lock:
            pass_ = self._pass
            if pass_ is None or not self._dealer.run.is_at(pass_):
                pass_ = self._take_over()
            if pass_.has_failed:
                self._go_on(pass_)
            began = None if (stats := self._dealer.read_stats) is None else time.perf_counter()
            try:
                batch = next(self._batches)
            except StopIteration:
                self._end(pass_)
                raise
            except BaseException as error:
                self._may_be_bad_sample = not isinstance(error, ReadError | KeyboardInterrupt)
                self._note_failure(pass_)
                raise
            finally:
                if stats and began:
                    stats.seconds_waited += time.perf_counter() - began
            pass_.steps += 1
            if self._loader.collate_fn is not default_collate:
                pass_.collated += (rows := _rows_in(batch))
                pass_.most_collated = max(pass_.most_collated, rows)
            return batch

    def _note_failure(self, pass_: Pass) -> None:
        # A failed batch is gone; but a wait for a worker that timed out loses nothing.
        # Only torch's own count tells the two apart.
        stock: Any = self._batches.batches if isinstance(self._batches, Placing) else self._batches
        received = getattr(stock, "_rcvd_idx", None)
        if received is not None and self._first + received == pass_.steps:
            return
        pass_.has_failed = pass_.must_retry = True
        # The error's traceback keeps torch's iterator, which new workers must not inherit.
        if received is not None and not stock._persistent_workers:  # noqa: SLF001 (torch's own)
            stock._shutdown_workers()  # noqa: SLF001 (as its __del__ does)

    def _go_on(self, pass_: Pass) -> None:
        if pass_.must_retry and self._may_be_bad_sample:  # which could fail for ever
            what, cure = "a batch", "loader.skip()"
            if isinstance(pass_.plan, ScheduledPlan):
                update = pass_.plan.update_of(pass_.steps).number
                what, cure = f"a batch of update {update}", f"loader.skip({update}) on every rank"
            checks.warn(
                f"{what} failed, and is being tried again. To go on without it, call {cure}"
            )
        self._batches = cast(Fetch, self._fetch)(pass_.steps, True)
        self._first, pass_.must_retry, pass_.has_failed = pass_.steps, False, False

    @property
    def _must_follow(self) -> bool:
        """Whether a load or seek has come in the middle of this pass."""
        is_running = self._pass is not None and not self._pass.exhausted
        return is_running and self._moves != self._dealer.run.moves

    def _take_over(self) -> Pass:
        dealer = self._dealer
        if self._must_follow:
            self._close()
            self._pass, self._has_ended = None, dealer.cursor.was_moved_to_an_end
        if (pass_ := self._pass) is None:
            if self._has_ended or (begun := self._begin()) is None:
                raise StopIteration
            pass_, self._fetch = begun
            self._batches = self._fetch(0, False)
            self._first = 0
            self._pass, self._moves = pass_, dealer.run.moves
        elif not pass_.exhausted:
            if not pass_.is_open:
                raise RuntimeError(
                    "a newer pass over this loader has taken its persistent workers, "
                    "so this one cannot continue"
                )
            dealer.run.return_to(pass_, by_loader=True)
            dealer.latest_pass = pass_
        return pass_

    def _end(self, pass_: Pass) -> None:
        if pass_.plan.has_step(pass_.steps):
            pass_.has_failed = pass_.must_retry = True
            raise RuntimeError("an earlier error or a dataset's StopIteration has ended this pass")
        pass_.exhausted = True
        self._close()

    def _close(self) -> None:
        self._batches = iter(())
        if self._pass is not None:
            self._dealer.close(self._pass)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then, the names that closing needs may be gone.
            self._close()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that this iterator yielded."""
        dealer = self._dealer
        if self._pass is None or self._must_follow:
            return dealer.state_at(dealer.next_start(dealer.run.cursors[True]))
        return dealer.state_at(self._pass.position)

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Loads the state into the loader, and continues from there."""
        self._loader.load_state_dict(state_dict, remix=remix)
        self._close()
        self._pass, self._has_ended = None, False


def _rows_in(batch: Any) -> int:
    """How many it seems to have, by which `gather` notices a dropped sample."""
    while isinstance(batch, Mapping | tuple | list) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if isinstance(batch, list) and not getattr(first, "ndim", 0):
            return len(batch)
        if isinstance(batch, tuple) and isinstance(first, str | int | float):
            return len(batch)
        batch = first
    shape = getattr(batch, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape and isinstance(shape[0], int) else 0
