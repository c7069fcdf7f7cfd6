"""Each `check_*` in this folder as a test. A module's checks share one pair of processes."""

import json
import os
import re
from functools import cache

import pytest
from support.processes import ROOT, TESTS, job, logs, wait

pytestmark = pytest.mark.slow

# module: the folder under build/ that holds its libraries
JOBS = dict.fromkeys(("trainers", "loops", "deepspeed_runs", "deepspeed_trainer"), "hosts")
JOBS["deepspeed_helper"] = "hosts"
JOBS["old_transformers"] = "old-transformers"
# TRL reports each trainer that is built, and model cards look datasets up, unless told not to.
SETTINGS = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu"}


def checks():
    for module in JOBS:
        source = (TESTS / f"hosts/{module}.py").read_text()
        names = re.findall(r"^def (check_\w+)", source, re.M)
        yield from ((module, name) for name in names if os.getenv("ONLY", "") in name)


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    @cache
    def run(module):
        libraries, folder = ROOT / "build" / JOBS[module], tmp_path_factory.mktemp(module)
        assert libraries.exists(), "`make hosts` installs the libraries"
        caches = dict.fromkeys(("HF_HOME", "TRITON_CACHE_DIR"), str(folder))
        command = ["-m", "on_ranks", f"hosts.{module}"]
        with job(2, command, folder, path=str(libraries), **SETTINGS, **caches) as ranks:
            wait(ranks)
        files = [folder / f"outcomes{rank}.jsonl" for rank in range(2)]
        lines = [file.read_text().splitlines() if file.exists() else [] for file in files]
        return [dict(map(json.loads, rank)) for rank in lines], logs(folder)

    return run


@pytest.mark.parametrize(("module", "check"), list(checks()))
def test_check(outcomes, module, check):
    ranks, log = outcomes(module)
    failures = [
        f"rank {rank}: {found[check]}" for rank, found in enumerate(ranks) if found.get(check)
    ]
    if failures or not all(check in found for found in ranks):
        pytest.fail("\n".join(failures) or f"did not finish:\n{log}", pytrace=False)
