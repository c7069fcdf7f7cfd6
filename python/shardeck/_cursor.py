"""Which epoch and position come next. Samplers, batch samplers and loaders all defer to this."""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardeck._checks import MAX_SIZE, Indices, warn
from shardeck._passes import Pass
from shardeck._state import Place

# One restart is a peek at a batch. More is a loop that leaves early.
_RESTARTS_BEFORE_WARNING = 2


class Progress:
    """How much of a pass has been handed out."""

    def __init__(self, plan: Pass, era: int) -> None:
        self.plan, self.era = plan, era
        #: Steps handed out, counting all of the chunk in hand.
        self.steps = 0
        #: Whether the consumer has asked for more than there is.
        self.exhausted = False
        self._chunk: Iterator[int] | None = None

    def hand_out(self, indices: Indices) -> Iterator[int]:
        """An iterator over single samples that runs no Python, yet can tell how far it is."""
        chunk = array("q")
        chunk.frombytes(indices.data.cast("B"))
        self.steps += len(chunk)
        self._chunk = iter(chunk)
        return self._chunk

    def _unread(self) -> tuple["array[int]", int]:
        reduced: Any = self._chunk.__reduce__() if self._chunk else ()
        if len(reduced) < 3:  # a spent iterator has let go of its array
            return array("q"), 0
        _, (chunk,), read = reduced
        return chunk, len(chunk) - read

    def take_back_chunk(self) -> None:
        """Ends the chunk in hand, so that the iterator's next step runs Python again."""
        chunk, unread = self._unread()
        del chunk[len(chunk) - unread :]
        self.steps -= unread

    @property
    def taken(self) -> int:
        return self.steps - self._unread()[1]

    @property
    def finished(self) -> bool:
        return self.exhausted or not self.plan.has_step(self.taken)

    @property
    def place(self) -> Place:
        # With pad=False, a rank can run out a step before the others.
        return self.plan.place_after(MAX_SIZE if self.exhausted else self.taken)


class _Request(NamedTuple):
    epoch: int
    on_loader: bool


class Cursor:
    """One sampler's place in its run, shared with the batch samplers and loaders built on it.

    `set_epoch` only files a request, which the next pass weighs against a loaded place. That is
    why the two commute. `loader=True` asks for a loader's rules: it moves on after a whole epoch.
    """

    def __init__(self) -> None:
        #: Where the latest pass began, or what was loaded or sought since.
        self._start = Place(0)
        self._is_loaded = False
        self._request: _Request | None = None
        # A framework's own count of passes, as (owner, count): now, and at the latest pass.
        self._counter: tuple[int, int] | None = None
        self._counter_used: tuple[int, int] | None = None
        self._wrapper_lags = False
        # Passes of one era have the same start, so any of them may speak for the cursor.
        self._era = 0
        self._restarts = 0
        self._warned = False
        #: The pass that moved last, even if a load has overtaken it since.
        self.latest: Progress | None = None

    @property
    def current(self) -> Progress | None:
        return self.latest if self.latest and self.latest.era == self._era else None

    @property
    def loaded(self) -> Place | None:
        """The loaded place, until a pass uses it up or leaves its epoch."""
        return self._start if self._is_loaded and not self._finished else None

    def set_epoch(self, epoch: int, *, loader: bool) -> None:
        self._request = _Request(epoch, loader)

    def follow(self, owner: int, count: int) -> None:
        """Notes a framework's pass count. It starts at 0 after a resume, so it is only a nudge."""
        self._counter = (owner, count)

    def load(self, place: Place) -> None:
        self._move_to(place, is_loaded=True)
        self._wrapper_lags = False

    def seek(self, place: Place) -> None:
        self._move_to(place._replace(finished=False), is_loaded=False)
        self._request, self._counter_used = None, self._counter

    def forget_order(self, changes: dict[str, Any]) -> None:
        """Forgets progress through an order that is about to change."""
        if self.loaded and self.upcoming(loader=False).position:
            raise ValueError(f"cannot set {changes}: the loaded position belongs to the old order")
        self._move_to(Place(self.epoch), is_loaded=False)

    def _move_to(self, place: Place, *, is_loaded: bool) -> None:
        self._start, self._is_loaded = place, is_loaded
        self._era += 1
        self._restarts = 0

    @property
    def _finished(self) -> bool:
        return self.current is not None and self.current.finished

    def _unrequested(self, loader: bool) -> Place:
        """Where the next pass starts if nobody asks for an epoch."""
        start, finished = self._start, self._finished
        if not finished and (start.position or self._is_loaded):
            return Place(start.epoch + 1) if start.finished else start
        return Place(start.epoch + finished if loader else self._counted_epoch(finished))

    def _counted_epoch(self, finished: bool) -> int:
        """A bare sampler's epoch, which moves only when a framework's count of passes does."""
        epoch, current = self._start.epoch, self.current
        # accelerate does not count an empty pass.
        was_empty = current is not None and finished and not current.steps
        if self._counter is None or (self._counter == self._counter_used and not was_empty):
            return epoch
        (owner, count), (last_owner, last_count) = self._counter, self._counter_used or (0, 0)
        # A jump is the user's set_epoch on a wrapper that did not pass it on.
        jumped = owner == last_owner and count not in (last_count, last_count + 1)
        return count if jumped else max(epoch + finished, count)

    def _is_behind_load(self, epoch: int) -> bool:
        return self.loaded is not None and epoch < self.loaded.epoch

    def _ignores_request(self, loader: bool) -> bool:
        """A wrapper that counts from 0 after a resume stays behind for the rest of the run."""
        request = self._request
        if request is None or request.on_loader or not loader:
            return request is None
        lags = self._wrapper_lags and request.epoch < self._unrequested(loader).epoch
        return lags or self._is_behind_load(request.epoch)

    def upcoming(self, *, loader: bool) -> Place:
        """Where the next pass starts."""
        if self._request is None or self._ignores_request(loader):
            return self._unrequested(loader)
        epoch = self._request.epoch
        if self._is_behind_load(epoch):
            raise ValueError(
                f"set_epoch({epoch}) is before the loaded state's epoch {self._start.epoch}, and "
                f"would repeat data: start the epoch loop at {self._start.epoch}"
            )
        return self._start if epoch == self._start.epoch and not self._finished else Place(epoch)

    @property
    def epoch(self) -> int:
        return self._request.epoch if self._request else self._unrequested(loader=False).epoch

    def describing(self, *, loader: bool) -> Progress | Place:
        """What a state saved now stands for: a pass under way, or a place."""
        held = self.current or self._start
        if self._request is None or self._ignores_request(loader):
            return held
        epoch = self._request.epoch
        stays = self._is_behind_load(epoch) or (epoch == self._start.epoch and not self._finished)
        return held if stays else Place(epoch)

    def begin(self, plan: Pass, *, loader: bool) -> Progress:
        """Starts a pass that was planned from `upcoming`."""
        previous, finished, start = self.current, self._finished, plan.start
        if previous is not None:
            previous.take_back_chunk()  # so that, if it goes on, it calls `reclaim`
        ignored = self._ignores_request(loader)
        if self._request is not None:
            self._wrapper_lags = ignored
        again = previous is not None and ignored and start.epoch == self._start.epoch
        self._restarts = self._restarts + 1 if again and not finished else 0
        if again and plan.samples.shuffled:
            self._warn_of_repeat(start, finished)
        if start != self._start:
            self._move_to(start, is_loaded=False)
        self._is_loaded = self._is_loaded and not finished
        self._request, self._counter_used = None, self._counter
        self.latest = Progress(plan, self._era)
        return self.latest

    def reclaim(self, progress: Progress) -> None:
        """Lets a pass speak for the cursor again, after a peek in its middle."""
        if progress.era == self._era:
            self.latest = progress

    def _warn_of_repeat(self, start: Place, finished: bool) -> None:
        if self._warned or not (finished or self._restarts >= _RESTARTS_BEFORE_WARNING):
            return
        self._warned = True
        problem = "is being served again" if finished else "keeps being abandoned and restarted"
        warn(
            f"epoch {start.epoch} {problem}, in the same order. "
            "Call set_epoch before each epoch to get a new one."
        )
