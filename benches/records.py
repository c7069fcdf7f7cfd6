"""Records in tar and MDS shards, beside five other loaders. It uses every core, and needs curl.

`python -m benches.records NAME ...` runs only the measures named. They write 2 GB under TMPDIR, or
under RECORDS_BENCH_FOLDER, which keeps the files for the next run.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path

from benches import records_bucket, records_bytes, records_index, records_speed, records_trials
from benches.harness import ALL_CORES, Row, cores

LOCAL = {
    "warm": records_speed.warm,
    "decoded": records_speed.decoded,
    "index": records_index.index,
    "opening": records_index.opening,
}
IN_A_BUCKET = {
    "bucket": records_bucket.bucket,
    "first_batch": records_bucket.first_batch,
    "resume": records_bucket.resume,
    "fetched": records_bytes.fetched,
}
LIBRARIES = ("webdataset", "wids", "mosaicml-streaming", "litdata", "megatron-energon", "pillow")


def rows(names: Iterable[str] = (*LOCAL, *IN_A_BUCKET)) -> Iterator[Row]:
    records_trials.prepare()
    with cores(len(ALL_CORES)), tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, remote = Path(os.getenv("RECORDS_BENCH_FOLDER", scratch)).absolute(), None
        for name in names:
            if name in LOCAL:
                yield from LOCAL[name](folder)
            else:
                remote = remote or stack.enter_context(records_bucket.running_remote(folder))
                yield from IN_A_BUCKET[name](remote)


if __name__ == "__main__":
    known = [*LOCAL, *IN_A_BUCKET]
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(f"the measures are {', '.join(known)}")
    found = (each for name in LIBRARIES for each in distributions(name=name))
    print(", ".join(f"{each.name} {each.version}" for each in found), end="\n\n")
    for row in rows(sys.argv[1:] or known):
        print(f"| {' | '.join((*row.cells, row.verdict))} |", flush=True)
