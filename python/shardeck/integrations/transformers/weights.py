"""Keeps the processes' weights equal when `evaluate` comes before `train`."""

from typing import Any

from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

_JOINING = (DistributedDataParallel, FullyShardedDataParallel, FSDPModule)
_MARK = "_is_accelerate_prepared"


def undo_preparation_for_evaluation(trainer: Any) -> None:
    """accelerate prepares a model only once, and for evaluation it joins no gradients."""
    wrapped = trainer.model_wrapped
    if trainer.accelerator.num_processes == 1 or trainer.is_deepspeed_enabled:
        return
    if getattr(wrapped, _MARK, False) and not any(
        isinstance(m, _JOINING) for m in wrapped.modules()
    ):
        # A wrapper, as of PEFT or torch.compile, shows the mark of the model inside it.
        for module in (*wrapped.modules(), *trainer.model.modules()):
            vars(module).pop(_MARK, None)
        trainer.model_wrapped = trainer.model
