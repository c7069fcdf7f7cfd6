"""Runs each `check_*` of a module on this rank, and records how it went as it goes."""

import importlib
import json
import multiprocessing
import os
import sys
import traceback
import warnings
from datetime import timedelta

import torch.distributed as dist


def main(module_name, backend="gloo"):
    module = importlib.import_module(
        module_name if "." in module_name else f"on_ranks.{module_name}"
    )
    multiprocessing.set_forkserver_preload([module.__name__])  # or each worker would import it
    dist.init_process_group(backend, timeout=timedelta(seconds=90))
    for name, check in vars(module).items():
        if not name.startswith("check_") or os.getenv("ONLY", "") not in name:
            continue
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "shardeck")
            try:
                check()
                failure = None
            except BaseException:
                failure = traceback.format_exc()
        with open(f"outcomes{dist.get_rank()}.jsonl", "a") as outcomes:
            print(json.dumps([name, failure]), file=outcomes)
        # A store, unlike a collective, cannot pair up with one that a failed check left open.
        store = dist.distributed_c10d._get_default_store()
        store.set(f"{name}/{dist.get_rank()}", "done")
        store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])
    dist.barrier()
    dist.destroy_process_group()


main(*sys.argv[1:])
