"""A slow mount, and a local corpus that is too large to keep mapped."""

import gc
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from timeit import timeit

import numpy as np

import shardeck
from benches import corpus
from benches import storage_files as files
from benches.harness import Row, drain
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


def mount(scratch: Path) -> Iterator[Row]:
    times = []
    for seconds in (_our_seconds, _peer_seconds):
        with slow_mount(files.large_prefix(scratch)) as point:
            times.append(seconds(Path(point, "web")) * 1e3)
            gc.collect()  # closes its files
    name = '"cuts" of 3e7 documents on a mount at 2 ms a call, cold'
    label = f"Sequences from a slow mount\nbeside {corpus.PEER}"
    yield Row(name, *times, "ms/item", corpus.PEER, faster=10, headline=label)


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


if __name__ == "__main__":
    print(_added_memory(Path(sys.argv[1])))
