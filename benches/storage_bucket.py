"""Reading from a store that is 30 ms away. The proxy in front of it does the counting.

MinIO spends over a millisecond of CPU on a request, on the client's own cores. So the proxy answers
from the files itself, for shardeck and its peer alike, but in `no_index_minio`.
"""

import random
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np

import shardeck
from benches import storage_files as files
from benches.corpus import SEQ_LEN
from benches.harness import Row, drain
from benches.storage_files import BATCH, SEQUENCE_BYTES, loader
from tests.support.store import Bucket, Store, s3_client

DELAY = 0.03


def served(store: Store, folder: Path) -> Bucket:
    bucket = store.bucket()
    store.proxy.serve(bucket.name, folder)
    store.proxy.set(delay=DELAY)
    return bucket


def opened(store: Store, url: str, **options: Any) -> shardeck.Corpus:
    return shardeck.Corpus(url, storage_options=store.storage_options, **options)


def _pool_seconds(options: dict[str, str], bucket: Bucket, folder: Path, threads: int) -> float:
    """For each sequence, once the pool has its connections."""
    client = s3_client(options["endpoint"], threads, options.get("ca_bundle"))
    draws = random.Random(0)
    sizes = [(file.name, file.stat().st_size) for file in sorted(folder.iterdir())]

    def fetch(_: int) -> None:
        key, size = draws.choice(sizes)
        start = draws.randrange(0, size - SEQUENCE_BYTES, 2)
        wanted = f"bytes={start}-{start + SEQUENCE_BYTES - 1}"
        body = client.get_object(Bucket=bucket.name, Key=key, Range=wanted)["Body"]
        np.frombuffer(body.read(), np.uint16).astype(np.int64)

    with ThreadPoolExecutor(threads) as pool:
        drain(pool.map(fetch, range(2 * threads)))
        return timeit(lambda: drain(pool.map(fetch, range(1024))), number=1) / 1024


def _beside_a_pool(
    store: Store, bucket: Bucket, folder: Path, **more: str
) -> tuple[Row, float, float]:
    """The time of a whole epoch, and its requests and bytes, all for each sequence."""
    options = store.storage_options | more
    batches = loader(shardeck.Corpus(bucket.url(), storage_options=options))
    ours = timeit(lambda: drain(batches), number=1)
    counts, sequences = store.proxy.counts(), len(batches.dataset)
    peer, threads = min((_pool_seconds(options, bucket, folder, n), n) for n in (16, 32, 64, 128))
    name, peer_name = "Sequences from a bucket, no index", f"boto3 in {threads} threads"
    row = Row(name, ours / sequences * 1e6, peer * 1e6, "µs/item", peer_name)
    return row, counts.requests / sequences, counts.bytes / sequences


def no_index(scratch: Path, store: Store) -> Iterator[Row]:
    folder = files.many_arrays(scratch)
    speed, requests, size = _beside_a_pool(store, served(store, folder), folder)
    yield speed._replace(faster=5)
    yield Row("Their requests, with the opening", requests, 1.1, "requests/item", at_most=1)
    yield Row("Their bytes", size, SEQUENCE_BYTES, "B/item", "those needed", at_most=1.1)


def no_index_tls(scratch: Path, store: Store) -> Iterator[Row]:
    folder, authority = files.many_arrays(scratch), scratch / "authority.pem"
    secure = {"endpoint": store.proxy.add_tls(authority), "ca_bundle": str(authority)}
    speed, _, _ = _beside_a_pool(store, served(store, folder), folder, **secure)
    yield speed._replace(measure=f"{speed.measure}, over TLS")


def no_index_minio(scratch: Path, store: Store) -> Iterator[Row]:
    folder = files.few_arrays(scratch)
    bucket = store.bucket(folder)
    store.proxy.set(delay=DELAY)
    speed, _, _ = _beside_a_pool(store, bucket, folder)
    yield speed._replace(measure=f"{speed.measure}, from MinIO on the same cores")


def cuts(scratch: Path, store: Store, count: int = 2000) -> Iterator[Row]:
    """It counts the opening, and whatever was read ahead and never used."""
    bucket = served(store, files.large_prefix(scratch))
    drain(islice(loader(opened(store, bucket.url("web")), "cuts"), count // BATCH))
    counts, name = store.proxy.counts(), f'The first {count:,} "cuts" of 3e7 documents in a bucket'
    yield Row(name, counts.requests / count, 4, "requests/item", at_most=1)
    yield Row("Their bytes", counts.bytes / count / 1024, 128, "KiB/item", at_most=1)


def rests(scratch: Path, store: Store, count: int = 400) -> Iterator[Row]:
    """Each stage draws one batch. The second opening finds the index cached."""
    bucket = served(store, files.large_prefix(scratch))
    store.proxy.set()  # only requests are counted
    for stages in (2, 20):
        with tempfile.TemporaryDirectory() as cache:
            for index in ("cold", "cached"):
                tokens, state = opened(store, bucket.url("web"), cache=cache), None
                for stage in range(stages + 1):
                    data = shardeck.Sequences(tokens, SEQ_LEN, shuffle="cuts", after=state)
                    batches = shardeck.DataLoader(data, BATCH, shuffle=True, read_ahead=0)
                    drain(islice(batches, count // BATCH if stage == stages else 1))
                    state = batches.state_dict()
                name = f'"cuts" in a bucket after {stages} rests, with a {index} index'
                yield Row(name, batches.read_stats()["requests"] / count, 0, "requests/item")


def default_tape(scratch: Path, store: Store, count: int = 2000, depth: int = 4) -> Iterator[Row]:
    """A restart, which finds in the cache folder the index that an earlier run read."""
    folder = files.large_prefix(scratch)
    bucket = served(store, folder)
    store.proxy.set()  # only requests are counted
    with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of this tape's cost
        for batches in (count // BATCH + 2 * depth, count // BATCH):
            store.proxy.reset_counts()
            tokens = opened(store, bucket.url("web"), cache=cache)
            drain(islice(loader(tokens, read_ahead=depth), batches))
        requests = store.proxy.counts().requests
    spans = files.first_spans(loader(shardeck.Corpus(folder / "web")).dataset, count)
    name = "The default tape in a bucket, with its index cached"
    yield Row(name, requests / len(spans), 1.2, "requests/span", at_most=1)


def _share_waited(store: Store, folder: Path, seed: int, count: int = 200) -> float:
    tokens = opened(store, served(store, folder).url("web"))
    store.proxy.set(delay=DELAY, slow=0.01, unavailable=0.01, cut_short=0.01, seed=seed)
    batches, waits = iter(loader(tokens, "cuts")), []
    for _ in range(10 + count):
        waits.append(timeit(lambda: next(batches), number=1))
        time.sleep(0.1)
    return sum(waits[10:]) / (sum(waits[10:]) + 0.1 * count)


def faults(scratch: Path, store: Store) -> Iterator[Row]:
    """The worst of several runs, since one run may meet no unlucky read."""
    share = max(_share_waited(store, files.large_prefix(scratch), seed) for seed in range(5))
    name = 'Waiting for "cuts" at 100 ms a batch, while 1% of reads each take 3 s, get 503 or break'
    yield Row(name, 100 * share, 1, "%", at_most=1)
