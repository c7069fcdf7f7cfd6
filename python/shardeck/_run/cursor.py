"""The position of a sampler, or of its loaders."""

import copy
from typing import NamedTuple

from shardeck._base import Position, changed
from shardeck._plans import Plan
from shardeck._run.passes import Pass, Site


class EpochRequest(NamedTuple):
    epoch: int
    #: Whether it was made of a loader, and not of the sampler inside it.
    on_loader: bool


class Cursor:
    """`set_epoch` only makes a request, which the next pass weighs against a loaded position. That
    is why it does not matter which of the two comes first."""

    def __init__(self, *, is_loaders: bool) -> None:
        self._is_loaders = is_loaders
        #: Whether the latest request was ignored, as that of a wrapper that counts anew is.
        self._wrapper_lags = False
        #: The `id` of a host that counts passes, and its count: now, and at the latest pass.
        self.host_count: tuple[int, int] | None = None
        self._used_count: tuple[int, int] | None = None
        #: Where this epoch was begun, loaded or sought. A loop that goes on does not move it.
        self.start = Position(0)
        self.loaded: Position | None = None
        self.request: EpochRequest | None = None
        #: The pass that moved last, unless a load or seek came after it.
        self.current: Pass | None = None
        #: Replaced whenever `start` moves. Any pass that holds this one may become `current`.
        self.start_token = object()
        #: Each line's latest pass since the last that was more than a peek, and where those began.
        self._peeks: dict[Site, Pass] = {}
        self._before_peeks = self.start
        self._was_read = self._was_trained = False

    def snapshot(self) -> "Cursor":
        peeks = {site: copy.copy(each) for site, each in self._peeks.items()}
        return changed(self, current=copy.copy(self.current), _peeks=peeks)

    # Where it stands

    @property
    def finished(self) -> bool:
        return self.current is not None and self.current.finished and not self.current.is_peek

    @property
    def was_read(self) -> bool:
        """Whether any pass has been more than a peek."""
        return self._was_read or (self.current is not None and not self.current.is_peek)

    @property
    def was_moved_to_an_end(self) -> bool:
        """Whether a loop that follows the latest load is over, as the saved run's was."""
        return self.start.finished and self.current is None

    @property
    def resuming(self) -> Position | None:
        """The loaded position, if no pass has finished or started anywhere else since."""
        return self.loaded if self.start == self.loaded and not self.finished else None

    @property
    def _unspent_load(self) -> Position | None:
        """The loaded position, which survives any peek."""
        return None if self.current and self.current.is_spent else self.loaded

    def _is_behind_load(self, epoch: int) -> bool:
        return self._unspent_load is not None and epoch < self._unspent_load.epoch

    def _next_epoch(self, epoch: int, finished: bool) -> int:
        """A host's count starts at 0 after a resume, so it is a minimum."""
        # It does not count a pass that is left at its last batch.
        if self.host_count is None or self.host_count == self._used_count:
            return epoch + finished
        (owner, count), (last_owner, last_count) = self.host_count, self._used_count or (0, 0)
        # A jump is the user's set_epoch on a wrapper that did not pass it on.
        jumped = owner == last_owner and count not in (last_count, last_count + 1)
        return count if jumped else max(epoch + finished, count)

    def _unrequested(self, site: Site | None = None) -> Position:
        """Where the next pass starts if nobody asks for an epoch. `site` is its line of code."""
        start, latest = self.start, self.current
        is_peek = latest is not None and latest.is_peek
        if is_peek and site in self._peeks:  # A line that keeps asking wants the next batch.
            latest, is_peek = max(self._peeks.values(), key=lambda p: p.plan.start[:2]), False
            if latest.is_uncounted and latest.plan.order.shuffled:
                raise ValueError(
                    "the last loop was left with samples prefetched, whose number is not known, so "
                    "this one cannot go on from there: keep one iterator, call set_epoch, or use "
                    "shardeck.DataLoader"
                )
        finished = latest is not None and latest.finished and not is_peek
        if finished or not (start.offset or start == self.loaded):
            start = Position(self._next_epoch(start.epoch, finished))
        elif start.finished:
            start = Position(start.epoch + 1)
        if latest is None or start.epoch != self.start.epoch:
            return start
        if is_peek:
            return self._before_peeks
        # Inside a running loop, another one reads the whole epoch, as for an evaluation.
        has_stopped = latest.has_failed or latest.is_peek or latest.consumer.lingers
        is_inside = latest.is_open and not has_stopped and site != latest.site
        goes_on = latest.plan.is_whole_run or (latest.plan.order.shuffled and not is_inside)
        return latest.position if goes_on else start

    @property
    def requested(self) -> int | None:
        """The epoch asked for, unless a loader's wrapper asks for one that is past."""
        if self.request is None:
            return None
        epoch = self.request.epoch
        if not epoch and self.current is not None and self.current.plan.is_whole_run:
            return None
        if self.request.on_loader or not self._is_loaders:
            return epoch
        is_behind_next = self._wrapper_lags and epoch < self._unrequested().epoch
        return None if is_behind_next or self._is_behind_load(epoch) else epoch

    def upcoming(self, site: Site | None = None) -> Position:
        """Where the next pass starts."""
        epoch, loaded = self.requested, self._unspent_load
        if epoch is None:
            return self._unrequested(site)
        if loaded is not None and epoch < loaded.epoch:
            raise ValueError(
                f"set_epoch({epoch}) is before the loaded state's epoch {loaded.epoch}, and "
                f"would repeat data: start the epoch loop at {loaded.epoch}"
            )
        if loaded is not None and epoch == loaded.epoch:
            return loaded
        return self.start if epoch == self.start.epoch and not self.finished else Position(epoch)

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass; or of the next, once something has chosen it."""
        if (epoch := self.requested) is not None:
            return epoch
        if self.current is not None and self.host_count is None:
            return self.start.epoch
        return self._unrequested().epoch

    def to_save(self) -> Pass | Position:
        """What a state saved now stands for: a pass under way, or a position."""
        held, epoch = self.current or self.start, self.requested
        if self.current and self.current.is_evaluation and self.current.follows_training:
            held = self._before_peeks
        if epoch is None or self._is_behind_load(epoch):
            return held
        upcoming = self.upcoming()
        return held if upcoming == self.start and not self.finished else upcoming

    # Moves

    def load(self, position: Position) -> None:
        self._move_to(position)
        self.loaded, self._wrapper_lags = position, False

    def seek(self, position: Position) -> None:
        self._move_to(position._replace(finished=False))
        self.loaded = None
        self._drop_request()

    def forget_order(self) -> None:
        """Forgets the position in an order that is about to change."""
        # A new seed for each pass is a sampler's other way to reshuffle, in one epoch.
        stays = self.current is not None and not self._is_loaders
        self._move_to(Position(self.start.epoch if stays else self._unrequested().epoch))
        self.loaded = None

    def catch_up_with(self, other: "Cursor") -> None:
        """Stands where `other` does, at the start of its pass."""
        self._interrupt()
        self.start, self.loaded, self.start_token = other.start, other.loaded, other.start_token
        self.current = other.current
        self._peeks, self._before_peeks = {}, other._before_peeks  # noqa: SLF001 (of this class)
        self._drop_request()

    def begin(self, plan: Plan, site: Site) -> Pass:
        """Starts a pass that was planned from `upcoming`."""
        is_requested, loaded = self.requested is not None, self._unspent_load
        self._interrupt()
        if self.request is not None:
            self._wrapper_lags = not is_requested
        self.loaded = None if plan.start != loaded and (is_requested or self.finished) else loaded
        latest = self.current
        goes_on = latest is not None and not (is_requested or self.finished)
        follows_peek = goes_on and latest is not None and latest.is_peek
        asks_again = latest is not None and site in (self._peeks if follows_peek else [latest.site])
        if plan.start != self.start and not (goes_on and plan.start.epoch == self.start.epoch):
            self._move_to(plan.start)
        if not follows_peek or self.current is None:
            self._before_peeks = plan.start
        self._drop_request()
        interrupted = self.current if self.current and self.current.is_open else None
        self.current = pass_ = Pass(plan, site, self.start_token, interrupted)
        # A line that keeps reading without gradients is the loader's real use.
        pass_.may_evaluate = not (pass_.may_train or asks_again)
        pass_.follows_training = self._was_trained
        self._peeks = (self._peeks if follows_peek else {}) | {site: pass_}
        return pass_

    def return_to(self, pass_: Pass) -> None:
        """Makes a pass the current one again, after a peek in its middle."""
        if pass_.start_token is self.start_token and pass_ is not self.current:
            self._interrupt()
            self.current = pass_

    def _interrupt(self) -> None:
        self._was_read = self.was_read
        if self.current is not None:
            if not self.current.is_peek:
                self._was_trained = self.current.may_train
            self.current.take_back_chunk()  # so that, if it goes on, it looks at the cursor first

    def _move_to(self, position: Position) -> None:
        self._interrupt()
        self.start, self.start_token, self.current = position, object(), None

    def _drop_request(self) -> None:
        self.request, self._used_count = None, self.host_count
