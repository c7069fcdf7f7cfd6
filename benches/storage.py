"""Tokens in a bucket, on a mount and by the trillion. It uses every core, and needs FUSE.

`python -m benches.storage NAME ...` runs only the measures named. They write 3 GB under TMPDIR, or
under STORAGE_BENCH_FOLDER, which keeps the files for the next run.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from benches import storage_bucket, storage_local, storage_opening
from benches.harness import ALL_CORES, Row, cores
from tests.support.store import running_store

IN_A_BUCKET = {
    "no_index": storage_bucket.no_index,
    "no_index_tls": storage_bucket.no_index_tls,
    "no_index_minio": storage_bucket.no_index_minio,
    "cuts": storage_bucket.cuts,
    "rests": storage_bucket.rests,
    "default_tape": storage_bucket.default_tape,
    "manifest": storage_opening.manifest,
    "listing": storage_opening.listing,
    "faults": storage_bucket.faults,
}
LOCAL = {
    "warm": storage_local.warm,
    "long_rows": storage_local.long_rows,
    "mount": storage_local.mount,
    "memory": storage_local.memory,
}


def rows(names: Iterable[str] = (*IN_A_BUCKET, *LOCAL)) -> Iterator[Row]:
    with cores(len(ALL_CORES)), tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.getenv("STORAGE_BENCH_FOLDER", scratch)).absolute()
        for name in names:
            if name in LOCAL:
                yield from LOCAL[name](folder)
            else:
                with running_store() as store:
                    yield from IN_A_BUCKET[name](folder, store)


if __name__ == "__main__":
    known = [*IN_A_BUCKET, *LOCAL]
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(f"the measures are {', '.join(known)}")
    torch.set_num_threads(1)
    for row in rows(sys.argv[1:] or known):
        print(f"| {' | '.join((*row.cells, row.verdict))} |", flush=True)
