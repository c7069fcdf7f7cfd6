"""Local files that are not mapped: on a warm disk, on a slow mount, and too many to map."""

import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from timeit import timeit

import numpy as np

import shardeck
from benches import corpus
from benches import storage_files as files
from benches.harness import Row, drain, seconds
from benches.storage_files import BATCH, loader
from tests.support.mount import slow_mount


def _our_seconds(prefix: Path, count: int = 2000) -> float:
    batches = loader(shardeck.Corpus(prefix, mmap=False), "cuts")
    return timeit(lambda: drain(islice(batches, count // BATCH)), number=1) / count


def _peer_seconds(prefix: Path, count: int = 400) -> float:
    """At its best: with its own tables built on a local disk, and all of the index cached."""
    from tests.support.megatron import gpt_datasets

    with open(f"{prefix}.idx", "rb") as index:
        drain(iter(lambda: index.read(2**20), b""))
    with tempfile.TemporaryDirectory() as cache:
        # A hole reads as token 0. If that ended a document, the peer would loop over every token.
        data = gpt_datasets(prefix, corpus.SEQ_LEN, cache, eod=1)[0]
        return timeit(lambda: corpus.read(data, np.random.default_rng(0), count), number=1) / count


def warm(scratch: Path, count: int = 4000) -> Iterator[Row]:
    prefix = files.real_prefix(scratch) / "web"
    with open(f"{prefix}.bin", "rb") as tokens:
        drain(iter(lambda: tokens.read(2**20), b""))
    for shuffle, name in ((True, "The default tape"), ("cuts", '"cuts"')):
        loaders = (loader(shardeck.Corpus(prefix, mmap=mmap), shuffle) for mmap in (False, True))
        jobs = (lambda each=each: drain(islice(each, count // BATCH)) for each in loaders)
        times = (each / count * 1e6 for each in seconds(*jobs))
        yield Row(f"{name} by ranges from a warm disk", *times, "µs/item", "mapped")


def long_rows(scratch: Path) -> Iterator[Row]:
    for length in (2**17, 2**20):
        command = [sys.executable, "-m", __name__, files.large_prefix(scratch), str(length)]
        name = f"Peak memory for best-fit rows of {length:,} tokens, with 256 MiB of index pages"
        yield Row(name, float(subprocess.check_output(command)), 2 * 256, "MiB", at_most=1)


def mount(scratch: Path) -> Iterator[Row]:
    times = []
    for timed in (_our_seconds, _peer_seconds):
        with slow_mount(files.large_prefix(scratch)) as point:
            times.append(timed(Path(point, "web")) * 1e3)
            gc.collect()  # closes its files
    name = '"cuts" of 3e7 documents on a mount at 2 ms a call, cold'
    yield Row(name, *times, "ms/item", corpus.PEER, faster=10)


def memory(scratch: Path) -> Iterator[Row]:
    added = subprocess.check_output([sys.executable, "-m", __name__, files.trillions(scratch)])
    name = "Page tables and private memory over 1e5 sequences of 15e12 tokens, at their peak"
    yield Row(name, float(added), 64, "MiB", at_most=1)


def _held_memory() -> float:
    return (corpus.counter("status", "VmPTE") + corpus.counter("status", "RssAnon")) / 1024


def _added_memory(folder: Path) -> float:
    """What opening and reading add to a process, in MiB."""
    shardeck.Corpus, shardeck.Sequences, shardeck.DataLoader  # noqa: B018 (imports do not count)
    before = peak = _held_memory()
    batches = iter(loader(shardeck.Corpus(sorted(folder.glob("*.idx")))))  # hard links need a list
    for _ in range(10**5 // (25 * BATCH)):
        drain(islice(batches, 25))
        peak = max(peak, _held_memory())
    return peak - before


def _memory_ahead(folder: Path, length: int) -> float:
    """In MiB. The loop stops, and the reads go on as far ahead as they may."""
    tokens = shardeck.Corpus(folder / "web", mmap=False)
    batches = shardeck.DataLoader(shardeck.Sequences(tokens, length, packing="best_fit"), 1, True)
    before, earlier = corpus.counter("status", "VmRSS"), None
    drain(islice(_running := iter(batches), 20))
    while earlier != (earlier := batches.read_stats()):
        time.sleep(2)
    return (corpus.counter("status", "VmHWM") - before) / 1024


if __name__ == "__main__":
    given, *lengths = Path(sys.argv[1]), *map(int, sys.argv[2:])
    print(_memory_ahead(given, *lengths) if lengths else _added_memory(given))
