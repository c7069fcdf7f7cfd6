"""Processes that were launched together, and have no process group yet."""

import json

import pytest
from support.processes import free_port, python
from support.streams import by_step, chunks

from shardeck import DistributedSampler, Permutation


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "3"},
        {"OMPI_COMM_WORLD_SIZE": "4"},
        {"PMI_SIZE": "4"},
        {"MV2_COMM_WORLD_SIZE": "4"},
        {"JSM_NAMESPACE_SIZE": "4"},
        {"FLUX_JOB_SIZE": "4"},
        {"HOROVOD_SIZE": "4"},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_a_task_that_reads_everything_is_refused(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=f"{next(iter(variables))} is 4 .*num_replicas=1"):
        len(DistributedSampler(12))
    assert len(list(DistributedSampler(12, num_replicas=1))) == 12


@pytest.mark.filterwarnings("error")
def test_a_batch_script_or_a_chosen_topology_runs(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert len(DistributedSampler(12)) == 12
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert (len(DistributedSampler(12, 1)), len(DistributedSampler(12, 4, 1))) == (12, 3)


@pytest.mark.slow
def test_the_advice_under_torchrun_suits_lightning(monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(RuntimeError, match=r"under Lightning, wait until setup\(\)"):
        len(DistributedSampler(12))


SCRIPT = """
import json, torch
from hosts.lightning.parts import QUIET, Recorder, lightning
from shardeck import DataLoader

loader, model = DataLoader(range(24), 3, shuffle=True), Recorder()
before = len(loader), next(iter(loader)).tolist()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **QUIET)
trainer.fit(model, loader)
with open(f"rank{trainer.global_rank}.json", "w") as file:
    json.dump([before, len(loader), model.trained], file)
trainer.strategy.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_loader_may_be_used_before_lightning_launches_its_processes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    python("script.py", cwd=tmp_path, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    before, after, trained = zip(*ranks, strict=True)
    order = list(Permutation(24))
    assert before == ([8, order[:3]],) * 2  # the whole epoch, as with torch's loader
    assert after == (4, 4)
    assert by_step(trained) == chunks(order, 6)
