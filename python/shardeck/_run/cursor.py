"""Which epoch and position come next. Samplers, batch samplers and loaders all defer to this."""

import copy
from typing import Any, NamedTuple

from shardeck._base.checks import warn
from shardeck._plans.passes import Pass
from shardeck._run.progress import Progress
from shardeck._base.codec import Place

# One restart is a peek at a batch. More is a loop that leaves early.
_RESTARTS_BEFORE_WARNING = 2


class _Request(NamedTuple):
    epoch: int
    on_loader: bool


class Cursor:
    """A place in a run.

    `set_epoch` only files a request, which the next pass weighs against a loaded place. That is
    why the two commute. A loader's cursor moves on after a whole epoch; a sampler's does not.
    """

    def __init__(self, *, is_loaders: bool) -> None:
        self._is_loaders = is_loaders
        #: Where the latest pass began, or what was loaded or sought since.
        self._start = Place(0)
        self._loaded: Place | None = None
        self._request: _Request | None = None
        # A framework's own count of passes, as (owner, count): now, and at the latest pass.
        self._counter: tuple[int, int] | None = None
        self._counter_used: tuple[int, int] | None = None
        self._wrapper_lags = False
        # Passes of one era have the same start, so any of them may speak for the cursor.
        self._era = object()
        self._restarts = 0
        self._warned = False
        #: The pass that moved last, unless a load or seek came after it.
        self.current: Progress | None = None

    @property
    def resuming(self) -> Place | None:
        """The loaded place, if no pass has finished or started anywhere else since."""
        return self._loaded if self._start == self._loaded and not self._finished else None

    @property
    def _unspent_load(self) -> Place | None:
        """The loaded place, which survives any peek."""
        return None if self.current and self.current.exhausted else self._loaded

    def set_epoch(self, epoch: int, *, on_loader: bool) -> None:
        self._request = _Request(epoch, on_loader)

    def follow(self, owner: int, count: int) -> None:
        """Notes a framework's pass count. It starts at 0 after a resume, so it is only a nudge."""
        self._counter = (owner, count)

    def load(self, place: Place) -> None:
        self._move_to(place)
        self._loaded, self._wrapper_lags = place, False

    def seek(self, place: Place) -> None:
        self._move_to(place._replace(finished=False))
        self._loaded, self._request, self._counter_used = None, None, self._counter

    def forget_order(self) -> None:
        """Forgets progress through an order that is about to change."""
        self._move_to(Place(self._unrequested().epoch))
        self._loaded = None

    def catch_up_with(self, other: "Cursor") -> None:
        """Stands where `other` does, at the start of its pass."""
        self._start, self._loaded, self._era = other._start, other._loaded, other._era
        self.current, self._request, self._counter_used = other.current, None, self._counter

    def _move_to(self, place: Place) -> None:
        self._start, self._era, self.current, self._restarts = place, object(), None, 0

    @property
    def _finished(self) -> bool:
        return self.current is not None and self.current.finished

    def _unrequested(self) -> Place:
        """Where the next pass starts if nobody asks for an epoch."""
        start, finished = self._start, self._finished
        if not finished and (start.position or start == self._loaded):
            return Place(start.epoch + 1) if start.finished else start
        return Place(start.epoch + finished if self._is_loaders else self._counted_epoch(finished))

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
        return self._unspent_load is not None and epoch < self._unspent_load.epoch

    def _requested(self) -> int | None:
        """The epoch asked for. A loader ignores a wrapper that counts from 0 after a resume."""
        if self._request is None:
            return None
        epoch, on_loader = self._request
        if on_loader or not self._is_loaders:
            return epoch
        lags = self._wrapper_lags and epoch < self._unrequested().epoch
        return None if lags or self._is_behind_load(epoch) else epoch

    def upcoming(self) -> Place:
        """Where the next pass starts."""
        epoch, loaded = self._requested(), self._unspent_load
        if epoch is None:
            return self._unrequested()
        if loaded is not None and epoch < loaded.epoch:
            raise ValueError(
                f"set_epoch({epoch}) is before the loaded state's epoch {loaded.epoch}, and "
                f"would repeat data: start the epoch loop at {loaded.epoch}"
            )
        if loaded is not None and epoch == loaded.epoch:
            return loaded
        return self._start if epoch == self._start.epoch and not self._finished else Place(epoch)

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass; or of the next, once something has chosen it."""
        if (epoch := self._requested()) is not None:
            return epoch
        if self._is_loaders and self.current is not None:
            return self._start.epoch
        return self._unrequested().epoch

    def describing(self) -> Progress | Place:
        """What a state saved now stands for: a pass under way, or a place."""
        held, epoch = self.current or self._start, self._requested()
        if epoch is None or self._is_behind_load(epoch):
            return held
        upcoming = self.upcoming()
        return held if upcoming == self._start and not self._finished else upcoming

    def begin(self, plan: Pass) -> Progress:
        """Starts a pass that was planned from `upcoming`."""
        previous, finished, start = self.current, self._finished, plan.start
        is_requested, loaded = self._requested() is not None, self._unspent_load
        if previous is not None:
            previous.take_back_chunk()  # so that, if it goes on, it calls `reclaim`
        if self._request is not None:
            self._wrapper_lags = not is_requested
        again = previous is not None and start.epoch == self._start.epoch
        self._restarts = self._restarts + 1 if again and not (finished or is_requested) else 0
        if again and plan.samples.shuffled:
            self._warn_of_repeat(start, finished, is_requested)
        self._loaded = None if start != loaded and (is_requested or finished) else loaded
        if start != self._start:
            self._move_to(start)
        self._request, self._counter_used = None, self._counter
        interrupted = self.current if self.current and self.current.is_open else None
        self.current = Progress(plan, self._era, interrupted)
        return self.current

    def reclaim(self, progress: Progress) -> None:
        """Lets a pass speak for the cursor again, after a peek in its middle."""
        if progress.era is self._era:
            self.current = progress

    def _warn_of_repeat(self, start: Place, finished: bool, is_requested: bool) -> None:
        advice = "Call set_epoch before each epoch to get a new one."
        if finished and not is_requested:
            problem = "is being served again"
        elif self._restarts >= _RESTARTS_BEFORE_WARNING:
            problem = "keeps being abandoned and restarted"
        elif not self._is_loaders and self._start == self._loaded and start < self._start:
            problem = "was resumed and read to its end, and now starts over"
            advice = "Workers that prefetch can do that in a peek: use shardeck.DataLoader."
        else:
            return
        if not self._warned:
            self._warned = True
            warn(f"epoch {start.epoch} {problem}, in the same order. {advice}")


class Cursors(NamedTuple):
    """A sampler's own cursor, and that of the loaders built on it.

    Commands go to both, and the sampler's follows a loader's pass. But a pass over the sampler
    alone, such as `list(loader.sampler)` on one rank, must not move the loader.
    """

    own: Cursor
    loaders: Cursor

    @classmethod
    def new(cls) -> "Cursors":
        return cls(Cursor(is_loaders=False), Cursor(is_loaders=True))

    def snapshot(self) -> "Cursors":
        twins = Cursors(*map(copy.copy, self))
        for twin in twins:
            twin.current = copy.copy(twin.current)
        return twins

    def set_epoch(self, epoch: int, *, on_loader: bool = False) -> None:
        for cursor in self:
            cursor.set_epoch(epoch, on_loader=on_loader)

    def load(self, place: Place) -> None:
        for cursor in self:
            cursor.load(place)

    def seek(self, place: Place) -> None:
        for cursor in self:
            cursor.seek(place)

    def forget_order(self, changes: dict[str, Any]) -> None:
        if position := self.own.upcoming().position:
            raise ValueError(f"cannot set {changes}: position {position} belongs to the old order")
        for cursor in self:
            cursor.forget_order()

    def close(self, progress: Progress) -> Progress:
        """Notes that a pass's iterator is gone, and returns the pass that speaks for it."""
        speaker = progress.close()
        for cursor in self:
            if cursor.current is progress:
                cursor.reclaim(speaker)
        return speaker
