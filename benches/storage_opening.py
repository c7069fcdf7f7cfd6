"""Opening many files in a store that is 30 ms away."""

import time
from collections.abc import Iterator
from pathlib import Path
from timeit import timeit

import shardeck
from benches import storage_files as files
from benches.harness import Row
from benches.storage_bucket import opened, served
from benches.storage_files import BATCH, DOCUMENTS_A_PREFIX, loader
from tests.support.store import Store, s3_client

# A check of an index takes its header, its last length and its last offset.
_READS_A_PREFIX = 3


def manifest(scratch: Path, store: Store) -> Iterator[Row]:
    folder = files.hundred_thousand_prefixes(scratch)
    if not (saved := folder / "all.corpus").exists():
        shardeck.Corpus(sorted(folder.glob("*.idx"))).save(saved)  # a list, for the hard links
    local = loader(shardeck.Corpus(saved), "cuts").dataset  # this also pays for the imports
    needed = {document // DOCUMENTS_A_PREFIX for document, _, _ in files.first_spans(local, BATCH)}
    url = served(store, folder).url(saved.name)

    # What is read ahead touches the files of later batches.
    next(iter(loader(opened(store, url), "cuts", read_ahead=0)))
    touched = {Path(key).stem for key in store.proxy.counts().keys} - {saved.stem}

    started = time.perf_counter()
    batches = iter(loader(opened(store, url), "cuts"))
    next(batches)
    elapsed = time.perf_counter() - started
    yield Row(
        "A manifest of 1e5 prefixes in a bucket to the first batch", elapsed, 1, "s", at_most=1
    )
    yield Row("Touched for it", len(touched), len(needed), "prefixes", "those read", at_most=1)


def listing(scratch: Path, store: Store, count: int = 1000, sampled: int = 50) -> Iterator[Row]:
    """The peer's time is scaled up from a sample, to no more reads than shardeck made."""
    bucket, client = served(store, files.thousand_prefixes(scratch)), s3_client(store.endpoint)
    shardeck.Corpus  # noqa: B018 (its import is not its opening)
    ours = timeit(lambda: opened(store, bucket.url()), number=1)
    requests = store.proxy.counts().requests

    def read() -> None:
        client.get_object(Bucket=bucket.name, Key="000000.idx", Range="bytes=0-33")["Body"].read()

    read()
    peer = timeit(read, number=sampled) / sampled * min(requests, _READS_A_PREFIX * count)
    name = f"Opening {count:,} prefixes in a bucket by listing"
    yield Row(name, ours, peer, "s", "one read at a time", faster=20)
    yield Row("Its requests", requests / count, 0, "requests/prefix")
