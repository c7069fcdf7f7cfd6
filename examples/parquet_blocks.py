"""Reads Parquet files through a small cache, and counts the bytes that each shuffle costs.

python examples/parquet_blocks.py [FOLDER]

Without a folder of .parquet files, it writes one from scikit-learn's digits.
"""

import bisect
import functools
import io
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits

import shardeck

RANKS, OPEN_BLOCKS = 2, 4


class CountingFile(io.FileIO):
    bytes_read = 0

    def read(self, size: int = -1) -> bytes:
        data = super().read(size)
        self.bytes_read += len(data)
        return data


class ParquetRows:
    """A map-style dataset whose blocks are row groups. It keeps a few of them decoded."""

    def __init__(self, paths: list[Path]) -> None:
        self.files = [CountingFile(path) for path in paths]
        readers = [pq.ParquetFile(file) for file in self.files]
        self.groups = [(reader, at) for reader in readers for at in range(reader.num_row_groups)]
        self.block_sizes = [reader.metadata.row_group(at).num_rows for reader, at in self.groups]
        self.starts = [0, *itertools.accumulate(self.block_sizes)]
        # Twice what a lane keeps open, so that a block near its end is not evicted early.
        self.block = functools.lru_cache(2 * OPEN_BLOCKS)(self.read_block)

    def read_block(self, block: int) -> pa.Table:
        reader, at = self.groups[block]
        return reader.read_row_group(at, use_threads=False)

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        block = bisect.bisect_right(self.starts, index) - 1
        return self.block(block).slice(index - self.starts[block], 1).to_pylist()[0]


def bytes_for_an_epoch(paths: list[Path], *, by_blocks: bool) -> int:
    """Summed over the ranks, which run here one after the other."""
    total = 0
    for rank in range(RANKS):
        rows, topology = ParquetRows(paths), {"num_replicas": RANKS, "rank": rank}
        if by_blocks:
            sampler = shardeck.BlockShuffleSampler(
                rows.block_sizes, open_blocks=OPEN_BLOCKS, lanes=RANKS, **topology
            )
        else:
            sampler = shardeck.DistributedSampler(rows, **topology)
        footers = sum(file.bytes_read for file in rows.files)
        for _ in shardeck.DataLoader(rows, 32, sampler=sampler, collate_fn=list):
            pass
        total += sum(file.bytes_read for file in rows.files) - footers
        for file in rows.files:
            file.close()
    return total


def write_digits(folder: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    for part, rows in enumerate(np.array_split(np.arange(len(labels)), 4)):
        table = pa.table({"image": list(images[rows]), "label": labels[rows]})
        pq.write_table(table, folder / f"digits-{part}.parquet", row_group_size=20 + 5 * part)


def report(folder: Path) -> None:
    paths = sorted(folder.glob("*.parquet"))
    if not paths:
        raise SystemExit(f"{folder} has no .parquet files")
    local, full = (bytes_for_an_epoch(paths, by_blocks=choice) for choice in (True, False))
    print(f"on disk        {sum(path.stat().st_size for path in paths):>14,} bytes")
    print(f"block shuffle  {local:>14,} bytes read")
    print(f"full shuffle   {full:>14,} bytes read, {full / local:.0f} times as many")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        report(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_digits(Path(scratch))
            report(Path(scratch))
