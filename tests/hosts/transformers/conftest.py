import gc
import sys

import pytest


def pytest_ignore_collect(config):
    """`make quick` wants none of these, and some import transformers as they are collected."""
    return True if config.getoption("markexpr") == "not slow" else None


@pytest.fixture(autouse=True)
def trainers_in_this_process():
    # Each `train` collects garbage. Over all that is imported, that takes longer than its step.
    gc.freeze()
    yield
    gc.unfreeze()
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
