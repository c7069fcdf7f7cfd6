"""One call of `fit`: where each loader goes on from.

That is a checkpoint's position; or else the one that the user chose, or where the last `fit` left
the loader. Lightning's counts are then made to follow it.
"""

from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from shardeck._base import Position
from shardeck._implicit.lightning import fit_loop
from shardeck._implicit.lightning.fit_loop import Training, loaders_of, trainings_of
from shardeck._implicit.lightning.host import TRAINERS
from shardeck._implicit.stack import caller, callers
from shardeck._run import Dealer, Pass, Run


class Trail:
    """A pass that a fit loop trains on."""

    def __init__(self, training: Training, pass_: Pass) -> None:
        self.plan, self.batches, self._unit = pass_.plan, training.batches, training.unit
        self._first = self.batches.total.processed
        # Our loader's own count is better, since a step may draw several batches.
        self._pass = pass_ if training.dealer.in_loader else None

    @property
    def position(self) -> Position:
        if self._pass is not None:
            trained = self._pass.taken - fit_loop.has_failed(self.batches)
            return self.plan.position_after(max(trained, 0))
        return self.plan.position_after((self.batches.total.processed - self._first) * self._unit)

    @property
    def is_over(self) -> bool:
        return _is_over(self.batches)


class _Trial(NamedTuple):
    """The Tuner's run, or a `fast_dev_run`, which leaves a run where it found it."""

    position: Position
    is_over: bool = False


#: Where training left each run. Its cursor will not do: validation and workers move that too.
_TRAILS: "WeakKeyDictionary[Run, Trail | _Trial]" = WeakKeyDictionary()


class Fit:
    """It is kept on the loop, since Lightning may replace a loader before it has read a batch."""

    def __init__(self, loop: Any, earlier: "Fit | None") -> None:
        self.is_trial = bool(loop.trainer.fast_dev_run) or _is_tuning()
        self.states = loop._combined_loader_states_to_load  # noqa: SLF001 (kept nowhere else)
        self.batches = deepcopy(loop.epoch_loop.batch_progress)
        self.is_resumed = bool(loop.is_resuming and self.batches.total.processed)
        self.has_begun = False
        #: By slot: each loader's latest pass, and any position that the user chose for it.
        self.passes: dict[int, tuple[Dealer, Trail]] = {}
        self._chosen: dict[int, Position] = {}
        self._earlier = {} if earlier is None else earlier.passes
        for _, trail in self._earlier.values():
            trail.batches = self.batches
        #: The count of batches that the loaders must agree on, once something has fixed it.
        self.count: int | None = None

        epochs, is_closed = loop.epoch_progress.current, fit_loop.is_closed(loop)
        # With no state, only another make of loader can have had our order.
        is_other_make = not any(each.dealer.in_loader for each in trainings_of(loop))
        is_known = self.states or self._earlier or is_other_make
        can_go_on = not is_closed or (self.batches.current.processed and is_known)
        #: Whether the epoch that Lightning has begun last, if any, needs no more batches.
        self.is_over = _is_over(self.batches) or not can_go_on
        self._epoch, built_for = epochs.started - (not self.is_over), epochs.completed
        if is_closed:  # Put the loop before the next epoch, or before that one again.
            for each in (epochs, loop.epoch_progress.total):
                each.processed -= not self.is_over
                each.ready = each.started = each.completed = each.processed
            if not self.is_over:
                loop._restarting = loop.epoch_loop.restarting = True  # noqa: SLF001
        #: Whether a loader that is built for each epoch was built for another.
        self.is_stale = epochs.completed != built_for
        if self.is_stale:
            loop.setup_data = partial(_next_setup, loop)

    def note_choice(self, training: Training) -> None:
        dealer, cursor = training.dealer, training.dealer.cursor
        if cursor.current is not None and cursor.requested is not None:
            self._chosen[training.slot] = Position(cursor.requested)
        elif cursor.current is None and (cursor.request or dealer.run.moves):
            self._chosen[training.slot] = dealer.next_start()

    def note_pass(self, training: Training, pass_: Pass) -> None:
        self.passes[training.slot] = training.dealer, (trail := Trail(training, pass_))
        if self.has_begun and not self.is_trial:
            _TRAILS[training.dealer.run] = trail

    def saved_for(self, training: Training) -> Any:
        """A loader's entry in the checkpoint."""
        stateful = [each for each in loaders_of(training.loop) if hasattr(each, "load_state_dict")]
        entries = zip(stateful, self.states, strict=False)
        return next((saved for loader, saved in entries if loader is training.loader), None)

    def go_on(self, training: Training) -> Position:
        """Loads into a loader whatever it continues, and says where its first pass starts."""
        self.note_choice(training)
        start = self._origin(training)
        if self.is_trial:
            _TRAILS[training.dealer.run] = _Trial(start)
        else:
            _TRAILS.pop(training.dealer.run, None)
        return start

    def _origin(self, training: Training) -> Position:
        dealer, slot = training.dealer, training.slot
        if (state := state_in(self.saved_for(training))) is not None:
            is_reloaded = training.trainer.reload_dataloaders_every_n_epochs
            may_differ = self.is_over and is_reloaded and not dealer.scheduled
            try:
                return _load(dealer, state, self.is_over, may_differ=may_differ)
            except ValueError as error:
                if not self.is_over or dealer.scheduled:
                    raise
                raise ValueError(
                    f"{error}. If the next epoch is meant to be of other data, give the Trainer "
                    "reload_dataloaders_every_n_epochs=1"
                ) from None
        if slot in self._chosen:
            return _move(dealer, self._chosen[slot])
        if self.is_resumed:
            return _move(dealer, self.position_by_count(training))
        last = dealer if dealer.run in _TRAILS else self._earlier.get(slot, [dealer])[0]
        trail = _TRAILS.get(last.run)
        if trail and last is not dealer:
            return _load(dealer, last.state_at(trail.position), trail.is_over, may_differ=True)
        if trail and (self._earlier or dealer.run.order.shuffled or dealer.scheduled):
            is_over = trail.is_over and not dealer.scheduled
            return _move(dealer, Position(trail.position.epoch + 1) if is_over else trail.position)
        return dealer.next_start() if dealer.scheduled else Position(self._epoch)

    def position_by_count(self, training: Training, epoch: int | None = None) -> Position:
        """For a loader that has saved no position, or one that is ahead of Lightning's."""
        counted = 0 if self.is_over else self.batches.current.processed
        length = len(training.loader)
        if counted and training.dealer.in_loader and epoch is None:
            raise ValueError(
                f"the checkpoint was saved at batch {counted} of an epoch, by a loader that kept "
                "no position: resume from one that was saved between epochs, or call "
                f"loader.set_epoch({self._epoch}) to train on that epoch from its start"
            )
        if training.dealer.scheduled:
            return training.dealer.next_start()
        laps = -(-training.loop.max_batches // length) if training.goes_round else 1
        lap, counted = divmod(counted, length) if training.goes_round else (0, counted)
        plan = training.plan_from(Position(self._epoch * laps + lap if epoch is None else epoch))
        return plan.position_after(counted * training.unit)


def _is_over(batches: Any) -> bool:
    return bool(batches.is_last_batch and batches.current.processed == batches.current.ready)


def state_in(saved: Any) -> dict[str, Any] | None:
    """Our state, in a checkpoint's entry for our loader or for torchdata's."""
    for key in ("_snapshot", "_main_snapshot", "_sampler_iter_state", "sampler_iter_state"):
        saved = saved.get(key, saved) if isinstance(saved, dict) else None
    return saved if isinstance(saved, dict) and "order" in saved else None


def _load(dealer: Dealer, state: dict[str, Any], is_over: bool, *, may_differ: bool) -> Position:
    try:
        dealer.load(state, remix=False)
    except ValueError:
        if not may_differ:
            raise
        return Position(state["epoch"] + bool(state["position"]))
    start = dealer.cursor.start
    return Position(start.epoch + 1) if is_over and start.offset else start


def _move(dealer: Dealer, position: Position) -> Position:
    if dealer.cursor.current is not None or position != dealer.next_start():
        dealer.seek(position)
    return position


def _is_tuning() -> bool:
    return any(callers(*(f"{package}.tuner" for package in TRAINERS)))


def fit_of(loop: Any, *, anew: bool = False) -> Fit:
    fits, is_tuning = vars(loop).setdefault("_shardeck", {}), _is_tuning()
    if not is_tuning:  # The Tuner's runs may lie inside a fit.
        fits.pop(True, None)
    fit, states = fits.get(is_tuning), loop._combined_loader_states_to_load  # noqa: SLF001
    if fit is None or (anew and (fit.has_begun or (states and states is not fit.states))):
        fits[is_tuning] = fit = Fit(loop, fit)
    return fit  # type: ignore[no-any-return]


def undo_trial(training: Training) -> None:
    """The Tuner may have run in a hook."""
    trial = _TRAILS.get(training.dealer.run)
    if isinstance(trial, _Trial) and not fit_of(training.loop).is_trial:
        training.dealer.seek(trial.position)


def note_setup(loop: Any) -> None:
    """Lightning is setting its training loaders up."""
    methods = (frame.f_code.co_name for frame in callers(*fit_loop.FIT_LOOPS))
    if (method := next((name for name in methods if name != "setup_data"), None)) is None:
        # As for `estimated_stepping_batches`, which may come before the checkpoint is read.
        loop.setup_data = partial(_next_setup, loop)
    elif method == "run" and not 0 <= loop.max_steps <= loop.trainer.global_step:
        fit = fit_of(loop, anew=True)
        for training in trainings_of(loop):
            fit.note_choice(training)


def _next_setup(loop: Any) -> None:
    """Stands in for the loop's next `setup_data`, which may ask nothing of a loader."""
    del loop.setup_data
    if any(trainings_of(loop)):
        note_setup(loop)
    if caller("on_advance_start", *fit_loop.FIT_LOOPS) and fit_of(loop).is_stale:
        loop._last_train_dl_reload_epoch = float("-inf")  # noqa: SLF001 (kept nowhere else)
    type(loop).setup_data(loop)
