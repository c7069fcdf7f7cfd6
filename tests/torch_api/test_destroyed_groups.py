import sys

import pytest
from support.processes import run_job


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads through /proc")
def test_no_gloo_thread_outlives_destroy_process_group(tmp_path):
    assert "all passed" in run_job(2, ["-m", "torch_api.destroyed_groups"], tmp_path)
