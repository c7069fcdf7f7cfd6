"""A run counted in updates, under Lightning's fit loop.

Lightning steps the optimizer when its count of batches is a multiple of its accumulation, and ends
the epoch when that count reaches the length. So the count is set to the length less what remains,
whatever was skipped and however the past was batched.
"""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from shardeck._implicit.host import layout_of
from shardeck._implicit.lightning import counts
from shardeck._implicit.lightning.fit import Fit
from shardeck._implicit.lightning.fit_loop import TRAINER_LOOPS, Training
from shardeck._implicit.lightning.fitting import Fitting
from shardeck._implicit.lightning.host import running_trainer
from shardeck._implicit.lightning.names import TRAINERS
from shardeck._implicit.lightning.trails import Trail
from shardeck._implicit.stack import callers
from shardeck._plans import ScheduledPlan
from shardeck._run import Dealer, LoaderDealer, Pass


class FittingUpdates(Fitting):
    def __init__(self, num_updates: int) -> None:
        self._num_updates = num_updates

    def length(self, dealer: Dealer) -> int:
        """Skipped updates count, so that learning rates do not depend on when a skip was made."""
        steps, trainer = super().length(dealer), running_trainer()
        if trainer is None or trainer.state.fn != "fit":
            return steps
        asks = any(f.f_code.co_name == "estimated_stepping_batches" for f in callers(*TRAINERS))
        if asks and trainer.max_steps == -1 and trainer.max_epochs > 1:
            raise ValueError(
                f"estimated_stepping_batches would count {trainer.max_epochs} epochs, but one pass "
                f"over a ScheduledBatchSampler is the whole run: pass max_steps={self._num_updates}"
            )
        accumulation = int(trainer.accumulate_grad_batches)
        # A past of another accumulation may not divide into this one.
        return max(self._num_updates, -(-steps // accumulation)) * accumulation

    def open(self, dealer: Dealer) -> tuple[Pass, Iterator[Iterable[Any]]]:
        if any(callers(*(f"{loops}.fetchers" for loops in TRAINER_LOOPS))):
            raise TypeError("under Lightning, a ScheduledBatchSampler needs shardeck.DataLoader")
        return super().open(dealer)

    def begin_first_epoch(self, fit: Fit, training: Training) -> None:
        fit.go_on(training)
        # Next, the epoch loop decides by the checkpoint's count whether there is anything to do.
        if training.loop.epoch_loop.restarting and training.counted and not fit.is_over:
            counts.recount(training.loop, training.loop.max_batches - _rest(training).steps)

    def begin_later_epoch(self, training: Training, last: Dealer, trail: Trail) -> None:
        training.dealer.load(last.state_at(last.position()), remix=False)  # The run goes on.

    def before_pass(self, dealer: LoaderDealer) -> bool:
        super().before_pass(dealer)
        if (training := self._fetching) is None:
            return True
        loop, rest = training.loop, _rest(training)
        _check(training, rest)
        if loop.max_steps == -1 or not rest.has_step(0):  # Later epochs would be empty.
            loop.max_epochs = training.trainer.current_epoch + 1
        if not training.trainer.fast_dev_run:
            counts.recount_in_fetch(loop, loop.max_batches - rest.steps)
        return rest.has_step(0)


def _rest(training: Training) -> ScheduledPlan:
    return cast(ScheduledPlan, training.dealer.upcoming(layout_of(training.loader)))


def _check(training: Training, rest: ScheduledPlan) -> None:
    trainer = training.trainer
    if not training.is_alone:
        raise ValueError("a ScheduledBatchSampler must be Lightning's only training loader")
    is_limited = repr(trainer.limit_train_batches) != "1.0"  # 1 would be one batch
    if is_limited and not trainer.fast_dev_run:
        raise ValueError(
            f"limit_train_batches={trainer.limit_train_batches} cannot cut a "
            "ScheduledBatchSampler's run: lower num_updates, or set max_steps"
        )
    if not trainer.lightning_module.automatic_optimization:
        return
    for update in rest.changes_of_accumulation():
        if update.accumulation != trainer.accumulate_grad_batches:
            raise ValueError(
                f"the ScheduledBatchSampler has {update.accumulation} batches a rank in update "
                f"{update.number}, but accumulate_grad_batches={trainer.accumulate_grad_batches}: "
                "make those agree. For a ramp, pass batch_size=None, or optimize manually and "
                "step when loader.ends_update"
            )
