"""A run of epochs, under Lightning's fit loop."""

from shardeck._base import Position
from shardeck._implicit.host import Host
from shardeck._implicit.lightning import counts
from shardeck._implicit.lightning.fit import Fit
from shardeck._implicit.lightning.fit_loop import Training, loaders_of, trainings_of
from shardeck._implicit.lightning.fit_updates import FittingUpdates
from shardeck._implicit.lightning.fitting import Fitting
from shardeck._implicit.lightning.trails import Trail, state_in
from shardeck._plans import Scheduled
from shardeck._run import Dealer, LoaderDealer


class FittingEpochs(Fitting):
    def for_scheduled_run(self, run: Scheduled) -> Host:
        return FittingUpdates(run.num_updates)

    def begin_first_epoch(self, fit: Fit, training: Training) -> None:
        dealer, loader, loop = training.dealer, training.loader, training.loop
        saved, cursor = fit.saved_for(training), dealer.cursor
        has_failed = fit.batches.current.ready > fit.batches.current.processed
        is_nested = state_in(saved) not in (None, saved)  # in torchdata's
        lag = saved.get("_steps_since_snapshot", 0) if is_nested else 0
        # Another make of loader may be under way, since Lightning starts it before the epoch.
        is_eager = not dealer.in_loader and (loader.num_workers or hasattr(loader, "state_dict"))
        is_loaded = is_eager and is_nested and loop.restarting
        if is_loaded and cursor.loaded and not (fit.is_over or has_failed):
            _agree_on_count(fit, training, training.batches_before(cursor.loaded) + lag)
        else:
            start = fit.go_on(training)
            if is_nested and not fit.is_over and (has_failed or lag):
                start = fit.position_by_count(training, start.epoch)
                dealer.seek(start)
            start = _start_within_limits(fit, training, start)
            if not (is_eager and loader.num_workers and cursor.current and cursor.start == start):
                dealer.set_epoch(start.epoch)
                if is_eager and not _will_iterate(training):
                    training.iterate_again()
        if is_eager and cursor.current is not None and cursor.request is None:
            fit.note_pass(training, cursor.current)

    def begin_later_epoch(self, training: Training, last: Dealer, trail: Trail) -> None:
        training.dealer.set_epoch(trail.plan.start.epoch + 1)

    def before_pass(self, dealer: LoaderDealer) -> bool:
        super().before_pass(dealer)
        if (training := self._fetching) and training.is_alone:  # A hook may have moved the loader.
            counts.recount_in_fetch(training.loop, training.batches_before(dealer.next_start()))
        return True


def _will_iterate(training: Training) -> bool:
    loop = training.loop
    is_restart = loop.is_resuming or loop.epoch_loop.restarting
    return bool(training.trainer.current_epoch > 0 and not is_restart)


def _start_within_limits(fit: Fit, training: Training, start: Position) -> Position:
    """A loader that has no batch left for Lightning's epoch goes on with its next."""
    done, loop = training.batches_before(start), training.loop
    if training.is_short:
        return Position(start.epoch + 1) if training.goes_round and start.finished else start
    if done >= loop.max_batches:
        counts.leave_epoch(loop)
        return Position(start.epoch + 1)
    if fit.count or not (fit.is_over and loop.epoch_loop.restarting):
        _agree_on_count(fit, training, done)
    return start


def _agree_on_count(fit: Fit, training: Training, done: int) -> None:
    loop = training.loop
    if training.is_short:
        return
    has_others = len(loaders_of(loop)) > len(list(trainings_of(loop)))
    if fit.count is None:
        fit.count = training.counted if has_others and loop.epoch_loop.restarting else done
    if done != fit.count:
        raise ValueError(
            f"one of the Trainer's loaders goes on from batch {done} of its epoch, and another "
            f"from batch {fit.count}. With several loaders, resume at the batch sizes that were "
            "saved; or, for a new run, call set_epoch on each"
        )
    counts.begin_at(loop, done)
