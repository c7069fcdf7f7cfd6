"""transformers 5.5, whose Trainer skips batches before it chooses the epoch."""

# ruff: noqa: E402
import sys

sys.modules["kernels"] = None  # An optional package, whose later versions 5.5 cannot import.

import pytest
import transformers
from support.ranks import assert_stream, steps_of
from support.streams import global_order

import shardeck
from hosts.transformers.parts import train


def check_an_unprepared_loader_resumes_in_its_epoch():
    class Unprepared(transformers.Trainer):
        def get_train_dataloader(self):
            return shardeck.DataLoader(self.train_dataset, 4, shuffle=True)

    assert transformers.__version__.startswith("5.5.")
    # It cannot load an optimizer's state on several CPU processes.
    options = {"save_strategy": "steps", "save_steps": 9, "save_only_model": True}
    whole = train(Unprepared, **options)
    for epoch in range(3):
        assert_stream(steps_of(whole[7 * epoch :][:7]), global_order("shuffle", epoch), 8)
    assert train(Unprepared, "run/checkpoint-9", **options) == whole[9:]


def check_our_trainer_names_the_version():
    with pytest.raises(TypeError, match=r"transformers 5\.5\..*get_resumed_dataloader"):
        train()
