"""`accelerator.accumulate`, in a run whose schedule says how many batches make an update."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import Accelerator, DistributedType

from shardeck._hosts.internals import version_of
from shardeck._run.host import reader_of
from shardeck._run.progress import Progress
from shardeck._run.reader import LoaderReader
from shardeck.integrations._prepared import Prepared, PreparedLoader


class Scheduling(Prepared):
    def before_pass(self, reader: LoaderReader) -> bool:
        if self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            steps = self.accelerator.gradient_accumulation_steps
            for update in reader.upcoming(self.layout(reader)).turning_points():
                if update.parts != steps:
                    raise ValueError(
                        f"the ScheduledBatchSampler has {update.parts} batches a rank in update "
                        f"{update.number}, but DeepSpeed divides every loss by "
                        f"gradient_accumulation_steps={steps}: make those agree, or for a ramp "
                        "pass batch_size=None"
                    )
        return super().before_pass(reader)


def _running(reader: LoaderReader) -> Progress | None:
    """The loop's pass. It may be over the loader that was given to `prepare`, on the same feed."""
    for progress in filter(None, (reader.progress, reader.cursor.current)):
        if progress in reader.feed.recent and progress.is_open and progress.steps:
            return progress
    return None


def follow(accelerator: Accelerator, loader: PreparedLoader) -> None:
    """Gives this Accelerator an `accumulate` that goes by the loader's updates, in its loop.

    Setting the accumulation as each batch is yielded would be simpler. But `backward` divides by
    it, so a loop that divides by `loader.accumulation` itself would do so twice.
    """
    accumulate, reader = accelerator.accumulate, reader_of(loader)
    assert isinstance(reader, LoaderReader)

    @contextmanager
    def by_schedule(*models: Any) -> Iterator[None]:
        progress, state = _running(reader), accelerator.gradient_state
        if progress is None:
            with accumulate(*models):
                yield
            return
        update, settings = progress.plan.update_of(progress.steps - 1), state.plugin_kwargs
        # Another loader's end, inside the loop, must not end the update.
        state.plugin_kwargs = settings | {"num_steps": update.parts, "sync_with_dataloader": False}
        accelerator.step = update.part
        try:
            with accumulate(*models):
                found = accelerator.gradient_accumulation_steps, accelerator.sync_gradients
                if found != (update.parts, update.part + 1 == update.parts):
                    raise RuntimeError(
                        f"accumulate in {version_of('accelerate')} does not follow the schedule: "
                        "leave it out, divide the loss by loader.accumulation, and step when "
                        "loader.ends_update"
                    )
                yield
        finally:
            state.plugin_kwargs = settings

    vars(accelerator).update(accumulate=by_schedule)
