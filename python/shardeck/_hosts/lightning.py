"""Taking the topology of Lightning's Trainer and Fabric, and noticing their wrappers."""

from typing import Any

from shardeck._hosts import callers
from shardeck._torch.topology import Topology

TRAINER_LOOPS = ("lightning.pytorch.loops", "pytorch_lightning.loops")
_FABRIC = ("lightning.fabric", "lightning_fabric")


def share_topology(topology: Topology) -> None:
    """Gives a sampler the data-parallel topology of the Trainer that is running it."""
    for frame in callers(*TRAINER_LOOPS):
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


def refuse_varying_length() -> None:
    """Raises if a Trainer is about to take this epoch's length for that of another."""
    if any(frame.f_code.co_name == "setup_data" for frame in callers(*TRAINER_LOOPS)):
        raise ValueError(
            "Lightning counts batches before it sets the epoch, but the number of shuffled token "
            "batches varies by epoch: pass steps_per_epoch to TokenBatchSampler, or for "
            "evaluation give its sampler shuffle=False"
        )
