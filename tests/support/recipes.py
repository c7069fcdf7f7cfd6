"""Recipes over corpora in which every token is unique, and what their batches really hold."""

import json
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

import shardeck
from support import corpora

#: A source's tokens are its number times this, plus 1, 2, 3 and so on. Padding is 0.
SPAN = 2**24
NUMBERS = {"web": 0, "code": 1, "chat": 2, "wiki": 3, "new": 4}


def write(folder, name, file, documents, longest=40, shortest=2):
    """Each file has a range of its own, of 2**22 tokens."""
    random = np.random.default_rng([NUMBERS[name], file])
    lengths = random.integers(shortest, longest, documents, endpoint=True)
    prefix = folder / name / f"part_{file}"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    first = NUMBERS[name] * SPAN + file * 2**22 + 1
    np.arange(first, first + lengths.sum(), dtype="int32").tofile(f"{prefix}.bin")
    corpora.megatron_index(prefix, lengths, "int32")


def small(folder):
    """Three stages of 24, 8 and 8 updates. It lowers code, and packs chat at two lengths."""
    for name, files, documents in (("web", 2, 200), ("code", 1, 60), ("wiki", 1, 100)):
        for file in range(files):
            write(folder, name, file, documents)
    write(folder, "chat", 0, 100, longest=16)
    return {
        "seed": 3,
        "validation": "5%",
        "sources": {
            "web": {"path": str(folder / "web")},
            "code": {"path": str(folder / "code"), "max_laps": 1.5},
            "chat": {"path": str(folder / "chat"), "packing": "whole"},
            "wiki": {"path": str(folder / "wiki"), "shuffle": "cuts"},
        },
        "stages": [
            stage("main", 5120, 16, {0: 128, 1024: 256}, web=5, code=4, chat=1),
            stage("anneal", 2048, 16, 256, web=1, wiki=1),
            stage("long", 2048, 32, 256, web=1, code=1, chat=1),
        ],
    }


def stage(name, tokens, seq_len, batch_tokens, **weights):
    return {"name": name, "tokens": tokens, "seq_len": seq_len} | {
        "batch_tokens": batch_tokens,
        "weights": weights,
    }


def saved(recipe, path):
    path.write_text(json.dumps(recipe))  # JSON is YAML
    return path


class Update(NamedTuple):
    stage: str
    number: int
    sources: list
    inputs: torch.Tensor
    targets: torch.Tensor
    #: After it.
    state: dict

    def __eq__(self, other):
        return self[:3] == other[:3] and all(map(torch.equal, self[3:5], other[3:5]))


def updates(recipe, state=None, ranks=1, batch_size=None, scale=1, until=None):
    """All ranks' rows of each update, in order. Each rank goes through the stages by itself."""
    recipes = [shardeck.Recipe(recipe, scale) for _ in range(ranks)]
    found = []
    for stages in zip(*(each.stages(state) for each in recipes), strict=True):
        loaders = [s.loader(batch_size, num_replicas=ranks, rank=r) for r, s in enumerate(stages)]
        rows, first = [], loaders[0]
        for batches in zip(*loaders, strict=True):
            rows += batches
            if first.ends_update:
                joined = {key: torch.cat([each[key] for each in rows]) for key in rows[0]}
                sources = [stages[0].sources[number] for number in joined["source"]]
                after = json.loads(json.dumps(first.state_dict()))
                tensors = joined["input_ids"], joined["targets"]
                found.append(Update(stages[0].name, first.update, sources, *tensors, after))
                rows = []
                if first.update + 1 == until:
                    return found
    return found


def inputs_of(run, name):
    """A source's real input tokens, in the order in which they came."""
    tokens = np.concatenate([update.inputs.numpy().ravel() for update in run])
    return tokens[(tokens > 0) & (tokens // SPAN == NUMBERS[name])]


def targets_of(run, name):
    tokens = np.concatenate([update.targets.numpy().ravel() for update in run])
    return tokens[(tokens > 0) & (tokens // SPAN == NUMBERS[name])]


def repeats(tokens):
    """How many tokens came once, twice and so on."""
    return Counter(np.unique(tokens, return_counts=True)[1].tolist())
