"""Runs each `check_*` of some modules on this rank, and records how it went as it goes."""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
import torch.distributed.nn  # noqa: F401 (if first imported under a process group, it keeps it)

# Imported once for all of a rank's workers, if the checks use them.
WORKERS_NEED = [
    "shardeck._torch.loader.loader",
    "transformers.data.data_collator",
    "transformers.trainer_utils",
]


def failure_of(check):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shardeck")
        try:
            check()
        except BaseException:
            return traceback.format_exc()
    return None


def main(backend, *names):
    modules, home = list(map(importlib.import_module, names)), Path.cwd()
    multiprocessing.set_forkserver_preload([name for name in WORKERS_NEED if name in sys.modules])
    dist.init_process_group(backend, timeout=timedelta(seconds=90))
    for module in modules:
        (home / module.__name__).mkdir(exist_ok=True)
        os.chdir(home / module.__name__)  # so that no module finds another's checkpoints
        for name, check in vars(module).items():
            key = f"{module.__name__}.{name}"
            if not name.startswith("check_") or os.getenv("ONLY", "") not in key:
                continue
            # Each `Trainer.train` collects garbage, which would walk all that has been imported.
            gc.collect()
            gc.freeze()
            outcome = json.dumps([key, failure_of(check)])
            with open(home / f"outcomes{dist.get_rank()}.jsonl", "a") as outcomes:
                print(outcome, file=outcomes)
            # A store, unlike a collective, cannot pair up with one that a failed check left open.
            store = dist.distributed_c10d._get_default_store()
            store.set(f"{key}/{dist.get_rank()}", "done")
            store.wait([f"{key}/{rank}" for rank in range(dist.get_world_size())])
    dist.barrier()
    # gloo's threads end only with their group, which the checks' models and meshes still hold.
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
    gc.unfreeze()
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
