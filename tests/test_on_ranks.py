"""Each `check_*` in `on_ranks/` as a test. A module's checks share one launch a world size."""

import json
import re
from functools import cache

import pytest
import torch
from support.processes import ROOT, TESTS, job, logs, wait

pytestmark = pytest.mark.slow

# name: (module, processes)
JOBS = {
    **{
        f"{module}-{size}": (module, size)
        for module in (
            "collectives",
            "plain_prepare",
            "prepare_helper",
            "hf_trainer",
            "hf_evaluation",
            "lightning_runs",
        )
        for size in (2, 3)
    },
    "hosted_updates-2": ("hosted_updates", 2),
    "hosted_draws-2": ("hosted_draws", 2),
    "grouped-2": ("grouped", 2),
    "hf_runs-2": ("hf_runs", 2),
    "hf_subclasses-2": ("hf_subclasses", 2),
    "plain_prepare-1": ("plain_prepare", 1),
    "lightning_resumes-1": ("lightning_resumes", 1),
    "meshes-4": ("meshes", 4),
    "oldest_accelerate-plain": ("plain_prepare", 2),
    "oldest_accelerate-helper": ("prepare_helper", 2),
    "oldest_lightning-resumes": ("lightning_resumes", 1),
    "cuda-gloo": ("on_gpu", 2),
    "cuda-nccl": ("on_gpu", max(min(torch.cuda.device_count(), 2), 1)),
}


def checks():
    for name, (module, _) in JOBS.items():
        source = (TESTS / f"on_ranks/{module}.py").read_text()
        yield from ((name, check) for check in re.findall(r"^def (check_\w+)", source, re.M))


def settings_for(name):
    if name.startswith("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return [name.removeprefix("cuda-")], {"CUDA_VISIBLE_DEVICES": "0,1"}
    if name.startswith("oldest"):
        library = ROOT / "build" / name.partition("-")[0].replace("_", "-")
        if not library.exists():
            pytest.skip(f"`make test` installs {library.name}")
        return [], {"path": str(library)}
    return [], {}


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    @cache
    def run(name):
        (module, size), folder = JOBS[name], tmp_path_factory.mktemp(name)
        arguments, extra = settings_for(name)
        with job(size, ["-m", "on_ranks", module, *arguments], folder, **extra) as ranks:
            wait(ranks)
        files = [folder / f"outcomes{rank}.jsonl" for rank in range(size)]
        lines = [file.read_text().splitlines() if file.exists() else [] for file in files]
        return [dict(map(json.loads, rank)) for rank in lines], logs(folder)

    return run


@pytest.mark.parametrize(("name", "check"), list(checks()))
def test_check(outcomes, name, check):
    ranks, log = outcomes(name)
    failures = [
        f"rank {rank}: {found[check]}" for rank, found in enumerate(ranks) if found.get(check)
    ]
    if failures or not all(check in found for found in ranks):
        pytest.fail("\n".join(failures) or f"did not finish:\n{log}", pytrace=False)
