"""A run counted in updates, under Lightning's fit loop.

Lightning steps the optimizer when its count of batches is a multiple of its accumulation, and ends
the epoch when that count reaches the length. So the count is set to the length less what remains,
whatever was skipped and however the past was batched.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

from shardeck._hosts.lightning import fit_loop
from shardeck._hosts.lightning.fit_loop import TRAINER_LOOPS, Training
from shardeck._hosts.lightning.host import Fitting, running_trainer
from shardeck._hosts.lightning.internals import TRAINERS
from shardeck._hosts.stack import callers
from shardeck._plans.scheduled import ScheduledPlan
from shardeck._run.host import layout_of
from shardeck._run.passes import Pass
from shardeck._run.reader import Reader


class FittingUpdates(Fitting):
    def __init__(self, num_updates: int) -> None:
        self._num_updates = num_updates

    def length(self, reader: Reader) -> int:
        """Skipped updates count, so that learning rates do not depend on when a skip was made."""
        steps, trainer = super().length(reader), running_trainer()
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

    def open(self, reader: Reader) -> tuple[Pass, Iterator[Iterable[Any]]]:
        if any(callers(*(f"{loops}.fetchers" for loops in TRAINER_LOOPS))):
            raise TypeError("under Lightning, a ScheduledBatchSampler needs shardeck.DataLoader")
        return super().open(reader)

    def loading(self, reader: Reader) -> AbstractContextManager[None]:
        fit_loop.restoring(reader)
        return super().loading(reader)

    def begin_epoch(self, training: Training, reader: Reader, epoch: int) -> None:
        # Next, the epoch loop decides by the checkpoint's count whether there is anything to do.
        if training.loop.restarting and training.counted and not training.has_had_last_batch:
            training.continue_checkpoint()
            training.recount(training.loop.max_batches - _rest(training).steps)

    def _follow(self, training: Training) -> bool:
        memory, loop = training.memory, training.loop
        training.continue_checkpoint()
        if (latest := memory.latest) is not None and not training.counted:
            # Lightning has begun another epoch, or another `fit`, but the run goes on.
            training.loader.load_state_dict(latest.state_at(latest.position()))
        memory.has_continued, memory.latest = True, training.reader
        rest = _rest(training)
        _check(training, rest)
        if loop.max_steps == -1 or not rest.has_step(0):  # Later epochs would be empty.
            loop.max_epochs = training.trainer.current_epoch + 1
        if not training.is_limited:
            done = loop.max_batches - rest.steps
            loop._data_fetcher.fetched += done - training.counted  # noqa: SLF001 (kept nowhere else)
            training.recount(done)
        return rest.has_step(0)


def _rest(training: Training) -> ScheduledPlan:
    return cast(ScheduledPlan, training.reader.upcoming(layout_of(training.loader)))


def _check(training: Training, rest: ScheduledPlan) -> None:
    trainer = training.trainer
    if not training.is_alone:
        raise ValueError("a ScheduledBatchSampler must be Lightning's only training loader")
    if training.is_limited and not trainer.fast_dev_run:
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
