"""Each `check_*` in this folder as a test. A module's checks share one pair of processes."""

from functools import cache

import pytest
from support.checks import assert_passed, checks_in, run_checks
from support.processes import ROOT, TESTS

pytestmark = pytest.mark.slow

# module: the folder under build/ that holds its libraries
JOBS = {
    **dict.fromkeys(("trainers", "loops"), "hosts"),
    **dict.fromkeys(("deepspeed_runs", "deepspeed_trainer", "deepspeed_helper"), "hosts"),
    "old_transformers": "old-transformers",
}
# TRL reports each trainer that is built, and model cards look datasets up, unless told not to.
SETTINGS = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu"}


def checks():
    for module in JOBS:
        yield from ((module, check) for check in checks_in(TESTS / f"hosts/{module}.py"))


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    @cache
    def run(module):
        libraries, folder = ROOT / "build" / JOBS[module], tmp_path_factory.mktemp(module)
        assert libraries.exists(), "`make hosts` installs the libraries"
        caches = dict.fromkeys(("HF_HOME", "TRITON_CACHE_DIR"), str(folder))
        return run_checks(2, [f"hosts.{module}"], folder, path=str(libraries), **SETTINGS, **caches)

    return run


@pytest.mark.parametrize(("module", "check"), list(checks()))
def test_check(outcomes, module, check):
    assert_passed(check, *outcomes(module))
