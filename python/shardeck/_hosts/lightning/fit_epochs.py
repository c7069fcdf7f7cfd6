"""Keeping our loader in step with the counts of Lightning's fit loop, across checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from shardeck._base.checks import warn
from shardeck._hosts.lightning import fit_loop
from shardeck._hosts.lightning.fit_loop import Training
from shardeck._hosts.lightning.fit_updates import FittingUpdates
from shardeck._hosts.lightning.host import Fitting
from shardeck._plans.scheduled import Scheduled
from shardeck._run.host import Host, layout_of
from shardeck._run.reader import LoaderReader, Reader

_ADD_CALLBACK = "Add shardeck.integrations.lightning.ElasticResume() to the Trainer's callbacks"

#: The loaders that a Trainer with `max_steps` has trained on.
_TRAINED_BY_STEPS: "WeakSet[LoaderReader]" = WeakSet()


class FittingEpochs(Fitting):
    def for_scheduled_run(self, run: Scheduled) -> Host:
        return FittingUpdates(run.num_updates)

    def begin_epoch(self, training: Training, reader: Reader, epoch: int) -> None:
        memory = training.memory
        if training.loop.restarting:
            _close_finished_epoch(training)
        if not training.goes_round:
            reader.set_epoch(epoch)
        elif memory.latest is not None and memory.latest.latest_pass is not None:
            training.loader.set_epoch(memory.latest.latest_pass.plan.start.epoch + 1)
        elif memory.state is None:
            reader.set_epoch(epoch)

    def _follow(self, training: Training) -> bool:
        # After a resume, Lightning may ask for a batch of an epoch that is over.
        if training.counted >= training.loop.max_batches:
            return False
        memory, reader = training.memory, training.reader
        try:
            training.continue_checkpoint()
        except (TypeError, ValueError) as error:
            if training.counted:
                raise
            # New data for a new epoch is legitimate, and Lightning has no other way to ask for it.
            warn(f"this epoch does not continue the checkpoint's data ({error})")
        if not training.goes_round:
            _follow_epoch(training)
            _check_count(training)
        elif memory.latest is None and (loaded := reader.cursor.resuming) is not None:
            # Each of Lightning's epochs begins a new lap.
            is_over = loaded.finished or (loaded.offset and not training.counted)
            training.loader.set_epoch(loaded.epoch + bool(is_over))
        _warn_of_repeat(training)
        memory.has_continued, memory.latest = True, reader
        return True

    @contextmanager
    def loading(self, reader: Reader) -> Iterator[None]:
        """If the checkpoint's epoch is over, the next may well be of other data."""
        training = fit_loop.restoring(reader)
        try:
            yield
        except ValueError:
            if training is None or not training.has_had_last_batch:
                raise
            training.memory.was_refused = True

    def recount_resumed(self, training: Training) -> None:
        if training.has_had_last_batch:
            training.recount(int(training.trainer.num_training_batches))
        else:
            training.continue_checkpoint()
            training.recount(training.reader.steps_done(layout_of(training.loader)))


def _close_finished_epoch(training: Training) -> None:
    """Lightning knows that a checkpoint's epoch is over only by its count, but data may grow."""
    has_moved_on = getattr(training.loop.epoch_loop, "restarted_on_train_batch_end", False)
    if (has_moved_on or training.memory.was_refused) and training.has_had_last_batch:
        training.recount(max(training.counted, training.loop.max_batches))


def _follow_epoch(training: Training) -> None:
    cursor, memory = training.reader.cursor, training.memory
    epoch, loaded = training.loop.epoch_progress.current.processed, cursor.resuming
    if loaded is not None and (cursor.current is None or memory.lead is None):
        is_left = bool(loaded.offset) and not loaded.finished and epoch > loaded.epoch
        is_cut_short = training.is_limited or len(training.loader) > training.loop.max_batches
        if is_left and not training.counted and not is_cut_short:
            warn(
                f"Lightning skips the rest of the epoch in which this run stopped. {_ADD_CALLBACK}"
            )
        is_over = not training.counted and (loaded.finished or is_left)
        memory.lead = epoch - loaded.epoch - is_over
    if memory.lead:
        training.loader.set_epoch(epoch - memory.lead)


def _check_count(training: Training) -> None:
    counted, done = training.counted, training.reader.steps_done(layout_of(training.loader))
    if done != (min(counted, len(training.loader)) if training.is_short else counted):
        raise ValueError(
            f"Lightning resumes at batch {counted} of the epoch, but the data resumes at batch "
            f"{done}, so samples would be skipped. Has the global batch size changed? "
            + (
                _ADD_CALLBACK
                if training.is_alone
                else "With several loaders, it must stay as it was"
            )
        )


def _warn_of_repeat(training: Training) -> None:
    """torch's loader would draw a new order for a new Trainer."""
    reader, trainer = training.reader, training.trainer
    is_new = training.memory.latest is None and training.memory.state is None
    if is_new and reader in _TRAINED_BY_STEPS and reader.stream.order.shuffled:
        before = reader.cursor.current
        if before is not None and reader.cursor.upcoming().epoch <= before.plan.start.epoch:
            warn(
                "a new Trainer starts again at epoch 0, so it repeats the batches that the last "
                "one took from this loader: pass ckpt_path to go on, or use another seed"
            )
    if trainer.max_steps != -1 and not trainer.fast_dev_run:
        _TRAINED_BY_STEPS.add(reader)
