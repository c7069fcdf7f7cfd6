import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each `train` collects garbage. Over all that is imported, that takes longer than its step."""
    gc.freeze()
    yield
    gc.unfreeze()
