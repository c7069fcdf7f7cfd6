"""Staying right under Lightning's Trainer and Fabric."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from shardeck._checks import warn
from shardeck._hosts import callers
from shardeck._topology import Topology

if TYPE_CHECKING:
    from shardeck._loader import DataLoader

_ADD_CALLBACK = "Add shardeck.integrations.lightning.ElasticResume() to the Trainer's callbacks"
_TRAINER_LOOPS = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_FIT_LOOPS = tuple(f"{loops}.fit_loop" for loops in _TRAINER_LOOPS)
_FABRIC = ("lightning.fabric", "lightning_fabric")

# How far each fit loop's epoch is ahead of its data's. Under `max_steps`, a resume can make
# Lightning count an epoch that it never runs, and following it would skip that epoch's data.
_EPOCH_LEADS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def share_topology(topology: Topology) -> None:
    """Gives a sampler the data-parallel topology of the Trainer that is running it."""
    for frame in callers(*_TRAINER_LOOPS):
        if trainer := getattr(frame.f_locals.get("self"), "trainer", None):
            return _adopt(topology, trainer.strategy)


def share_fabric_topology(topology: Topology) -> None:
    """The same for Fabric, which can be seen only while it sets up a loader."""
    for frame in callers(*_FABRIC, depth=4):
        if frame.f_code.co_name == "_requires_distributed_sampler":
            return _adopt(topology, frame.f_locals["self"].strategy)


def _adopt(topology: Topology, strategy: Any) -> None:
    parallel = getattr(strategy, "distributed_sampler_kwargs", None)
    if parallel is None:  # one device, perhaps after a distributed run in the same process
        topology.adopt(1, 0, is_binding=False)
    else:
        topology.adopt(parallel["num_replicas"], parallel["rank"], is_binding=True)


def is_fabric_counting() -> bool:
    """Whether a `set_epoch` comes from Fabric's own count of passes, not from the user."""
    frames = [frame.f_code.co_name for frame in callers(*_FABRIC, depth=8)]
    return frames[:2] == ["_set_sampler_epoch", "__iter__"]


def unwrap_prediction_batches(batch_sampler: Any) -> Any:
    """The batch sampler inside the wrapper with which `Trainer.predict` records indices."""
    if type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper":
        return batch_sampler._batch_sampler
    return batch_sampler


def _fit_loop_of(loader: object) -> Any:
    """The running fit loop, if `loader` is its one training loader."""
    for frame in callers(*_FIT_LOOPS):
        loop = frame.f_locals.get("self")
        loaders: Any = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
        if len(loaders) == 1 and loaders[0] is loader:
            return loop
    return None


def refuse_varying_length() -> None:
    """Raises if a Trainer is about to take this epoch's length for that of every epoch."""
    frame = next((f for f in callers(*_TRAINER_LOOPS) if f.f_code.co_name == "setup_data"), None)
    if frame is None or frame.f_globals["__name__"] not in _FIT_LOOPS:
        return
    if frame.f_locals["self"].trainer.reload_dataloaders_every_n_epochs != 1:
        raise ValueError(
            "Lightning keeps the first epoch's length, but the number of token batches varies by "
            "epoch: pass steps_per_epoch to TokenBatchSampler"
        )


def follow_trainer(loader: DataLoader[Any]) -> None:
    """Before a training pass: keeps the Trainer's epoch and batch counts in step with the data."""
    fit_loop = _fit_loop_of(loader)
    if fit_loop is None:
        return
    _load_between_epochs(loader, fit_loop)
    epoch = fit_loop.epoch_progress.current.processed
    counted = fit_loop.epoch_loop.batch_progress.current.ready
    if (loaded := loader._batches.sampler._cursor.loaded) is not None:
        is_left = (
            loaded.position > 0 and not loaded.finished and not counted and epoch > loaded.epoch
        )
        if is_left and repr(fit_loop.trainer.limit_train_batches) == "1.0":
            warn(
                f"Lightning skips the rest of the epoch in which this run stopped. {_ADD_CALLBACK}"
            )
        _EPOCH_LEADS[fit_loop] = epoch - loaded.epoch - (loaded.finished or is_left)
    if lead := _EPOCH_LEADS.get(fit_loop):
        loader.set_epoch(epoch - lead)
    if counted != (done := loader._steps_done()):
        raise ValueError(
            f"Lightning resumes at batch {counted} of the epoch, but the data resumes at batch "
            f"{done}, so samples would be skipped. Has the global batch size changed? "
            f"{_ADD_CALLBACK}"
        )


def _load_between_epochs(loader: DataLoader[Any], fit_loop: Any) -> None:
    """Lightning loads no state between epochs, but a remixed mixture needs its history."""
    states = fit_loop._combined_loader_states_to_load
    if len(states) == 1 and fit_loop.is_resuming and loader._progress is None:
        try:
            loader.load_state_dict(states[0])
        except (TypeError, ValueError) as error:
            # New data for a new epoch is legitimate, and Lightning has no other way to ask for it.
            warn(f"this epoch does not continue the checkpoint's data ({error})")
