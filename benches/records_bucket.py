"""Records from a store that is 30 ms away, beside peers that start with an empty cache.

The proxy answers from the files itself, on the readers' own cores. It does not limit a connection's
speed as a real store does, which favours those that download whole shards. But it reads all of a
response before it sends any, which delays their first batch.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import shardeck
from benches import records_files as files
from benches import records_trials as trials
from benches.harness import Row, drain, seconds
from benches.records_files import BATCH, RECORDS, folder
from benches.records_readers import ENERGON, LITDATA, PEERS, Place, Reader, ours
from benches.records_speed import beside_peers, charted, epochs, in_turns
from benches.storage_bucket import served
from tests.support.store import Store, running_store

CHUNK = 16
_AUTHORITY_VARIABLES = ("AWS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
# Or the proxy would spend most of its time on fresh memory for each whole shard that it sends.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
_OPEN_LOADERS: list[Any] = []


class Remote:
    """The data's folder as a bucket."""

    def __init__(self, scratch: Path, store: Store) -> None:
        self.scratch, self.proxy, self._bucket = scratch, store.proxy, served(store, scratch)
        authority = scratch / "authority.pem"
        self._secure = {"AWS_ENDPOINT_URL": store.proxy.add_tls(authority)}
        self._secure |= dict.fromkeys(_AUTHORITY_VARIABLES, str(authority))
        os.environ |= store.environment
        #: No reader can get an epoch sooner. Timing it also gives the proxy its memory.
        self.curl_seconds = {link: seconds(self._download)[0] for link, _ in self.links()}

    def url(self, data: Callable[[Path], Path]) -> str:
        return self._bucket.url(folder(data, self.scratch).name)

    def links(self) -> Iterator[tuple[str, list[Reader]]]:
        """Turns each on, and gives its peers. TLS slows the proxy, but litData refuses HTTP."""
        yield "HTTP", [peer for peer in PEERS if peer != LITDATA]
        with patch.dict(os.environ, self._secure):
            yield "TLS", [LITDATA]

    def _download(self) -> None:
        shards = Place(self._bucket.url(files.tar.__name__), "").shards
        command = ["curl", "--no-progress-meter", "--fail", "--parallel", "--parallel-immediate"]
        subprocess.run([*command, *shards], stdout=subprocess.DEVNULL, check=True, timeout=60)


@contextmanager
def running_remote(scratch: Path) -> Iterator[Remote]:
    for reader in (*PEERS, *ours()):  # The proxy must not list a folder that is being written.
        folder(reader.data, scratch)
    with patch.dict(os.environ), ExitStack() as stack:
        with patch.dict(os.environ, _KEEP_MEMORY):
            store = stack.enter_context(running_store())
        yield Remote(scratch, store)


def bucket(remote: Remote) -> Iterator[Row]:
    def measure(reader: Reader) -> tuple[float, ...]:
        return trials.result(partial(epochs, reader, remote.url(reader.data), 1, 15))

    chunked, shuffled = _chunked_and_shuffled()
    for link, peers in remote.links():
        figures = in_turns([*chunked, *shuffled, *peers], measure, turns=2)
        name = f"The opening and an epoch from a bucket, by {link}"
        rows = beside_peers(name, chunked, figures, 0, "µs/item", 4)
        yield from (
            charted(rows, f"Records from a bucket\nchunk={CHUNK}") if link == "HTTP" else rows
        )
        rows = beside_peers(name, shuffled, figures, 0, "µs/item", 1)
        yield from (row for row in rows if row.faster)
        times = *figures[chunked[0]], remote.curl_seconds[link] / RECORDS * 1e6
        yield Row(f"{name}, {chunked[0].name}", *times, "µs/item", "curl of all shards at once")


def _chunked_and_shuffled() -> tuple[list[Reader], list[Reader]]:
    return (
        [reader._replace(name=f"{reader.name}, chunk={CHUNK}") for reader in ours(chunk=CHUNK)],
        [reader._replace(name=f"{reader.name}, fully shuffled") for reader in ours()],
    )


def _state(reader: Reader, path: str, done: int, cache: str) -> Any:
    if reader.save is None:
        return done
    loader = reader.loader(Place(path, cache))
    drain(islice(_running := iter(loader), done))
    return getattr(loader, reader.save)()


def _first_batch(reader: Reader, path: str, state: Any, cache: str) -> float:
    started = time.perf_counter()
    loader = reader.loader(Place(path, cache))
    batches = iter(loader if state is None else reader.resume(loader, state))
    assert len(next(batches)["jpg"]) == BATCH
    _OPEN_LOADERS.append(batches)  # some loaders wait for their downloads as they close
    return time.perf_counter() - started


def _save(url: str, path: str, _: str) -> None:
    shardeck.Records(url).save(path)


def _from_manifest(loader: Callable[..., Any], path: str, place: Place) -> Any:
    folder, name = os.path.split(path)
    return loader(place._replace(path=folder), name=name)


def _soonest(name: str, remote: Remote, done: int) -> Iterator[Row]:
    """The proxy counts all of a response that has begun, even if only its start has been read."""
    chunked, shuffled = _chunked_and_shuffled()
    mine, states = [*chunked, *shuffled], {}
    for reader, opened in zip(chunked, (files.MANIFEST, ""), strict=True):
        path = str(remote.scratch / f"{reader.data.__name__}.records")
        trials.result(partial(_save, os.path.join(remote.url(reader.data), opened), path))
        loader = partial(_from_manifest, ours(chunk=CHUNK)[1].loader, path)
        mine.append(reader._replace(name=f"{reader.name}, a local manifest", loader=loader))

    def measure(reader: Reader) -> tuple[float, float]:
        url = remote.url(reader.data)
        if done and reader not in states:
            # Energon's state names no place, and it would take a minute to get there in a bucket.
            path = str(folder(reader.data, remote.scratch)) if reader == ENERGON else url
            states[reader] = trials.result(partial(_state, reader, path, done))
        remote.proxy.reset_counts()
        with trials.trial(partial(_first_batch, reader, url, states.get(reader))) as elapsed:
            return elapsed * 1e3, remote.proxy.counts().bytes / 1e6

    for link, peers in remote.links():
        figures = in_turns([*mine, *peers], measure)
        yield from beside_peers(f"{name}, by {link}", mine, figures, 0, "ms", 3)
        yield from beside_peers("Fetched by then", mine[:1], figures, 1, "MB", None)
        most = max(figures[reader][1] for reader in mine)
        yield Row("Fetched by then, in either format and order", most, 10, "MB", at_most=1)


def first_batch(remote: Remote) -> Iterator[Row]:
    return _soonest("From opening a bucket to the first batch", remote, 0)


def resume(remote: Remote) -> Iterator[Row]:
    """webdataset and wids save no state. One skips batches, and the other indices."""
    done = RECORDS * 9 // 10 // BATCH
    return _soonest("From opening a bucket to the batch after 90%", remote, done)
