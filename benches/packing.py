"""Packed rows, beside concatenated ones and TRL's packing. It writes 4 GB under TMPDIR."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import shardeck
from benches.corpus import SEQ_LEN, counter, read, write
from benches.harness import Row, drain, seconds

PACKINGS = ("best_fit", "whole")
PEER = "TRL"
DOCUMENTS = 100_000


def ours(corpus: shardeck.Corpus, packing: Any) -> shardeck.Sequences:
    too_long: Any = "split" if packing else None
    return shardeck.Sequences(corpus, SEQ_LEN, packing=packing, too_long=too_long)


def first_row(prefix: Path, packing: str) -> None:
    data = ours(shardeck.Corpus(prefix), packing)
    data[len(data) // 3]


def log_normal(mu: float, sigma: float) -> NDArray[np.int64]:
    return np.random.default_rng(0).lognormal(mu, sigma, DOCUMENTS).astype(np.int64) + 1


def column_of(lengths: NDArray[np.int64]) -> Any:
    offsets = np.concatenate([[0], lengths.cumsum()])
    return pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint16))


def cut_and_padded(data: shardeck.Sequences, lengths: NDArray[np.int64]) -> tuple[float, float]:
    """In percent: of the documents that fit a row, and of the places in a lap."""
    spans = np.array([span for index in range(len(data)) for span in data.spans(index)])
    is_whole = np.zeros(len(lengths), bool)
    is_whole[spans[spans[:, 2] - spans[:, 1] == lengths[spans[:, 0]], 0]] = True
    padded = max(1 - lengths.sum() / (len(data) * SEQ_LEN), 0)
    return 100 * (1 - is_whole[lengths <= SEQ_LEN].mean()), 100 * padded


def row_times(corpus: shardeck.Corpus) -> list[float]:
    """In µs: concatenated, and then each packing."""
    datasets = [ours(corpus, packing) for packing in (None, *PACKINGS)]
    random = np.random.default_rng(0)
    times = seconds(*(partial(read, data, random, 2000) for data in datasets), repeats=9)
    return [time / 2000 * 1e6 for time in times]


def quality() -> Iterator[Row]:
    lengths = log_normal(6, 1)
    corpus = shardeck.Corpus.from_arrow(column_of(lengths))
    for packing, most_cut, most_padded in zip(PACKINGS, (0.5, 0), (0.6, 0.3), strict=True):
        cut, padded = cut_and_padded(ours(corpus, packing), lengths)
        yield Row(f"`{packing}`: documents that fit and are cut", cut, most_cut, "%", at_most=1)
        yield Row(f"`{packing}`: padding", padded, most_padded, "%", at_most=1)


def beside_trl(folder: Path) -> Iterator[Row]:
    from datasets import Dataset, disable_progress_bars
    from trl import pack_dataset

    disable_progress_bars()
    lengths = np.minimum(log_normal(6, 1), SEQ_LEN)  # which TRL would do
    column = column_of(lengths).cast(pa.list_(pa.int32()))
    dataset = Dataset(pa.table({"input_ids": column}))
    shardeck.Corpus.write(prefix := folder / "truncated", column, "uint16")
    packed = partial(pack_dataset, dataset, SEQ_LEN, strategy="bfd")
    times = seconds(partial(first_row, prefix, "whole"), packed, repeats=3)
    name = "`whole`: paths to the first row, 1e5 documents"
    yield Row(name, *(time / DOCUMENTS * 1e9 for time in times), "ns/document", PEER, faster=100)
    counts = len(ours(shardeck.Corpus(prefix), "whole")), len(packed())
    padded = (100 * (1 - lengths.sum() / (count * SEQ_LEN)) for count in counts)
    yield Row("`whole`: padding of those", *padded, "%", PEER)

    small, large = prefix, write(folder / "large", 100, sparse=True)
    times = seconds(*(partial(first_row, path, "best_fit") for path in (large, small)), repeats=20)
    name = "`best_fit`: paths to the first row, 1e8 documents"
    yield Row(name, *(time * 1e3 for time in times), "ms", "1e5", at_most=3)
    (time,) = seconds(partial(first_row, large, "whole"), repeats=2)
    yield Row("`whole`: the same, 1e8 documents", time * 10, 0, "ns/document")
    for packing, limit in zip(PACKINGS, (0.1, 16), strict=True):
        held = float(subprocess.check_output([sys.executable, "-m", __name__, large, packing]))
        name = f"`{packing}`: memory held, 1e8 documents"
        yield Row(name, held / 1e8, limit, "bytes/document", at_most=1)


def speed(folder: Path) -> Iterator[Row]:
    corpus = shardeck.Corpus(write(folder / "dense", 1, sparse=False))
    concatenated, *times = row_times(corpus)
    for packing, time in zip(PACKINGS, times, strict=True):
        name = f"`{packing}`: a row drawn at random"
        yield Row(name, time, concatenated, "µs", "concatenated", at_most=3)
    datasets = (ours(corpus, packing) for packing in (None, *PACKINGS))
    passes = [iter(shardeck.DataLoader(data, 8, shuffle=True)) for data in datasets]
    times = seconds(*(lambda p=batches: drain(islice(p, 200)) for batches in passes), repeats=9)
    concatenated, *times = (time / 1600 * 1e6 for time in times)
    for packing, time in zip(PACKINGS, times, strict=True):
        name = f"`{packing}`: a row through the loader, B = 8"
        yield Row(name, time, concatenated, "µs", "concatenated", at_most=3)


def private_memory(prefix: Path, packing: str) -> int:
    """The bytes that opening and 1e4 rows add to a process."""
    shardeck.Sequences  # noqa: B018 (its import is not its memory)
    before, data = counter("status", "RssAnon"), ours(shardeck.Corpus(prefix), packing)
    read(data, np.random.default_rng(0), 10_000)
    return (counter("status", "RssAnon") - before) * 1024


def rows() -> Iterator[Row]:
    yield from quality()
    for measure in (speed, beside_trl):
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(Path(folder))


def print_hard_cases() -> None:
    cases = {
        "log-normal (6, 1)": log_normal(6, 1),
        "near L / 2: even from 1,900 to 2,200": np.random.default_rng(0).integers(
            1900, 2201, 10**5
        ),
        "log-normal (7.6, 0.5)": log_normal(7.6, 0.5),
        "all 700": np.full(DOCUMENTS, 700),
        "all 2,049": np.full(DOCUMENTS, 2049),
        "mostly longer than L: log-normal (9, 0.7)": log_normal(9, 0.7),
        "very short: log-normal (2.5, 0.6)": log_normal(2.5, 0.6),
    }
    for name, lengths in cases.items():
        corpus = shardeck.Corpus.from_arrow(column_of(lengths))
        base, *times = row_times(corpus)
        cells = [f"{cut_and_padded(ours(corpus, None), lengths)[0]:.1f}%"]
        for packing, time in zip(PACKINGS, times, strict=True):
            cut, padded = cut_and_padded(ours(corpus, packing), lengths)
            cells += [f"{cut:.2f}%"] * (packing == "best_fit") + [
                f"{padded:.2f}%",
                f"{time / base:.1f}x",
            ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(private_memory(Path(sys.argv[1]), sys.argv[2]))
    else:
        print_hard_cases()
