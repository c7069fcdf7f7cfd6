"""`prepare`, and what it does to `accelerator.accumulate` in a scheduled run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch.utils.data
from accelerate import Accelerator, DistributedType

from shardeck._base import checks, show
from shardeck._implicit import check_accumulation, dealer_of, uses_ulysses, version_of
from shardeck._implicit.accelerate import checkpoints, gathering, lookups, schedulers
from shardeck._plans import ScheduledPlan
from shardeck._run import LoaderDealer, Pass
from shardeck._torch import BaseBatchSampler, DataLoader, DistributedBatchSampler, Sampler
from shardeck.integrations.accelerate.prepared import Prepared, PreparedLoader, build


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
    batches, host = _batches_of(loader), _Helper(accelerator, loader.dataset)
    if dealer_of(batches).scheduled and uses_ulysses(accelerator):
        raise ValueError(
            "Ulysses makes sp_size training steps of each of this loader's, so it cannot follow a "
            "ScheduledBatchSampler's updates"
        )
    prepared = build(PreparedLoader, host, loader, batches)
    returned: object = accelerator.prepare_data_loader(prepared)
    if returned is not prepared:
        raise RuntimeError(f"{version_of('accelerate')} does not leave a prepared loader alone")
    dealer = cast(LoaderDealer, dealer_of(prepared))
    if (seed := accelerator.dataloader_config.data_seed) is not None:
        dealer.run.follow_seed(seed)
    schedulers.note_preparation(dealer.run, accelerator)
    gathering.join(accelerator)
    if dealer.scheduled:
        _follow_schedule(accelerator, dealer)
    if checkpoint:
        saved = checkpoints.Saved(dealer) if uses_ulysses(accelerator) else prepared
        accelerator.register_for_checkpointing(saved)
    return prepared


def _batches_of(loader: Any) -> BaseBatchSampler:
    """The shardeck batch sampler that a loader has, or that its arguments amount to."""
    if isinstance(loader, torch.utils.data.DataLoader):
        if isinstance(loader.batch_sampler, BaseBatchSampler):
            return loader.batch_sampler
        if isinstance(loader.sampler, Sampler) and loader.batch_size is not None:
            return DistributedBatchSampler(loader.sampler, loader.batch_size, loader.drop_last)
        if isinstance(loader.sampler, Sampler | BaseBatchSampler):
            raise ValueError("batch_size=None is not supported: pass batches as batch_sampler=")
    raise TypeError(
        "loader must be a shardeck.DataLoader, or a torch DataLoader over a shardeck sampler, "
        f"that accelerate has not prepared; got {show(loader)}"
    )


class _Helper(Prepared):
    def before_pass(self, dealer: LoaderDealer) -> bool:
        layout = self.layout(dealer)
        if dealer.scheduled and self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            steps = self.accelerator.gradient_accumulation_steps
            but = (
                f"DeepSpeed divides every loss by gradient_accumulation_steps={steps}: make those "
                "agree, or for a ramp pass batch_size=None"
            )
            check_accumulation(dealer.upcoming(layout), steps, but)
        schedulers.check(dealer, layout)
        checkpoints.note_ulysses(dealer.run, layout)
        return super().before_pass(dealer)


def _follow_schedule(accelerator: Accelerator, dealer: LoaderDealer) -> None:
    """Gives the Accelerator an `accumulate` that goes by the loader's updates, in its loop.

    Setting the accumulation as each batch is yielded would be simpler. But `backward` divides
    by it, so a loop that divides by `loader.accumulation` itself would do so twice.
    """
    accumulate = accelerator.accumulate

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
    for model in lookups.accelerator_calling()._models:  # noqa: SLF001 (`models` leaves out FSDP's)
        model.zero_grad()


def _running(dealer: LoaderDealer) -> Pass | None:
    """The loop's pass. It may be over the loader that was given to `prepare`."""
    for pass_ in filter(None, (dealer.latest_pass, dealer.cursor.current)):
        if pass_ in dealer.recent and pass_.is_open and pass_.steps:
            return pass_
    return None
