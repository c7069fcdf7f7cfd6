"""Each `check_*` in `on_ranks/` as a test. A module's checks share one launch a world size."""

from functools import cache

import pytest
import torch
from support.checks import assert_passed, checks_in, run_checks
from support.processes import ROOT, TESTS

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
        yield from ((name, check) for check in checks_in(TESTS / f"on_ranks/{module}.py"))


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
        return run_checks(size, [module, *arguments], folder, **extra)

    return run


@pytest.mark.parametrize(("name", "check"), list(checks()))
def test_check(outcomes, name, check):
    assert_passed(check, *outcomes(name))
