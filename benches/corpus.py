"""Sequences from token files, beside megatron-core's GPTDataset. It writes 4 GB under TMPDIR."""

import gc
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np

import shardeck
from benches.harness import Row, drain, seconds

SEQ_LEN = 4096
BLOCK = 10**6
PEER = "megatron-core"


def write(prefix: Path, blocks: int, *, sparse: bool) -> Path:
    """Millions of log-normal documents of uint16, each ending in token 0."""
    random, count, size = np.random.default_rng(0), blocks * BLOCK, 0
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as tokens:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        for first in range(0, count, BLOCK):
            lengths = random.lognormal(6, 1, BLOCK).astype(np.int64) + 1
            offsets = size + 2 * (lengths.cumsum() - lengths)
            size += 2 * int(lengths.sum())
            for at, values in (
                (4 * first, lengths.astype(np.int32)),
                (4 * count + 8 * first, offsets),
                (12 * count + 8 * first, np.arange(first, first + BLOCK + 1)),
            ):
                index.seek(34 + at)
                index.write(values.data)
            for some in () if sparse else np.split(lengths, 100):
                values = random.integers(1, 50_000, some.sum(), np.uint16)
                values[some.cumsum() - 1] = 0
                tokens.write(values.data)
        tokens.truncate(size)
    return prefix


def ours(prefix: Path) -> Any:
    return shardeck.Sequences(shardeck.Corpus(prefix), SEQ_LEN, style="megatron")


def theirs(prefix: Path, cache: Path | None = None) -> Any:
    """It builds its index files, unless `cache` has them."""
    from tests.support.megatron import gpt_datasets

    return gpt_datasets(prefix, SEQ_LEN, cache or tempfile.mkdtemp(dir=prefix.parent))[0]


def first_sequence(build: Callable[[Path], Any], prefix: Path) -> None:
    data = build(prefix)
    data[len(data) // 3]


def read(data: Any, random: np.random.Generator, count: int) -> None:
    for index in random.integers(len(data), size=count).tolist():
        data[index]


def counter(file: str, name: str) -> int:
    return int(re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.M)[1])


def start_up(folder: Path) -> Iterator[Row]:
    small, medium, large = (write(folder / f"{n}", n, sparse=True) for n in (1, 10, 100))
    theirs(small)  # its import is not its build
    (peer,) = seconds(partial(first_sequence, theirs, medium), repeats=2)
    times = seconds(*(partial(first_sequence, ours, p) for p in (small, medium, large)), repeats=20)
    name = "Paths to the first sequence"
    yield Row(f"{name}, 1e7 documents", times[1] * 1e3, peer * 1e3, "ms", PEER, faster=200)
    yield Row(f"{name}, 1e8 documents", times[2] * 1e3, times[0] * 1e3, "ms", "1e6", at_most=3)
    written = []
    for build in (ours, theirs):
        before = sum(file.stat().st_size for file in folder.rglob("*"))
        first_sequence(build, medium)
        written.append((sum(file.stat().st_size for file in folder.rglob("*")) - before) / 1e6)
    yield Row("Files written, 1e7 documents", *written, "MB", PEER, at_most=0)


def items(prefix: Path, cache: Path) -> Iterator[Row]:
    datasets, random = (ours(prefix), theirs(prefix, cache)), np.random.default_rng(0)
    name = "A sequence with positions and loss mask"
    times = seconds(*(partial(read, data, random, 2000) for data in datasets), repeats=7)
    yield Row(name, *(time / 2000 * 1e6 for time in times), "µs", PEER, faster=10)

    # In a large corpus, most documents lie on pages that this process has not yet mapped.
    fresh = [float("inf")] * 2
    for _ in range(5):
        reads = [partial(read, data, random, 200) for data in (ours(prefix), theirs(prefix, cache))]
        fresh = list(map(min, fresh, (timeit(job, number=1) for job in reads)))
    yield Row("The same, the first 200 after opening", *(t / 200 * 1e6 for t in fresh), "µs", PEER)


def long_rows(prefix: Path) -> Iterator[Row]:
    lengths = 2**15, 2**17, SEQ_LEN
    datasets = (shardeck.Sequences(shardeck.Corpus(prefix), length) for length in lengths)
    passes = [iter(shardeck.DataLoader(data, 8, shuffle=True)) for data in datasets]
    turns = (
        partial(lambda p, n: drain(islice(p, 2**22 // n)), *each)
        for each in zip(passes, lengths, strict=True)
    )
    *times, usual = (time / 2**25 * 1e9 for time in seconds(*turns))
    for length, own in zip(lengths, times, strict=False):
        measure = f"Through the loader, B = 8, L = {length >> 10}K"
        yield Row(measure, own, usual, "ns/token", "L = 4K")


def cold(prefix: Path, cache: Path) -> Iterator[Row]:
    def evicted(build: Callable[[Path], Any]) -> Any:
        gc.collect()  # pages that are mapped cannot be dropped
        for path in (Path(f"{prefix}.bin"), Path(f"{prefix}.idx"), *cache.iterdir()):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return build(prefix)

    def cost(build: Callable[[Path], Any], count: int = 500) -> tuple[float, float]:
        before = counter("io", "read_bytes")
        data, started = evicted(build), time.perf_counter()
        read(data, np.random.default_rng(0), count)
        pages = (counter("io", "read_bytes") - before) / 4096
        return pages / count, (time.perf_counter() - started) / count * 1e6

    pages, times = zip(cost(ours), cost(partial(theirs, cache=cache)), strict=True)
    if pages[1]:  # a TMPDIR in memory reads nothing
        yield Row("Read from a cold cache, 500 sequences", *pages, "pages/item", PEER)
        yield Row("The time of those", *times, "µs/item", PEER)


def private_memory(prefix: Path) -> float:
    """What opening and 1e5 items add to a process, in MiB."""
    shardeck.Sequences  # noqa: B018 (its import is not its memory)
    before, data = counter("status", "RssAnon"), ours(prefix)
    for seed in range(100):
        read(data, np.random.default_rng(seed), 1000)
    return (counter("status", "RssAnon") - before) / 1024


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from start_up(Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        prefix, cache = write(Path(folder, "dense"), 1, sparse=False), Path(folder, "cache")
        yield from items(prefix, cache)
        yield from long_rows(prefix)
        added = float(subprocess.check_output([sys.executable, "-m", __name__, prefix]))
        yield Row("Private memory after 1e5 sequences", added, 16, "MiB", at_most=1)
        yield from cold(prefix, cache)


if __name__ == "__main__":
    print(private_memory(Path(sys.argv[1])))
