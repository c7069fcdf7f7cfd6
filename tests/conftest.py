import gc
import os

import pytest
from hypothesis import settings
from support import loopback
from support import store as stores

gc.set_threshold(100_000)  # as in support/startup
loopback.confine()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def store():
    """A real S3 server behind a proxy. Each test finds the proxy with no faults and no counts."""
    if not stores.SERVER.exists():
        (pytest.fail if os.getenv("REQUIRE_S3_SERVER") else pytest.skip)(stores.MISSING)
    with stores.running_store() as running:
        yield running


@pytest.fixture(autouse=True)
def _mended_proxy(request):
    if "store" not in request.fixturenames:
        yield
        return
    proxy = request.getfixturevalue("store").proxy
    proxy.reset_counts()
    with proxy.faults():
        yield
