"""Rows of tokens through the fastest other loaders. It writes 1.1 GB under TMPDIR.

`one_file` and `many_files` each run alone, and reuse the files that they left in their folder.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benches import peers_loaders as loaders
from benches.corpus import PEER as MEGATRON
from benches.harness import Row, cores, drain, seconds
from benches.peers_loaders import BLOCK, VOCABULARY
from benches.storage_files import BATCH, _once
from tests.support.corpora import megatron_index

DOCUMENTS = 300_000  # 2e8 tokens
FILES = 500
INDEX_COPIES = 50
#: Near the 16 million tokens of a chunk in litData's manual.
BLOCKS_A_CHUNK = 4000
#: All of them together are less than an epoch of one file, so no loader reads a row twice.
UNTIMED_ROWS, TURNS, ROWS_A_TURN = 8192, 9, 4096
OURS = {"the default tape": True, '"cuts"': "cuts"}
MEMMAP, BY_BATCH = "np.memmap", "np.memmap, by batch"


@_once
def dense(folder: Path) -> None:
    """As `corpus.write` makes, which cannot write under a million documents."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(6, 1, DOCUMENTS).astype(np.int64) + 1
    tokens = random.integers(1, VOCABULARY, lengths.sum(), np.uint16)
    tokens[lengths.cumsum() - 1] = 0
    tokens.tofile(folder / "web.bin")
    megatron_index(folder / "web", lengths, "uint16")


@_once
def chunks(folder: Path) -> None:
    """The same tokens, by litData's writer."""
    from litdata.streaming import Cache, TokensLoader

    tokens = loaders.tokens(dense(folder.parent.parent) / "web")  # `_once` is two levels down
    writer = Cache(str(folder), chunk_size=BLOCKS_A_CHUNK * BLOCK, item_loader=TokensLoader(BLOCK))
    for number, block in enumerate(tokens[: len(tokens) // BLOCK * BLOCK].reshape(-1, BLOCK)):
        writer[number] = block
    writer.done()
    writer.merge()


@_once
def linked(folder: Path) -> None:
    """Hard links keep 1e11 tokens in the page cache, but each must be mapped as a file of its own.

    One index would stay in the CPU's cache, which would favour shardeck, so there are copies.
    """
    original = dense(folder.parent.parent)
    for number in range(FILES):
        os.link(original / "web.bin", folder / f"{number:03}.bin")
        if number < INDEX_COPIES:
            shutil.copyfile(original / "web.idx", folder / f"{number:03}.idx")
        else:
            os.link(folder / f"{number % INDEX_COPIES:03}.idx", folder / f"{number:03}.idx")


def warm(paths: Iterable[Path]) -> None:
    for path in {path.stat().st_ino: path for path in paths if path.is_file()}.values():
        with open(path, "rb") as file:
            os.fsync(file.fileno())  # or it would be written out during a turn
            drain(iter(partial(file.read, 2**20), b""))


def inputs(batch: Any) -> np.ndarray:
    if isinstance(batch, dict):
        batch = batch["tokens" if "tokens" in batch else "input_ids"]
    return np.asarray(batch[0] if isinstance(batch, list) else batch)


def check(name: str, batch: Any, content: bytes) -> None:
    """Each piece of a document in the batch's last row must be in the file."""
    rows = inputs(batch).astype(np.uint16)
    assert rows.shape in ((BATCH, BLOCK - 1), (BATCH, BLOCK)), f"{name} gave {rows.shape}"
    pieces = np.split(rows[-1], np.flatnonzero(rows[-1] == 0) + 1)
    is_real = len(pieces) < 100 and all(piece.tobytes() in content for piece in pieces)
    assert is_real, f"{name} did not give the file's tokens"


def read(batches: Iterator[Any], count: int) -> None:
    next(islice(batches, count // BATCH - 1, None))  # it raises if the epoch ends early


def microseconds_a_row(contenders: dict[str, Iterable[Any]], prefix: Path) -> dict[str, float]:
    passes = {name: iter(batches) for name, batches in contenders.items()}
    content = Path(f"{prefix}.bin").read_bytes()
    torch.set_num_threads(1)
    with cores(1):
        for name, batches in passes.items():
            check(name, next(batches), content)
            read(batches, UNTIMED_ROWS - BATCH)
        turns = (partial(read, batches, ROWS_A_TURN) for batches in passes.values())
        times = seconds(*turns, repeats=TURNS)
    return {name: time / ROWS_A_TURN * 1e6 for name, time in zip(passes, times, strict=True)}


def compared(
    size: str, times: dict[str, float], familiar: str, targets: dict[str, tuple[float, float]]
) -> Iterator[Row]:
    """A row for each peer, the fastest first. The chart shows that one, and the familiar one."""
    peers = sorted(times.keys() - OURS, key=times.__getitem__)
    for at, order in enumerate(OURS):
        measure = f"Through the loader, B = {BATCH}, {size}, {order}"
        for peer in peers:
            faster = targets[peer][at] if peer in targets else None
            label = f"{size}\n{order}" if peer in (peers[0], familiar) else None
            yield Row(measure, times[order], times[peer], "µs/row", peer, faster, headline=label)


def ours(prefixes: list[Path]) -> dict[str, Iterable[Any]]:
    return {name: loaders.ours(prefixes, shuffle) for name, shuffle in OURS.items()}


def one_file(folder: Path) -> list[Row]:
    loaders.confine(folder)
    prefix, chunked = dense(folder) / "web", chunks(folder)
    warm([*prefix.parent.iterdir(), *chunked.iterdir()])
    peers = {
        "litData": loaders.litdata(chunked),
        MEMMAP: loaders.memmap([prefix]),
        BY_BATCH: loaders.memmap([prefix], by_batch=True),
        "OLMo-core": loaders.olmo_core(prefix),
        "Zephon": loaders.zephon(chunked),
        MEGATRON: loaders.megatron(prefix),
    }
    times = microseconds_a_row(ours([prefix]) | peers, prefix)
    targets = {min(peers, key=times.__getitem__): (1.5, 2.2), MEGATRON: (25, 25)}
    return list(compared("2e8 tokens in one file", times, MEGATRON, targets))


def many_files(folder: Path) -> list[Row]:
    """Nearly every row lies on pages that the process has not yet mapped."""
    prefixes = [index.with_suffix("") for index in sorted(linked(folder).glob("*.idx"))]
    warm(linked(folder).iterdir())
    peers = {MEMMAP: loaders.memmap(prefixes), BY_BATCH: loaders.memmap(prefixes, by_batch=True)}
    times = microseconds_a_row(ours(prefixes) | peers, prefixes[0])
    return list(compared(f"1e11 tokens in {FILES} files", times, MEMMAP, {MEMMAP: (1, 2.5)}))


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from one_file(Path(folder))
        yield from many_files(Path(folder))
