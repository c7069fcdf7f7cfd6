"""The recipe that the tests run under torchtitan, and its rows."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from support.pages import blocks_of
from support.processes import ROOT

import shardeck

KEYS = ("input_ids", "targets", "position_ids")
#: Each stage's length, tokens in an update, and last step.
MAIN, LONG = (32, 128, 2), (64, 128, 5)


def plan(main=(), long=(), **changes):
    first = {"name": "main", "tokens": 256, "seq_len": 32, "weights": {"web": 1}}
    second = {"name": "long", "tokens": 384, "seq_len": 64, "weights": {"web": 1, "chat": 1}}
    return {
        "seed": 3,
        "validation": "10%",
        "sources": {"web": {"path": "web"}, "chat": {"path": "chat", "packing": "whole"}},
        "stages": [
            {"batch_tokens": 128, **first, **dict(main)},
            {"batch_tokens": 128, **second, **dict(long)},
        ],
    } | changes


def write():
    random = np.random.default_rng(0)
    for name in plan()["sources"]:
        documents = [random.integers(1, 256, length) for length in random.integers(10, 30, 200)]
        shardeck.Corpus.write(name, documents, "uint16")
    Path("recipe.yaml").write_text(json.dumps(plan()))


def as_on_the_page(config, seq_len, batch_tokens, steps):
    names = {"config": SimpleNamespace()}
    for _, code in blocks_of(ROOT / "docs/torchtitan.md"):
        exec(code, names)
    names["follow_recipe"](config, seq_len, batch_tokens, steps, total_steps=LONG[-1])
    return config


def rows_of(batches):
    columns = ([batch[key].tolist() for key in KEYS] for batch in batches)
    return [list(row) for each in columns for row in zip(*each, strict=True)]


def updates(recipe, state=None):
    """Each step's rows, by the stages' own loaders."""
    by_step = {}
    while stage := next(iter(recipe.stages(state)), None):
        loader = stage.loader(None)
        for batch in loader:
            by_step[loader.update + 1] = rows_of([batch])
        state = loader.state_dict()
    return by_step
