"""Weights and block shuffles."""

from collections.abc import Iterator

import numpy as np
import torch.utils.data

import shardeck
from benches.harness import Row, drain, seconds


def weighted() -> Iterator[Row]:
    count = 10**7
    weights = torch.from_numpy(np.random.default_rng(0).random(count))
    for replacement, draws, label in (
        (True, count, "1e7 draws"),
        (False, 500_000, "5e5 distinct draws"),
    ):
        ours, theirs = seconds(
            *(
                lambda make=make, arguments=(weights, draws, replacement): drain(make(*arguments))
                for make in (shardeck.WeightedSampler, torch.utils.data.WeightedRandomSampler)
            ),
            repeats=3,
        )
        yield Row(
            f"{label} from 1e7 weights, with set-up",
            ours * 1e3,
            theirs * 1e3,
            "ms",
            "torch `WeightedRandomSampler`",
            faster=8 if replacement else None,
        )


def blocks() -> Iterator[Row]:
    sizes, count = np.random.default_rng(0).integers(0, 20_000, 10**6), 5_000_000
    topology = {"num_replicas": 8, "rank": 0}
    (start,) = seconds(
        lambda: next(iter(shardeck.BlockShuffleSampler(sizes, lanes=16, **topology)))
    )
    yield Row("First index of a million blocks", start * 1e3, 1000, "ms", at_most=1)
    local = shardeck.BlockShuffleSampler(sizes, lanes=16, **topology)
    full = shardeck.DistributedSampler(int(sizes.sum()), **topology)
    times = seconds(lambda: local.indices(0, count), lambda: full.indices(0, count))
    yield Row(
        "Block shuffle, bulk",
        *(t / count * 1e9 for t in times),
        "ns/index",
        "our full shuffle",
        at_most=4,
    )


def rows() -> Iterator[Row]:
    for part in (weighted, blocks):
        yield from part()
