"""Mixtures, weights and block shuffles."""

import importlib.machinery
import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import torch.utils.data

import shardeck
from benches.harness import Row, drain, seconds


def megatron_helpers() -> ModuleType:
    """megatron-core's compiled helpers alone: importing its package would need a GPU stack."""
    package = importlib.util.find_spec("megatron")
    if package is None:
        raise SystemExit("megatron-core is not installed: run `make bench`")
    folders = [str(Path(root, "core", "datasets")) for root in package.submodule_search_locations]
    spec = importlib.machinery.PathFinder.find_spec("helpers_cpp", folders)
    helpers = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(helpers)
    return helpers


def blend(weights: np.ndarray, count: int, replicas: int = 1) -> np.ndarray:
    sizes = [10**9] * len(weights)
    return shardeck.MixtureSampler(sizes, weights, 10**12, num_replicas=replicas, rank=0).indices(
        0, count
    )


def mixtures() -> Iterator[Row]:
    helpers, count = megatron_helpers(), 2_000_000
    for sources, target in ((30, 1.5), (1000, 10)):
        weights = np.random.default_rng(0).dirichlet(np.full(sources, 2.0))
        which, draw = np.zeros(count, np.int16), np.zeros(count, np.int64)
        ours, theirs = seconds(
            partial(blend, weights, count),
            partial(helpers.build_blending_indices, which, draw, weights, sources, count, False),
            repeats=3,
        )
        assert abs(np.bincount(blend(weights, count) // 10**9) - np.bincount(which)).max() <= 5
        yield Row(
            f"Mixture of {sources:,} sources, bulk, shuffled",
            ours / count * 1e9,
            theirs / count * 1e9,
            "ns/index",
            "megatron-core's blend, unshuffled",
            faster=target,
            headline=f"Mixture of {sources:,} sources\nbeside megatron-core",
        )
    times = seconds(partial(blend, weights, count, 4096), partial(blend, weights, count))
    yield Row(
        "That mixture at W = 4,096",
        *(t / count * 1e9 for t in times),
        "ns/index",
        "W = 1",
        at_most=1.1,
    )
    many = np.random.default_rng(0).dirichlet(np.full(100_000, 2.0))
    times = seconds(partial(blend, many, 1), partial(blend, weights, 1))
    yield Row("First index of 100,000 sources", *(t * 1e3 for t in times), "ms", "1,000 sources")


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
            headline="1e7 weighted draws\nbeside torch" if replacement else None,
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
    for part in (mixtures, weighted, blocks):
        yield from part()
