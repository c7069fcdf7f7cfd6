"""What plain `prepare` and the helper look up in accelerate."""

import sys
from functools import cache
from typing import Any

from torch.utils.data import BatchSampler

from shardeck._implicit.host import Hosted
from shardeck._implicit.stack import caller, callers, version_of

HELPER = "shardeck.integrations.accelerate.prepare(accelerator, loader)"


def refusal(problem: str) -> ValueError:
    return ValueError(f"{problem}. Use {HELPER} instead of accelerator.prepare(loader)")


def unexpected(detail: str) -> RuntimeError:
    return RuntimeError(
        f"{version_of('accelerate')} does not wrap this sampler as shardeck expects ({detail}), "
        f"so the data could be wrong. Use {HELPER}"
    )


def kind_of(link: object) -> str | None:
    """The name of `link`'s class, if that is accelerate's or derives from one of its."""
    ours = (cls for cls in type(link).__mro__ if cls.__module__.startswith("accelerate."))
    return type(link).__name__ if next(ours, None) else None


def links_of(owner: object, depth: int = 8) -> list[Any]:
    """The objects from `owner` down to a shardeck sampler, or nothing if there is no chain."""
    for name in ("batch_sampler", "sampler") if depth and owner is not None else ():
        if rest := links_of(getattr(owner, name, None), depth - 1):
            return [owner, *rest]
    return [owner] if isinstance(owner, Hosted) else []


@cache
def check_slicing(shard_class: Any) -> None:
    """Tries the class on a known input, since any other slicing would lose data in silence."""
    batches = BatchSampler(range(9), 2, False)
    shards = [shard_class(batches, 2, 0, split, False) for split in (False, True)]
    kept = [list(shard) for shard in shards if shard.batch_sampler is batches]
    if kept != [[[0, 1], [4, 5], [8]], [[0], [2], [4], [6], [8]]]:
        raise unexpected(f"BatchSamplerShard kept {kept}")


def accelerator_calling() -> Any:
    return next((f.f_locals.get("self") for f in callers("accelerate.accelerator")), None)


def is_accelerate_asking() -> bool:
    return any(callers("accelerate", depth=1))


def is_skipping_batches() -> bool:
    """Whether `skip_first_batches` is reading a loader's attributes, in order to replace it."""
    return caller("skip_first_batches", "accelerate", depth=3) is not None


def uses_ulysses(accelerator: Any) -> bool:
    config = accelerator.parallelism_config
    return bool(getattr(config, "sp_enabled", False) and config.sp_backend == "deepspeed")


def meshes() -> list[Any]:
    """The Accelerator's device meshes: its own, and the one that DeepSpeed's AutoTP makes."""
    # Making an AcceleratorState, the public way in, could initialise it.
    state = sys.modules["accelerate"].state.AcceleratorState._shared_state  # noqa: SLF001
    found = (state.get("device_mesh"), state.get("ds_device_mesh"))
    return [mesh for mesh in found if mesh is not None]
