"""What train_ddp.py and pretrain.py share. None of it is about data."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# An optimizer would import this later, and its default arguments would then keep the process group
# alive for ever. gloo's threads end only with their group, and can abort Python's exit.
import torch.distributed.nn


def start_process_group() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def save(path: Path, parts: dict[str, Any]) -> None:
    """A kill leaves either the old checkpoint or the new one, never half of one."""
    if dist.get_rank() == 0:
        unfinished = path.with_name(path.name + ".partial")
        with unfinished.open("wb") as file:
            torch.save({name: part.state_dict() for name, part in parts.items()}, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
