"""The corpora of the storage benchmarks, made large by holes and hard links."""

import os
import shutil
from collections.abc import Callable
from functools import wraps
from pathlib import Path

import numpy as np

import shardeck
from benches import corpus
from tests.support.corpora import megatron_index

BATCH = 8
#: What a sequence's inputs and targets take, as uint16.
SEQUENCE_BYTES = 2 * (corpus.SEQ_LEN + 1)
DOCUMENTS_A_PREFIX = 10_000


def _once(fill: Callable[[Path], None]) -> Callable[[Path], Path]:
    """Fills a subfolder that is named after the function, unless an earlier call has."""

    @wraps(fill)
    def subfolder(parent: Path) -> Path:
        folder, partial = parent / fill.__name__, parent / "partial" / fill.__name__
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            fill(partial)
            partial.rename(folder)
        return folder

    return subfolder


def _arrays(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for number in range(count):
        tokens = random.integers(0, 50_000, 512 * corpus.SEQ_LEN, np.uint16)
        np.save(folder / f"{number:06}.npy", tokens)


def _link(original: Path, prefix: Path) -> None:
    for suffix in (".idx", ".bin"):
        os.link(f"{original}{suffix}", f"{prefix}{suffix}")


def _prefixes(folder: Path, count: int) -> None:
    random, originals = np.random.default_rng(0), 10  # a file can have only so many links
    for number in range(count):
        prefix = folder / f"{number:06}"
        if number >= originals:
            _link(folder / f"{number % originals:06}", prefix)
            continue
        lengths = random.lognormal(6, 1, DOCUMENTS_A_PREFIX).astype(np.int64) + 1
        megatron_index(prefix, lengths, "uint16")
        with open(f"{prefix}.bin", "wb") as tokens:
            tokens.truncate(2 * int(lengths.sum()))


@_once
def many_arrays(folder: Path) -> None:
    _arrays(folder, 64)


@_once
def few_arrays(folder: Path) -> None:
    _arrays(folder, 8)


@_once
def large_prefix(folder: Path) -> None:
    """3e7 documents, as `web`."""
    corpus.write(folder / "web", 30, sparse=True)


@_once
def real_prefix(folder: Path) -> None:
    """A million documents with no holes, as `web`."""
    corpus.write(folder / "web", 1, sparse=False)


@_once
def thousand_prefixes(folder: Path) -> None:
    _prefixes(folder, 1000)


@_once
def hundred_thousand_prefixes(folder: Path) -> None:
    _prefixes(folder, 100_000)


def trillions(parent: Path) -> Path:
    """15e12 tokens."""
    original, folder = large_prefix(parent) / "web", parent / "trillions"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number in range(-(-15 * 10**12 // shardeck.Corpus(original).num_tokens)):
        _link(original, folder / f"{number:06}")
    return folder


def loader(
    tokens: shardeck.Corpus, shuffle: bool | str = True, read_ahead: int | None = None
) -> shardeck.DataLoader:
    data = shardeck.Sequences(tokens, corpus.SEQ_LEN, shuffle=shuffle)
    return shardeck.DataLoader(data, BATCH, shuffle=True, read_ahead=read_ahead)


def first_spans(data: shardeck.Sequences, count: int) -> list[tuple[int, int, int]]:
    """Those of the first sequences that `loader` draws."""
    indices = iter(shardeck.DistributedSampler(data))
    return [span for _ in range(count) for span in data.spans(next(indices))]
