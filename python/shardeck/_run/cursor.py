"""A place in a run."""

import copy

from shardeck._base.codec import Place
from shardeck._plans.base import Pass
from shardeck._run.epochs import Manual, Request
from shardeck._run.progress import Progress


class Cursor:
    """`set_epoch` only files a request, which the next pass weighs against a loaded place. That is
    why the two commute."""

    def __init__(self, policy: Manual) -> None:
        self.policy = policy
        #: Where the latest pass began, or what was loaded or sought since.
        self.start = Place(0)
        self.loaded: Place | None = None
        self.request: Request | None = None
        #: The pass that moved last, unless a load or seek came after it.
        self.current: Progress | None = None
        #: Passes of one era have the same start, so any of them may speak for the cursor.
        self.era = object()

    def snapshot(self) -> "Cursor":
        twin = copy.copy(self)
        twin.policy, twin.current = copy.copy(self.policy), copy.copy(self.current)
        return twin

    # Where it stands

    @property
    def finished(self) -> bool:
        return self.current is not None and self.current.finished

    @property
    def resuming(self) -> Place | None:
        """The loaded place, if no pass has finished or started anywhere else since."""
        return self.loaded if self.start == self.loaded and not self.finished else None

    @property
    def _unspent_load(self) -> Place | None:
        """The loaded place, which survives any peek."""
        return None if self.current and self.current.exhausted else self.loaded

    def _is_behind_load(self, epoch: int) -> bool:
        return self._unspent_load is not None and epoch < self._unspent_load.epoch

    def _unrequested(self) -> Place:
        """Where the next pass starts if nobody asks for an epoch."""
        start = self.start
        if not self.finished and (start.position or start == self.loaded):
            return Place(start.epoch + 1) if start.finished else start
        return Place(self.policy.next_epoch(start.epoch, self.current))

    @property
    def requested(self) -> int | None:
        """The epoch asked for, unless the policy ignores the request."""
        if self.request is None:
            return None
        epoch = self.request.epoch
        is_ignored = self.policy.ignores(
            self.request,
            is_behind_load=self._is_behind_load(epoch),
            is_behind_next=epoch < self._unrequested().epoch,
        )
        return None if is_ignored else epoch

    def upcoming(self) -> Place:
        """Where the next pass starts."""
        epoch, loaded = self.requested, self._unspent_load
        if epoch is None:
            return self._unrequested()
        if loaded is not None and epoch < loaded.epoch:
            raise ValueError(
                f"set_epoch({epoch}) is before the loaded state's epoch {loaded.epoch}, and "
                f"would repeat data: start the epoch loop at {loaded.epoch}"
            )
        if loaded is not None and epoch == loaded.epoch:
            return loaded
        return self.start if epoch == self.start.epoch and not self.finished else Place(epoch)

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass; or of the next, once something has chosen it."""
        if (epoch := self.requested) is not None:
            return epoch
        if self.policy.moves_on and self.current is not None:
            return self.start.epoch
        return self._unrequested().epoch

    def describing(self) -> Progress | Place:
        """What a state saved now stands for: a pass under way, or a place."""
        held, epoch = self.current or self.start, self.requested
        if epoch is None or self._is_behind_load(epoch):
            return held
        upcoming = self.upcoming()
        return held if upcoming == self.start and not self.finished else upcoming

    # Moves

    def load(self, place: Place) -> None:
        self._move_to(place)
        self.loaded = place
        self.policy.note_load()

    def seek(self, place: Place) -> None:
        self._move_to(place._replace(finished=False))
        self.loaded = None
        self._drop_request()

    def forget_order(self) -> None:
        """Forgets progress through an order that is about to change."""
        self._move_to(Place(self._unrequested().epoch))
        self.loaded = None

    def catch_up_with(self, other: "Cursor") -> None:
        """Stands where `other` does, at the start of its pass."""
        self._interrupt()
        self.start, self.loaded, self.era = other.start, other.loaded, other.era
        self.current = other.current
        self._drop_request()

    def begin(self, plan: Pass) -> Progress:
        """Starts a pass that was planned from `upcoming`."""
        is_requested, loaded = self.requested is not None, self._unspent_load
        self._interrupt()
        if self.request is not None:
            self.policy.note_request(was_ignored=not is_requested)
        self.loaded = None if plan.start != loaded and (is_requested or self.finished) else loaded
        if plan.start != self.start:
            self._move_to(plan.start)
        self._drop_request()
        interrupted = self.current if self.current and self.current.is_open else None
        self.current = Progress(plan, self.era, interrupted)
        return self.current

    def reclaim(self, progress: Progress) -> None:
        """Lets a pass speak for the cursor again, after a peek in its middle."""
        if progress.era is self.era and progress is not self.current:
            self._interrupt()
            self.current = progress

    def _interrupt(self) -> None:
        if self.current is not None:
            self.current.take_back_chunk()  # so that, if it goes on, it looks at the cursor first

    def _move_to(self, place: Place) -> None:
        self._interrupt()
        self.start, self.era, self.current = place, object(), None

    def _drop_request(self) -> None:
        self.request = None
        self.policy.note_start()
