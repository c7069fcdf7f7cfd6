"""A launcher's store may outlive its processes, and all that they wrote in it."""

import json
from datetime import timedelta

import pytest
import torch.distributed as dist
from support.processes import run_job
from support.streams import flatten

from shardeck import Permutation

SCRIPT = """
import json, os, pathlib, sys
from itertools import islice
import torch.distributed as dist
import shardeck

# gloo's own keys must be new at each launch, but shardeck gets the store as the last one left it.
dist.init_process_group("gloo")
lasting = dist.TCPStore("127.0.0.1", int(os.environ["LASTING_PORT"]))
dist.distributed_c10d._get_default_store = lambda: lasting
rank, saved = dist.get_rank(), pathlib.Path("state.json")
loader = shardeck.DataLoader(range(60), 2, shuffle=True)
if saved.exists():
    loader.load_state_dict(json.loads(saved.read_text()))
dist.barrier()
if str(rank) != os.environ.get("DIES_EARLY"):
    batches = [batch.tolist() for batch in islice(loader, 2)]
    pathlib.Path(f"batches{rank}.json").write_text(json.dumps(batches))
    if rank == 0:
        saved.write_text(json.dumps(loader.state_dict()))
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_what_earlier_launches_wrote_refuses_nobody(tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60))
    (tmp_path / "script.py").write_text(SCRIPT)
    position, keys = 0, store.num_keys()
    # A change of members does not count as a restart. A failure does.
    for size, restarts, dies_early in ((2, 0, ""), (3, 0, ""), (2, 0, "1"), (2, 1, "")):
        settings = {"TORCHELASTIC_RESTART_COUNT": str(restarts), "DIES_EARLY": dies_early}
        run_job(size, ["script.py"], tmp_path, LASTING_PORT=str(store.port), **settings)
        assert keys < (keys := store.num_keys())
        if not dies_early:
            shares = (json.loads((tmp_path / f"batches{r}.json").read_text()) for r in range(size))
            read = flatten(flatten(zip(*shares, strict=True)))
            assert read == Permutation(60)[position : position + 4 * size].tolist()
        position += 4 * size
