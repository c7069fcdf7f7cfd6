"""The shuffle and DistributedSampler, beside numpy, torch and Grain."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import grain
import numpy as np
import torch.utils.data

import shardeck
from benches.harness import ALL_CORES, Row, cores, drain, fresh_process, seconds

N = 10**8

BULK = """
import time, shardeck
def once():
    started = time.perf_counter()
    shardeck.Permutation(10**8)[:]
    return time.perf_counter() - started
print(min(once() for _ in range(3)))
"""

# The peak is reset first, since importing torch peaks higher than anything measured here.
MEMORY = """
import itertools, re, shardeck
def kib(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
make = shardeck.DistributedSampler
open("/proc/self/clear_refs", "w").write("5")
before = kib("VmRSS")
for _ in itertools.islice(make(10**12, 8, 0), 20_000_000):
    pass
print((kib("VmHWM") - before) / 1024)
"""


def bulk() -> Iterator[Row]:
    permutation = shardeck.Permutation(N)
    assert permutation[:].sum() == N * (N - 1) // 2
    ours, numpy = seconds(
        lambda: permutation[:], lambda: np.random.default_rng(0).permutation(N), repeats=3
    )
    peer = (numpy / N * 1e9, "ns/index", "numpy `Generator.permutation`")
    measure = "Bulk indices, N = 1e8"
    yield Row(measure, ours / N * 1e9, *peer, faster=50)
    for backend in ("avx2", "portable", "scalar"):
        if backend != shardeck.backend() and (
            time := fresh_process(BULK, SHARDECK_BACKEND=backend)
        ):
            yield Row(f"{measure}, {backend} back end", time / N * 1e9, *peer)
    if len(ALL_CORES) > 1:

        def fill_on(count: int) -> None:
            with cores(count):
                permutation[:]

        times = seconds(lambda: fill_on(2), lambda: fill_on(1), repeats=15)
        each = (time / N * 1e9 for time in times)
        yield Row("The same fill on two cores", *each, "ns/index", "one core", faster=1.6)


def epoch(sampler: torch.utils.data.DistributedSampler) -> None:
    sampler.set_epoch(sampler.epoch + 1)
    drain(sampler)


def epochs() -> Iterator[Row]:
    # At 1e8, torch's time varies twofold between machines and runs.
    size = 10**7
    for replicas in (8, 1024):
        ours, theirs = (
            make(range(size), replicas, 0)
            for make in (shardeck.DistributedSampler, torch.utils.data.DistributedSampler)
        )
        assert len(ours) == len(theirs)
        times = seconds(partial(epoch, ours), partial(epoch, theirs))
        yield Row(
            f"One rank's epoch in Python, N = 1e7, W = {replicas:,}",
            *(time * 1e3 for time in times),
            "ms",
            "torch `DistributedSampler`",
        )


def iteration() -> Iterator[Row]:
    count, few = N // 8, 200_000
    shuffled = grain.MapDataset.range(N).shuffle(seed=0)
    ours, plain = seconds(
        lambda: drain(shardeck.DistributedSampler(N, 8, 0)), lambda: drain(range(count)), repeats=9
    )
    (theirs,) = seconds(lambda: drain(map(shuffled.__getitem__, range(0, 8 * few, 8))), repeats=3)
    measure, each = "Python iteration", ours / count * 1e9
    yield Row(measure, each, plain / count * 1e9, "ns/index", "`range`", at_most=1.3)
    yield Row(measure, each, theirs / few * 1e9, "ns/index", "Grain `MapDataset.shuffle`")


def start_up() -> Iterator[Row]:
    def first(size: int) -> None:
        drain(islice(shardeck.DistributedSampler(size, 8, 0), 1))

    huge, small = seconds(lambda: first(10**12), lambda: first(10**7), repeats=2000)
    yield Row(
        "Time to the first index, N = 1e12", huge * 1e6, small * 1e6, "µs", "N = 1e7", at_most=2
    )
    extra = fresh_process(MEMORY)
    yield Row("Extra memory while iterating, N = 1e12", extra, 8, "MiB", at_most=1)


def rows() -> Iterator[Row]:
    for part in (bulk, epochs, iteration, start_up):
        yield from part()
