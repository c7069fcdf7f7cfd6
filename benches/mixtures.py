"""Mixtures. Run as a module, it prints the bulk times of the back end that is in use."""

import importlib.machinery
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from decimal import Context
from functools import partial
from itertools import islice
from pathlib import Path
from types import ModuleType

import numpy as np

import shardeck
from benches.harness import Row, drain, seconds

COUNT = 2_000_000
#: For each number of sources, how many times faster than Megatron it should be.
TARGETS = {30: 3, 1000: 30}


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


def weights_of(sources: int) -> np.ndarray:
    return np.random.default_rng(0).dirichlet(np.full(sources, 2.0))


def blend(weights: np.ndarray, count: int, replicas: int = 1) -> np.ndarray:
    sizes = [10**9] * len(weights)
    sampler = shardeck.MixtureSampler(sizes, weights, 10**12, num_replicas=replicas, rank=0)
    return sampler.indices(0, count)


def beside_megatron(sources: int) -> list[float]:
    weights, build = weights_of(sources), megatron_helpers().build_blending_indices
    which, draw = np.zeros(COUNT, np.int16), np.zeros(COUNT, np.int64)
    times = seconds(
        partial(blend, weights, COUNT),
        partial(build, which, draw, weights, sources, COUNT, False),
        repeats=15 if sources < 100 else 4,
    )
    assert abs(np.bincount(blend(weights, COUNT) // 10**9) - np.bincount(which)).max() <= 5
    return [time / COUNT * 1e9 for time in times]


def bulk() -> Iterator[Row]:
    times = {"": [beside_megatron(sources) for sources in TARGETS]}
    if shardeck.backend() == "avx512":
        command, env = [sys.executable, "-m", __name__], os.environ | {"SHARDECK_BACKEND": "avx2"}
        times[", avx2 back end"] = json.loads(subprocess.check_output(command, env=env))
    for backend, pairs in times.items():
        for (sources, target), pair in zip(TARGETS.items(), pairs, strict=True):
            name = f"Mixture of {sources:,} sources"
            yield Row(
                f"{name}, bulk, shuffled{backend}",
                *pair,
                "ns/index",
                "megatron-core's blend, unshuffled",
                faster=target,
            )
    weights = weights_of(1000)
    times = seconds(*(partial(blend, weights, COUNT, replicas) for replicas in (4096, 1, 2)))
    many, *few = (time / COUNT * 1e9 for time in times)
    measure = "Mixture of 1,000 sources, a bare sampler at W = 4,096"
    for replicas, time in enumerate(few, 1):
        yield Row(measure, many, time, "ns/index", f"W = {replicas}", at_most=1.1)
    times = seconds(partial(blend, weights_of(100_000), 1), partial(blend, weights, 1))
    yield Row("First index of 100,000 sources", *(t * 1e3 for t in times), "ms", "1,000 sources")


def loader_over(sources: int) -> shardeck.DataLoader:
    mix = shardeck.MixtureSampler([range(10**6)] * sources, weights_of(sources), 10**9)
    return shardeck.DataLoader(mix.concat(), 32, sampler=mix)


def look_ups() -> Iterator[Row]:
    loaders, calls = (loader_over(10_000), loader_over(10)), range(200)
    for name, call in (
        ("`len(loader)`", lambda loader, _: len(loader)),
        ("`batches[step]`, B = 32,", lambda loader, step: loader.batch_sampler[7919 * step]),
    ):
        jobs = (partial(call, loader) for loader in loaders)
        times = seconds(*(lambda job=job: drain(map(job, calls)) for job in jobs))
        each = (t / len(calls) * 1e6 for t in times)
        yield Row(f"{name} at 10,000 sources", *each, "µs", "10 sources", at_most=3)


def in_decimals(sizes: list[int], temperature: float) -> list[float]:
    """`weights_from_sizes` as it is defined."""
    context, largest = Context(prec=20), max(sizes)
    exponent = context.divide(1, context.create_decimal(temperature))
    powers = [float(context.power(context.divide(size, largest), exponent)) for size in sizes]
    total = math.fsum(powers)
    return [power / total for power in powers]


def temperature() -> Iterator[Row]:
    sizes, results = np.random.default_rng(0).integers(1, 10**10, 100_000).tolist(), {}
    times = seconds(
        *(
            lambda way=way: results.update({way: way(sizes, 3.3)})
            for way in (shardeck.MixtureSampler.weights_from_sizes, in_decimals)
        ),
        repeats=2,
    )
    ours, defined = results.values()
    assert ours == defined
    measure, peer = "`weights_from_sizes`, 100,000 sources", "the same bits from `decimal`"
    yield Row(measure, *(t * 1e3 for t in times), "ms", peer, faster=50)


def sequences() -> Iterator[Row]:
    lengths, steps = np.random.default_rng(0).lognormal(6, 1, 20_000).astype(int), 200
    with tempfile.TemporaryDirectory() as folder:
        corpus = shardeck.Corpus.write(Path(folder, "c"), map(np.arange, lengths), "int32")
        parts = [shardeck.Sequences(part, 4096) for part in corpus.split([1, 1, 1])]
        mix = shardeck.MixtureSampler(parts, [6, 3, 1])
        loaders = (
            shardeck.DataLoader(mix.concat(), 8, sampler=mix),
            shardeck.DataLoader(shardeck.Sequences(corpus, 4096), 8, shuffle=True),
        )

        def read(loader: shardeck.DataLoader) -> None:
            loader.set_epoch(0)
            drain(islice(loader, steps))

        times = seconds(*(partial(read, loader) for loader in loaders), repeats=50)
    measure = "Loader over a mixture of 3 `Sequences`, B = 8, L = 4,096"
    yield Row(
        measure, *(t / steps * 1e6 for t in times), "µs/batch", "one `Sequences`", at_most=1.05
    )


def rows() -> Iterator[Row]:
    for part in (bulk, look_ups, temperature, sequences):
        yield from part()


if __name__ == "__main__":
    print(json.dumps([beside_megatron(sources) for sources in TARGETS]))
