import json
import subprocess
import sys

import pytest
from support import golden
from support.processes import TESTS, environment

RELEASED = json.loads((TESTS / "fixtures/golden.json").read_text())


def test_the_orders_are_the_released_ones():
    assert golden.pinned() == RELEASED


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["scalar", "portable", "avx2", "avx512"])
def test_every_back_end_gives_the_released_orders(backend):
    code = "import runpy, shardeck; print(shardeck.backend()); "
    code += "runpy.run_module('support.golden', run_name='__main__')"
    env = environment(SHARDECK_BACKEND=backend)
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    if backend.startswith("avx") and "no back end" in done.stderr:
        pytest.skip(f"this CPU has no {backend}")
    assert done.returncode == 0, done.stderr
    used, vectors = done.stdout.split("\n", 1)
    assert used == backend
    assert json.loads(vectors) == RELEASED
