"""Each `check_*` in this folder as a test. Checks that can share two processes do."""

from functools import cache

import pytest
from support.launches import assert_passed, checks_of, run_checks
from support.processes import ROOT

pytestmark = pytest.mark.slow

# name: (the folder under build/ that holds its libraries, modules)
LAUNCHES = {
    name: (libraries, [f"{__package__}.{module}" for module in modules.split()])
    for name, libraries, modules in (
        ("libraries", "hosts", "loops trainers sft_sequences"),
        ("deepspeed", "hosts", "deepspeed_runs deepspeed_trainer deepspeed_helper"),
    )
}
# TRL reports each trainer that is built, and model cards look datasets up, unless told not to.
SETTINGS = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu"}


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    @cache
    def run(launch):
        libraries, modules = LAUNCHES[launch]
        path, folder = ROOT / "build" / libraries, tmp_path_factory.mktemp(launch)
        assert path.exists(), "`make hosts` installs the libraries"
        caches = dict.fromkeys(("HF_HOME", "TRITON_CACHE_DIR"), str(folder))
        return run_checks(2, modules, folder, path=str(path), **SETTINGS, **caches)

    return run


@pytest.mark.parametrize(("launch", "check"), checks_of(LAUNCHES))
def test_check(outcomes, launch, check):
    assert_passed(check, *outcomes(launch))
