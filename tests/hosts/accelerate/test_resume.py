"""`save_state` and `load_state`, from two processes to three, and from those to one."""

import json

import pytest
from support.processes import run_job
from support.streams import SAMPLERS, by_step, chunks, global_order

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
from itertools import islice
from accelerate import Accelerator
from support.streams import SAMPLERS, SIZE
from shardeck import DataLoader
from shardeck.integrations.accelerate import prepare

size, steps, workers = map(int, sys.argv[1:])
accelerator, loaders = Accelerator(cpu=True), {}
for kind, make in SAMPLERS.items():
    loader = DataLoader(range(SIZE), size, sampler=make(), num_workers=workers)
    loaders[kind] = accelerator.prepare(prepare(accelerator, loader))
    loaders[kind].set_epoch(1)
prepare(accelerator, DataLoader(range(5)), checkpoint=False)
if accelerator.num_processes != 2:
    accelerator.load_state("checkpoint")
seen = {kind: [b.tolist() for b in islice(loader, steps)] for kind, loader in loaders.items()}
accelerator.wait_for_everyone()
accelerator.save_state("checkpoint")
if accelerator.num_processes == 1:
    seen |= {f"next {kind}": [b.tolist() for b in loader] for kind, loader in loaders.items()}
with open(f"seen{accelerator.process_index}.json", "w") as file:
    json.dump(seen, file)
accelerator.wait_for_everyone()
accelerator.end_training()
"""


def test_a_run_goes_on_exactly_with_other_numbers_of_processes(tmp_path):
    def run(processes, size, steps, workers):
        run_job(processes, ["-c", SCRIPT, size, steps, workers], tmp_path)
        ranks = [json.loads((tmp_path / f"seen{r}.json").read_text()) for r in range(processes)]
        return {kind: by_step(rank[kind] for rank in ranks) for kind in ranks[0]}

    two, three, one = run(2, 4, 2, 1), run(3, 3, 2, 0), run(1, 5, 99, 0)
    for kind in SAMPLERS:
        order = global_order(kind, 1)
        assert two[kind] == chunks(order[:16], 8), kind
        assert three[kind] == chunks(order[16:34], 9), kind
        assert one[kind] == chunks(order[34:], 5), kind
        assert one[f"next {kind}"] == chunks(global_order(kind, 2), 5), kind
