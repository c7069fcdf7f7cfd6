"""Each library's shuffled batches of tokens, in one process with no workers.

A peer is imported at its first use, after `confine`.
"""

import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch.utils.data

import shardeck
from benches import corpus
from benches.corpus import SEQ_LEN
from benches.storage_files import BATCH, loader
from tests.support import loopback

#: A row's inputs, and the target of the last.
BLOCK = SEQ_LEN + 1
VOCABULARY = 50_000


def confine(folder: Path) -> None:
    """No peer may reach beyond this machine, or keep a cache outside `folder`."""
    loopback.confine()
    os.environ |= {
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    caches = (
        "CACHED_PATH_CACHE_ROOT",
        "LITDATA_CACHE_DIR",
        "OLMO_CORE_FS_CACHE_DIR",
        "OLMO_TRITON_CACHE_BASE",
        "ZEPHON_CATALOG_DIR",
    )
    os.environ |= {name: str(folder / "caches" / name.lower()) for name in caches}


def tokens(prefix: Path) -> np.ndarray:
    """A plain array, since np.memmap's own slices run Python code."""
    return np.asarray(np.memmap(f"{prefix}.bin", np.uint16, "r"))


def ours(prefixes: Sequence[Path], shuffle: bool | str) -> Iterable[Any]:
    """int64 inputs, targets and positions. The default tape also shuffles the documents."""
    return loader(shardeck.Corpus(list(prefixes)), shuffle)  # hard links need a list


def megatron(prefix: Path) -> Iterable[Any]:
    """int64 inputs, targets and positions, and a loss mask, of shuffled documents."""
    return torch.utils.data.DataLoader(corpus.theirs(prefix), BATCH)  # its dataset shuffles itself


class MappedRows(torch.utils.data.Dataset):
    def __init__(self, prefixes: Sequence[Path]) -> None:
        self.files = [tokens(prefix) for prefix in prefixes]
        counts = ((len(file) - 1) // SEQ_LEN for file in self.files)
        self.first_rows = list(accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self.first_rows[-1]

    def stored(self, index: int) -> np.ndarray:
        file = bisect_right(self.first_rows, index) - 1
        start = (index - self.first_rows[file]) * SEQ_LEN
        return self.files[file][start : start + BLOCK]

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        row = torch.from_numpy(self.stored(index).astype(np.int64))
        return row[:-1], row[1:]


class MappedBatches(MappedRows):
    """Less usual, and quicker: it widens the tokens straight into a batch."""

    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        inputs, targets = np.empty((2, len(indices), SEQ_LEN), np.int64)
        for slot, row in enumerate(map(self.stored, indices)):
            inputs[slot], targets[slot] = row[:-1], row[1:]
        return [torch.from_numpy(inputs), torch.from_numpy(targets)]


def memmap(prefixes: Sequence[Path], by_batch: bool = False) -> Iterable[Any]:
    """int64 inputs and targets. The rows are cut in the files' order, then fully shuffled."""
    rows, collate = (MappedBatches(prefixes), list) if by_batch else (MappedRows(prefixes), None)
    # shuffle=True would make a list of every index, which takes a gigabyte for 1e11 tokens.
    order = np.random.default_rng(0).permutation(len(rows))
    return torch.utils.data.DataLoader(rows, BATCH, sampler=map(int, order), collate_fn=collate)


def litdata(chunks: Path) -> Iterable[Any]:
    """One uint16 block a row, which the user must widen and shift. It reads a chunk at a time."""
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    blocks = TokensLoader(block_size=BLOCK)
    data = StreamingDataset(str(chunks), item_loader=blocks, shuffle=True, drop_last=True)
    return StreamingDataLoader(data, batch_size=BATCH)


def olmo_core(prefix: Path) -> Iterable[Any]:
    """int64 inputs, and each row's number. The rows are cut in order, then fully shuffled."""
    from olmo_core.data import DataCollator, NumpyFSLDataLoader, NumpyFSLDataset

    special = {"pad_token_id": VOCABULARY, "eos_token_id": 0, "vocab_size": VOCABULARY + 1}
    batches = NumpyFSLDataLoader(
        NumpyFSLDataset(f"{prefix}.bin", sequence_length=SEQ_LEN, dtype=np.uint16, **special),
        collator=DataCollator(pad_token_id=VOCABULARY),
        global_batch_size=BATCH * SEQ_LEN,
        work_dir=tempfile.mkdtemp(dir=prefix.parent),
        num_threads=0,  # the default of four only slows one core
    )
    batches.reshuffle(in_memory=True)
    return batches


def zephon(chunks: Path) -> Iterator[Any]:
    """int64 inputs and targets, from litData's chunks. It reads a chunk at a time."""
    from zephon import Dataset, Pipeline, StaticMixtureWorkSource

    data = Dataset.from_path("web", str(chunks))
    # It drops an epoch's last part of `chunk_size` rows: by default, a third of this corpus.
    source = StaticMixtureWorkSource([data], {"web": 1}, chunk_size=1024, shuffle_within_shard=True)
    # With no threads, it can do none of its work during another loader's turn.
    inline = {"runner": "inline", "prefetch_batches": 0, "default_stage_prefetch": 0}
    states = tempfile.mkdtemp(dir=chunks.parent)
    for batch in Pipeline(source).batch(BATCH).options(aggregate_dir=states, **inline):
        yield batch.to_training(return_labels=True)
