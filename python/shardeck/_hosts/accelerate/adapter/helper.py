"""`prepare`, and what it does to `accelerator.accumulate` in a scheduled run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch.utils.data
from accelerate import Accelerator, DistributedType

from shardeck._base import checks
from shardeck._hosts.accelerate import gathering, schedulers, ulysses
from shardeck._hosts.accelerate.adapter.prepared import Prepared, PreparedLoader, batches_of, build
from shardeck._hosts.accelerate.lookups import accelerator_calling, uses_ulysses
from shardeck._hosts.versions import version_of
from shardeck._plans.scheduled import Scheduled, ScheduledPlan
from shardeck._run.host import Host, reader_of
from shardeck._run.passes import Pass
from shardeck._run.reader import LoaderReader
from shardeck._torch.loader.loader import DataLoader


def prepare(
    accelerator: Accelerator, loader: torch.utils.data.DataLoader[Any], *, checkpoint: bool = True
) -> DataLoader[Any]:
    """Use in place of `accelerator.prepare(loader)`, for exact resume and a cost flat in W.

    It returns a shardeck loader that puts batches on the device, and that works with
    `accelerator.accumulate` and `gather_for_metrics`. Over a `ScheduledBatchSampler`, `accumulate`
    follows the schedule.

    Args:
        accelerator: Supplies the data-parallel topology, unless the sampler has its own.
        loader: A `shardeck.DataLoader`, or torch's over a shardeck sampler or batch sampler.
        checkpoint: Whether `save_state` and `load_state` include the loader's position. Turn it
            off for evaluation loaders.
    """
    checkpoint = checks.flag("checkpoint", checkpoint)
    if isinstance(loader, PreparedLoader):
        return loader
    batches = batches_of(loader)
    host = _Helper(accelerator, loader.dataset).over(reader_of(batches))
    if uses_ulysses(accelerator):
        host.check_ulysses()
    prepared = build(PreparedLoader, host, loader, batches)
    returned: object = accelerator.prepare_data_loader(prepared)
    if returned is not prepared:
        raise RuntimeError(f"{version_of('accelerate')} does not leave a prepared loader alone")
    reader = cast(LoaderReader, reader_of(prepared))
    if (seed := accelerator.dataloader_config.data_seed) is not None:
        reader.stream.follow_seed(seed)
    schedulers.note_preparation(reader.stream, accelerator)
    gathering.join(accelerator)
    host.follow(reader)
    if checkpoint:
        saved = ulysses.Saved(reader) if uses_ulysses(accelerator) else prepared
        accelerator.register_for_checkpointing(saved)
    return prepared


class _Helper(Prepared):
    def for_scheduled_run(self, run: Scheduled) -> Host:
        return _ScheduledHelper(self.accelerator, self._dataset)

    def check_ulysses(self) -> None: ...

    def before_pass(self, reader: LoaderReader) -> bool:
        layout = self.layout(reader)
        schedulers.check(reader.stream, lambda: reader.whole_epoch(layout).steps)
        ulysses.note_pass(reader.stream, layout)
        return super().before_pass(reader)

    def follow(self, reader: LoaderReader) -> None: ...


class _ScheduledHelper(_Helper):
    def check_ulysses(self) -> None:
        raise ValueError(
            "Ulysses makes sp_size training steps of each of this loader's, so it cannot follow a "
            "ScheduledBatchSampler's updates"
        )

    def before_pass(self, reader: LoaderReader) -> bool:
        if self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            steps = self.accelerator.gradient_accumulation_steps
            plan = cast(ScheduledPlan, reader.upcoming(self.layout(reader)))
            for update in plan.changes_of_accumulation():
                if update.accumulation != steps:
                    raise ValueError(
                        f"the ScheduledBatchSampler has {update.accumulation} batches a rank in "
                        f"update {update.number}, but DeepSpeed divides every loss by "
                        f"gradient_accumulation_steps={steps}: make those agree, or for a ramp "
                        "pass batch_size=None"
                    )
        return super().before_pass(reader)

    def follow(self, reader: LoaderReader) -> None:
        """Gives the Accelerator an `accumulate` that goes by the loader's updates, in its loop.

        Setting the accumulation as each batch is yielded would be simpler. But `backward` divides
        by it, so a loop that divides by `loader.accumulation` itself would do so twice.
        """
        accelerator, accumulate = self.accelerator, self.accelerator.accumulate

        @contextmanager
        def by_schedule(*models: Any) -> Iterator[None]:
            running, state = _running(reader), accelerator.gradient_state
            if running is None:
                with accumulate(*models):
                    yield
                return
            _, batch, steps = cast(ScheduledPlan, running.plan).update_of(running.steps - 1)
            settings, accelerator.step = state.plugin_kwargs, batch
            # Another loader's end, inside the loop, must not end the update.
            state.plugin_kwargs = settings | {"num_steps": steps, "sync_with_dataloader": False}
            try:
                with accumulate(*models):
                    found = accelerator.gradient_accumulation_steps, accelerator.sync_gradients
                    if found != (steps, batch + 1 == steps):
                        raise RuntimeError(
                            f"accumulate in {version_of('accelerate')} does not follow the "
                            "schedule: leave it out, divide the loss by loader.accumulation, and "
                            "step when loader.ends_update"
                        )
                    yield
            finally:
                state.plugin_kwargs = settings

        vars(accelerator).update(accumulate=by_schedule)
        accelerator.register_load_state_pre_hook(_drop_gradients)


def _drop_gradients(models: list[Any], folder: str) -> None:
    """A load goes to an update's start, and inside an update a prepared `zero_grad` is ignored."""
    for model in accelerator_calling()._models:  # noqa: SLF001 (`models` leaves out FSDP's)
        model.zero_grad()


def _running(reader: LoaderReader) -> Pass | None:
    """The loop's pass. It may be over the loader that was given to `prepare`."""
    for pass_ in filter(None, (reader.latest_pass, reader.cursor.current)):
        if pass_ in reader.recent and pass_.is_open and pass_.steps:
            return pass_
    return None
