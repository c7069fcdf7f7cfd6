"""Half a minute of the soak test."""

import pytest
from support.mount import NoFuse, slow_mount
from support.processes import python


@pytest.mark.slow
@pytest.mark.usefixtures("store")  # It starts a server of its own, and is skipped where this is.
def test_every_fault_at_once(tmp_path):
    try:
        with slow_mount(tmp_path):
            pass
    except NoFuse as error:
        pytest.skip(str(error))
    assert "batches were right" in python("-m", "storage.soak", "--minutes", 0.5)
