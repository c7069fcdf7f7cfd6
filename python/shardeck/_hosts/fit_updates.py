"""A run counted in updates, under Lightning's fit loop.

Lightning steps the optimizer when its count of batches is a multiple of its accumulation, and ends
the epoch when that count reaches the length. So the count is set to the length less what remains,
whatever was skipped and however the past was batched.
"""

from typing import Any

from shardeck._hosts.fit_loop import Training
from shardeck._hosts.lightning_internals import TRAINERS
from shardeck._hosts.stack import callers
from shardeck._plans.base import Pass
from shardeck._run.host import layout_of


def length_for(trainer: Any, steps: int, num_updates: int) -> int:
    """Skipped updates count, so that learning rates do not depend on when a skip became known."""
    is_estimating = any(
        frame.f_code.co_name == "estimated_stepping_batches" for frame in callers(*TRAINERS)
    )
    if is_estimating and trainer.max_steps == -1 and trainer.max_epochs > 1:
        raise ValueError(
            f"estimated_stepping_batches would count {trainer.max_epochs} epochs, but one pass "
            f"over a ScheduledBatchSampler is the whole run: pass max_steps={num_updates}"
        )
    accumulation = int(trainer.accumulate_grad_batches)
    # A past of another accumulation may not divide into this one.
    return max(num_updates, -(-steps // accumulation)) * accumulation


def begin_epoch(training: Training) -> None:
    """Before the epoch loop decides by the checkpoint's count whether there is anything to do."""
    if training.loop.restarting and training.counted and not training.has_had_last_batch:
        training.continue_checkpoint()
        training.recount(_done(training, _rest(training)))


def follow(training: Training) -> bool:
    """Before a pass, which a skip or a load in mid-run begins too. False if the run is over."""
    memory, loop = training.memory, training.loop
    training.continue_checkpoint()
    if (latest := memory.latest) is not None and not training.counted:
        # Lightning has begun another epoch, or another `fit`, but the run goes on.
        training.loader.load_state_dict(latest.feed.write(latest.place()))
    memory.has_continued, memory.latest = True, training.reader
    rest = _rest(training)
    _check(training, rest)
    if loop.max_steps == -1 or not rest.has_step(0):  # Later epochs would be empty.
        loop.max_epochs = training.trainer.current_epoch + 1
    if not training.is_limited:
        done = _done(training, rest)
        loop._data_fetcher.fetched += done - training.counted  # noqa: SLF001 (kept nowhere else)
        training.recount(done)
    return rest.has_step(0)


def _rest(training: Training) -> Pass:
    return training.reader.upcoming(layout_of(training.loader))


def _done(training: Training, rest: Pass) -> int:
    return int(training.loop.max_batches - rest.steps)


def _check(training: Training, rest: Pass) -> None:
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
    for update in rest.turning_points():
        if update.parts != trainer.accumulate_grad_batches:
            raise ValueError(
                f"the ScheduledBatchSampler has {update.parts} batches a rank in update "
                f"{update.number}, but accumulate_grad_batches={trainer.accumulate_grad_batches}: "
                "make those agree. For a ramp, pass batch_size=None, or optimize manually and "
                "step when loader.ends_update"
            )
