"""Recognising a checkpoint that another loader made."""

from collections.abc import Mapping

from torchtitan.components.checkpointer import DATALOADER

from shardeck._implicit import callers


def is_loading_foreign_checkpoint() -> bool:
    """`dcp.load` asks for a state to fill, and fails on a missing key before the loader sees any.

    So only while it asks is there a chance to say what is wrong.
    """
    for frame in callers("torch.distributed.checkpoint.state_dict_loader", depth=1):
        saved = frame.f_locals["storage_reader"].read_metadata().state_dict_metadata
        has_loader = any(key.startswith(f"{DATALOADER}.") for key in saved)
        return has_loader and f"{DATALOADER}.order" not in saved
    return False


def is_foreign(state: object) -> bool:
    """Whether it is the state of torchtitan's own loader, or the empty one that stands for it."""
    return isinstance(state, Mapping) and (not state or "dp_world_size" in state)
