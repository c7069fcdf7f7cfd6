"""Reading and correcting the counts of Lightning's fit loop, which has no public way to."""

# ruff: noqa: SLF001

from typing import Any


def is_over(batches: Any) -> bool:
    """Whether an epoch's last batch has been trained on, by its progress in batches."""
    return bool(batches.is_last_batch and batches.current.processed == batches.current.ready)


def is_closed(loop: Any) -> bool:
    """Whether Lightning has counted the latest epoch, as it does when a run stops inside one."""
    epochs = loop.epoch_progress.current
    return bool(epochs.processed >= epochs.started)


def begin_epoch(loop: Any, *, again: bool) -> None:
    """Puts a loop whose epoch is closed before the next epoch, or before that one again."""
    for epochs in (loop.epoch_progress.current, loop.epoch_progress.total):
        epochs.processed -= again
        epochs.ready = epochs.started = epochs.completed = epochs.processed
    if again:
        loop._restarting = loop.epoch_loop.restarting = True


def leave_epoch(loop: Any) -> None:
    """Keeps a resumed loop from training on in an epoch that is over, or counting it twice."""
    if is_closed(loop):  # Under max_steps, Lightning restarts even that.
        loop._restarting = loop.epoch_loop.restarting = False
    elif loop.epoch_loop.restarting:
        # It knows the end only by its count, but the data or the batch size may have changed.
        recount(loop, loop.max_batches)
        loop._data_fetcher.done = not loop.epoch_loop.restarted_on_train_batch_end


def recount(loop: Any, counted: int) -> None:
    batches = loop.epoch_loop.batch_progress
    shift = counted - batches.current.processed
    for name, count in batches.current.state_dict().items():
        setattr(batches.current, name, count + shift)
    batches.is_last_batch = counted >= loop.max_batches


def recount_in_fetch(loop: Any, counted: int) -> None:
    loop._data_fetcher.fetched += counted - loop.epoch_loop.batch_progress.current.processed
    recount(loop, counted)


def begin_at(loop: Any, counted: int) -> None:
    """Makes the epoch that is about to run go on after so many batches."""
    if counted and not loop.epoch_loop.restarting:
        loop.epoch_loop.batch_progress.reset_on_run()
        loop.epoch_loop.restarting = True
        loop.epoch_loop.update_restart_stage()
    recount(loop, counted)
