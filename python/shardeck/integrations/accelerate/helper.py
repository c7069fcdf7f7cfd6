"""`prepare`, and what it does to `accelerator.accumulate` in a scheduled run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch.utils.data
from accelerate import Accelerator, DistributedType

from shardeck._base import checks
from shardeck._implicit import Host, accelerator_calling, dealer_of, uses_ulysses, version_of
from shardeck._implicit.accelerate import gathering, schedulers, ulysses
from shardeck._plans import Scheduled, ScheduledPlan
from shardeck._run import LoaderDealer, Pass
from shardeck._torch import DataLoader
from shardeck.integrations.accelerate.prepared import Prepared, PreparedLoader, batches_of, build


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
    host = _Helper(accelerator, loader.dataset).over(dealer_of(batches))
    if uses_ulysses(accelerator):
        host.check_ulysses()
    prepared = build(PreparedLoader, host, loader, batches)
    returned: object = accelerator.prepare_data_loader(prepared)
    if returned is not prepared:
        raise RuntimeError(f"{version_of('accelerate')} does not leave a prepared loader alone")
    dealer = cast(LoaderDealer, dealer_of(prepared))
    if (seed := accelerator.dataloader_config.data_seed) is not None:
        dealer.run.follow_seed(seed)
    schedulers.note_preparation(dealer.run, accelerator)
    gathering.join(accelerator)
    host.follow(dealer)
    if checkpoint:
        saved = ulysses.Saved(dealer) if uses_ulysses(accelerator) else prepared
        accelerator.register_for_checkpointing(saved)
    return prepared


class _Helper(Prepared):
    def for_scheduled_run(self, run: Scheduled) -> Host:
        return _ScheduledHelper(self.accelerator, self._dataset)

    def check_ulysses(self) -> None: ...

    def before_pass(self, dealer: LoaderDealer) -> bool:
        layout = self.layout(dealer)
        schedulers.check(dealer.run, lambda: dealer.whole_epoch(layout).steps)
        ulysses.note_pass(dealer.run, layout)
        return super().before_pass(dealer)

    def follow(self, dealer: LoaderDealer) -> None: ...


class _ScheduledHelper(_Helper):
    def check_ulysses(self) -> None:
        raise ValueError(
            "Ulysses makes sp_size training steps of each of this loader's, so it cannot follow a "
            "ScheduledBatchSampler's updates"
        )

    def before_pass(self, dealer: LoaderDealer) -> bool:
        if self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            steps = self.accelerator.gradient_accumulation_steps
            plan = cast(ScheduledPlan, dealer.upcoming(self.layout(dealer)))
            for update in plan.changes_of_accumulation():
                if update.accumulation != steps:
                    raise ValueError(
                        f"the ScheduledBatchSampler has {update.accumulation} batches a rank in "
                        f"update {update.number}, but DeepSpeed divides every loss by "
                        f"gradient_accumulation_steps={steps}: make those agree, or for a ramp "
                        "pass batch_size=None"
                    )
        return super().before_pass(dealer)

    def follow(self, dealer: LoaderDealer) -> None:
        """Gives the Accelerator an `accumulate` that goes by the loader's updates, in its loop.

        Setting the accumulation as each batch is yielded would be simpler. But `backward` divides
        by it, so a loop that divides by `loader.accumulation` itself would do so twice.
        """
        accelerator, accumulate = self.accelerator, self.accelerator.accumulate

        @contextmanager
        def by_schedule(*models: Any) -> Iterator[None]:
            running, state = _running(dealer), accelerator.gradient_state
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


def _running(dealer: LoaderDealer) -> Pass | None:
    """The loop's pass. It may be over the loader that was given to `prepare`."""
    for pass_ in filter(None, (dealer.latest_pass, dealer.cursor.current)):
        if pass_ in dealer.recent and pass_.is_open and pass_.steps:
            return pass_
    return None
