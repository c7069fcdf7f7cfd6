"""What plain `prepare` and the helper rely on in accelerate, checked once each."""

import sys
from functools import cache
from typing import Any

from torch.utils.data import BatchSampler

from shardeck._base.checks import warn
from shardeck._hosts.internals import difference, is_at_least, version_of

HELPER = "shardeck.integrations.accelerate.prepare(accelerator, loader)"

_WRAPPERS = {
    "data_loader:prepare_data_loader": (
        "sampler num_processes BatchSamplerShard IterableDatasetShard DataLoaderShard "
        "DataLoaderDispatcher"
    ),
    "data_loader:skip_first_batches": "SkipBatchSampler",
    "data_loader:BatchSamplerShard.__init__": "batch_sampler",
    "data_loader:SkipBatchSampler.__init__": "batch_sampler skip_batches",
    "data_loader:IterableDatasetShard.__init__": "dataset",
    "data_loader:DataLoaderShard.__iter__": "set_epoch iteration",
    "data_loader:DataLoaderDispatcher.__iter__": "set_epoch iteration",
    "data_loader:DataLoaderAdapter.__init__": "use_stateful_dataloader",
    "data_loader:DataLoaderStateMixin.begin": "remainder",
}
_MESHES = {
    "data_loader:prepare_data_loader": "torch_device_mesh",
    "accelerator:Accelerator.torch_device_mesh": "device_mesh",
    "accelerator:Accelerator._prepare_device_mesh": "ds_device_mesh",
}
_ACCELERATOR = {
    "accelerator:Accelerator.prepare_data_loader": "_is_accelerate_prepared _dataloaders",
    "state:GradientState.end_of_dataloader": "active_dataloader end_of_dataloader",
    "state:GradientState.remainder": "active_dataloader remainder",
    "state:GradientState._add_dataloader": "",
    "state:GradientState._remove_dataloader": "",
    "data_loader:skip_first_batches": "sampler",
}
_NO_HELPER = (
    "Install accelerate 1.16; or leave the loader unprepared, give it to "
    "accelerator.register_for_checkpointing, and move its batches to the device yourself"
)


def unexpected(detail: str) -> RuntimeError:
    return RuntimeError(
        f"{version_of('accelerate')} does not wrap this sampler as shardeck expects ({detail}), "
        f"so the data could be sharded twice. Use {HELPER}"
    )


def _mesh_difference() -> str | None:
    return difference("accelerate", _MESHES) if is_at_least("accelerate", 1, 10) else None


@cache
def check_wrappers() -> None:
    if problem := difference("accelerate", _WRAPPERS) or _mesh_difference():
        raise unexpected(problem)


@cache
def check_slicing(shard_class: Any) -> None:
    """Tries the class on a known input, since plain `prepare` rests on how it slices."""
    batches = BatchSampler(range(9), 2, False)
    try:
        kept = [list(shard_class(batches, 2, 0, split, False)) for split in (False, True)]
    except Exception as error:
        raise unexpected(f"BatchSamplerShard raised {error!r}") from error
    if kept != [[[0, 1], [4, 5], [8]], [[0], [2], [4], [6], [8]]]:
        raise unexpected(f"BatchSamplerShard kept {kept}")


@cache
def check_accelerator() -> None:
    """For the helper, which uses none of the wrappers."""
    message = f"{version_of('accelerate')} is not as shardeck's helper expects"
    if problem := difference("accelerate", _ACCELERATOR):
        raise RuntimeError(f"{message} ({problem}). {_NO_HELPER}")
    if problem := _mesh_difference():
        warn(f"{message} ({problem}): with a device mesh, prepare the model before the loader")


def uses_ulysses(accelerator: Any) -> bool:
    config = getattr(accelerator, "parallelism_config", None)
    return config is not None and config.sp_backend == "deepspeed" and config.sp_enabled


def meshes() -> list[Any]:
    """The Accelerator's device meshes: its own, and the one that DeepSpeed's AutoTP makes."""
    # Making an AcceleratorState, the public way in, could initialise it.
    state = getattr(sys.modules["accelerate"].state.AcceleratorState, "_shared_state", {})
    found = (state.get("device_mesh"), state.get("ds_device_mesh"))
    return [mesh for mesh in found if mesh is not None]
