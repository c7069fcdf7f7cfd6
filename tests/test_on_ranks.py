"""Each `check_*` as a test. There is one launch for each framework and number of processes."""

from functools import cache

import pytest
import torch
from support.launches import assert_passed, checks_of, run_checks
from support.processes import ROOT

pytestmark = pytest.mark.slow


def within(package, modules):
    return [f"{package}.{module}" for module in modules.split()]


# name: (processes, modules)
LAUNCHES = {
    "torch-2": (2, within("torch_api", "collectives checkpoints agreement")),
    "torch-3": (3, within("torch_api", "collectives agreement")),
    "forked-2": (2, within("torch_api", "forked_workers")),
    "accelerate-1": (1, within("hosts.accelerate", "resumes plain")),
    "accelerate-2": (2, within("hosts.accelerate", "resumes plain helper")),
    "accelerate-3": (3, within("hosts.accelerate", "plain helper")),
    "oldest-accelerate": (2, within("hosts.accelerate", "resumes plain helper")),
    "transformers-2": (2, within("hosts.transformers", "trainer evaluation runs subclasses")),
    "transformers-3": (3, within("hosts.transformers", "trainer evaluation")),
    "lightning-1": (1, within("hosts.lightning", "resumes")),
    "lightning-2": (2, within("hosts.lightning", "runs")),
    "lightning-3": (3, within("hosts.lightning", "runs")),
    "together-2": (2, within("hosts.together", "updates laps_and_seeds grouped")),
    "together-4": (4, within("hosts.together", "meshes")),
    "cuda-gloo": (2, within("torch_api", "on_gpu")),
    "cuda-nccl": (max(min(torch.cuda.device_count(), 2), 1), within("torch_api", "on_gpu")),
}


def settings_for(launch):
    if launch.startswith("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return {"backend": launch.removeprefix("cuda-"), "CUDA_VISIBLE_DEVICES": "0,1"}
    if launch.startswith("oldest"):
        if not (library := ROOT / "build" / launch).exists():
            pytest.skip(f"`make test` installs {launch}")
        return {"path": str(library)}
    return {}


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    @cache
    def run(launch):
        folder = tmp_path_factory.mktemp(launch)
        return run_checks(*LAUNCHES[launch], folder, **settings_for(launch))

    return run


@pytest.mark.parametrize(("launch", "check"), checks_of(LAUNCHES))
def test_check(outcomes, launch, check):
    assert_passed(check, *outcomes(launch))
