"""What a Trainer's fit loop asks of a run of epochs, or of a run counted in updates.

Lightning steps the optimizer when its count of batches is a multiple of its accumulation, and ends
the epoch when that count reaches the length. So in a run of updates, the count is set to the length
less what remains, whatever was skipped and however the past was batched.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from shardeck._base import Position
from shardeck._implicit.host import check_accumulation, layout_of
from shardeck._implicit.lightning.fit import Fit, fit_of, note_setup, state_in, undo_trial
from shardeck._implicit.lightning.fit_loop import Training, fetching, has_failed, training_in
from shardeck._implicit.lightning.host import TRAINERS, Lightning, is_setting_up, running_trainer
from shardeck._implicit.stack import caller, callers
from shardeck._plans import Plan
from shardeck._run import Dealer, LoaderDealer, Pass


class Fitting(Lightning):
    _fetching: Training | None = None

    def length(self, dealer: Dealer) -> int:
        steps = super().length(dealer)
        if is_setting_up() and (training := training_in("setup_data", dealer, sys.maxsize)):
            note_setup(training.loop)
        scheduled = dealer.scheduled
        return steps if scheduled is None else _length_of_updates(scheduled.num_updates, steps)

    def loading(self, dealer: Dealer) -> AbstractContextManager[None]:
        """The first epoch loads a checkpoint's state again, and knows whether it must fit."""
        is_early = training_in("_load_combined_loader_states", dealer) is not None
        return suppress(ValueError) if is_early and dealer.in_loader else nullcontext()

    def set_epoch(self, dealer: Dealer, epoch: int) -> None:
        if (training := training_in("on_advance_start", dealer)) is None:
            return super().set_epoch(dealer, epoch)
        # That was the sampler's dealer, and only the loader's knows the kind of run.
        dealer, fit = training.dealer, fit_of(training.loop)
        fit.has_begun = True
        training.loop._combined_loader_states_to_load = []  # noqa: SLF001 (or a later fit loads them)
        has_trained = training.batches.total.processed > fit.batches.total.processed
        if has_trained and training.slot in fit.passes:
            last, trail = fit.passes[training.slot]  # Lightning may have built a new loader since.
            dealer.run.follow_seed(last.run.order.seed)  # as a checkpoint's
            if dealer.scheduled:
                return dealer.load(last.state_at(last.position()), remix=False)  # The run goes on.
            return dealer.set_epoch(trail.plan.start.epoch + 1)
        if fit.is_over and not fit.count:
            training.leave_epoch()
        begin = _begin_updates if dealer.scheduled else _begin_epochs
        begin(fit, training)

    def before_pass(self, dealer: LoaderDealer) -> bool:
        self._fetching = training = fetching(dealer)
        if training:
            undo_trial(training)
        super().before_pass(dealer)
        if training and dealer.scheduled:
            return _before_updates(training)
        if training and training.is_alone:  # A hook may have moved the loader.
            training.recount_in_fetch(training.batches_before(dealer.next_start()))
        return True

    def note_pass(self, plan: Plan) -> None:
        if (training := self._fetching) and (pass_ := training.dealer.cursor.current):
            fit_of(training.loop).note_pass(training, pass_)

    def open(self, dealer: Dealer) -> tuple[Pass, Iterator[Iterable[Any]]]:
        if dealer.scheduled and any(callers(*(f"{each}.loops.fetchers" for each in TRAINERS))):
            raise TypeError("under Lightning, a ScheduledBatchSampler needs shardeck.DataLoader")
        pass_, chunks = super().open(dealer)
        if training := fetching(dealer):
            fit_of(training.loop).note_pass(training, pass_)
        return pass_, chunks

    def untrained_steps(self, dealer: LoaderDealer) -> int:
        """A checkpoint that is saved after an error or Ctrl-C has a batch fetched but untrained."""
        training = training_in("on_save_checkpoint", dealer)
        if training is None or not has_failed(training.batches):
            return 0
        return training.is_alone or training.goes_round or training.counted < len(training.loader)


def _begin_epochs(fit: Fit, training: Training) -> None:
    """Puts the loader where the fit goes on from, and Lightning's count with it."""
    dealer, loader, loop = training.dealer, training.loader, training.loop
    saved, cursor = fit.saved_for(training), dealer.cursor
    is_nested = state_in(saved) not in (None, saved)  # in torchdata's
    lag = saved.get("_steps_since_snapshot", 0) if is_nested else 0
    # Another make of loader may be under way, since Lightning starts it before the epoch.
    is_eager = not dealer.in_loader and (loader.num_workers or hasattr(loader, "state_dict"))
    is_loaded = is_eager and is_nested and loop.restarting
    if is_loaded and cursor.loaded and not (fit.is_over or has_failed(fit.batches)):
        _agree_on_count(fit, training, training.batches_before(cursor.loaded) + lag)
    else:
        start = fit.go_on(training)
        if is_nested and not fit.is_over and (has_failed(fit.batches) or lag):
            start = fit.position_by_count(training, start.epoch)
            dealer.seek(start)
        start = _start_within_limits(fit, training, start)
        if not (is_eager and loader.num_workers and cursor.current and cursor.start == start):
            dealer.set_epoch(start.epoch)
            is_restart = loop.is_resuming or loop.epoch_loop.restarting
            if is_eager and (is_restart or training.trainer.current_epoch < 1):
                training.iterate_again()  # as Lightning itself does in any other epoch
    if is_eager and cursor.current is not None and cursor.request is None:
        fit.note_pass(training, cursor.current)


def _start_within_limits(fit: Fit, training: Training, start: Position) -> Position:
    """A loader that has no batch left for Lightning's epoch goes on with its next."""
    done, loop = training.batches_before(start), training.loop
    if training.is_short:
        return Position(start.epoch + 1) if training.goes_round and start.finished else start
    if done >= loop.max_batches:
        training.leave_epoch()
        return Position(start.epoch + 1)
    if fit.count or not (fit.is_over and loop.epoch_loop.restarting):
        _agree_on_count(fit, training, done)
    return start


def _agree_on_count(fit: Fit, training: Training, done: int) -> None:
    if training.is_short:
        return
    if fit.count is None:
        is_fixed = training.has_foreign_peer and training.loop.epoch_loop.restarting
        fit.count = training.counted if is_fixed else done
    if done != fit.count:
        raise ValueError(
            f"one of the Trainer's loaders goes on from batch {done} of its epoch, and another "
            f"from batch {fit.count}. With several loaders, resume at the batch sizes that were "
            "saved; or, for a new run, call set_epoch on each"
        )
    training.begin_at(done)


def _length_of_updates(updates: int, steps: int) -> int:
    """Skipped updates count, so that learning rates do not depend on when a skip was made."""
    if (trainer := running_trainer()) is None or trainer.state.fn != "fit":
        return steps
    is_estimating = caller("estimated_stepping_batches", *TRAINERS)
    if is_estimating and trainer.max_steps == -1 and trainer.max_epochs > 1:
        raise ValueError(
            f"estimated_stepping_batches would count {trainer.max_epochs} epochs, but one pass "
            f"over a ScheduledBatchSampler is the whole run: pass max_steps={updates}"
        )
    accumulation = int(trainer.accumulate_grad_batches)
    # A past of another accumulation may not divide into this one.
    return max(updates, -(-steps // accumulation)) * accumulation


def _begin_updates(fit: Fit, training: Training) -> None:
    fit.go_on(training)
    # Next, the epoch loop decides by the checkpoint's count whether there is anything to do.
    if training.loop.epoch_loop.restarting and training.counted and not fit.is_over:
        rest = training.dealer.upcoming(layout_of(training.loader))
        training.recount(training.loop.max_batches - rest.steps)


def _before_updates(training: Training) -> bool:
    """Says whether any are left."""
    loop, trainer = training.loop, training.trainer
    rest = training.dealer.upcoming(layout_of(training.loader))
    if not training.is_alone:
        raise ValueError("a ScheduledBatchSampler must be Lightning's only training loader")
    is_limited = repr(trainer.limit_train_batches) != "1.0"  # 1 would be one batch
    if is_limited and not trainer.fast_dev_run:
        raise ValueError(
            f"limit_train_batches={trainer.limit_train_batches} cannot cut a "
            "ScheduledBatchSampler's run: lower num_updates, or set max_steps"
        )
    if trainer.lightning_module.automatic_optimization:
        steps = trainer.accumulate_grad_batches
        but = (
            f"accumulate_grad_batches={steps}: make those agree. For a ramp, pass batch_size=None, "
            "or optimize manually and step when loader.ends_update"
        )
        check_accumulation(rest, steps, but)
    if loop.max_steps == -1 or not rest.has_step(0):  # Later epochs would be empty.
        loop.max_epochs = trainer.current_epoch + 1
    if not trainer.fast_dev_run:
        training.recount_in_fetch(loop.max_batches - rest.steps)
    return rest.has_step(0)
