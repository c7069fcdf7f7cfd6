"""Making a manifest of tar shards, and opening one of a billion records."""

import io
import json
import os
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import shardeck
from benches import corpus, storage_files
from benches import records_files as files
from benches import records_trials as trials
from benches.harness import Row, seconds
from shardeck._files import manifests
from shardeck._formats import Part

_MANY_SHARDS = 100_000
# The size of a table's header, and of the start of a file that its checksum covers.
_HEADER, _HEAD = 64, 4096


def _index(shards: list[Path], scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as empty:  # where no earlier run can be resumed
        files.index(shards, Path(empty, files.MANIFEST))


def _list_members(shards: list[Path]) -> None:
    for path in shards:
        with tarfile.open(path, "r:") as shard:
            shard.getmembers()


def index(scratch: Path, count: int = 400) -> Iterator[Row]:
    """Hard links make a million records. tarfile, whose start-up is not timed, reads fewer."""
    originals = [files.folder(files.tar, scratch) / name for name in files.SHARD_NAMES]
    with tempfile.TemporaryDirectory(dir=scratch) as linked:
        shards = [Path(linked, f"{number:05}.tar") for number in range(count)]
        for number, shard in enumerate(shards):
            os.link(originals[number % files.SHARDS], shard)
        jobs = (partial(_index, some, scratch) for some in (shards, shards[:1]))
        whole, one, peer = seconds(*jobs, partial(_list_members, originals), repeats=3)
    records = count * files.RECORDS_A_SHARD
    times = whole / records * 1e6, peer / files.RECORDS * 1e6
    name = f"`shardeck index` of {records:,} records on a warm disk"
    yield Row(name, *times, "µs/item", "tarfile", faster=30)
    yield Row("The command for one shard", one * 1e3, 0, "ms")


def _vast_manifest(folder: Path, records_a_shard: int) -> Path:
    """One real shard's row, repeated. The other shards are missing, and their table is a hole."""
    folder.mkdir()
    with tarfile.open(first := folder / "000000.tar", "w") as shard:
        for number in range(records_a_shard):
            (member := tarfile.TarInfo(f"{number}.jpg")).size = 1
            shard.addfile(member, io.BytesIO(b"0"))
    files.index([first], manifest := folder / files.MANIFEST)
    line, _, body = manifest.read_bytes().partition(b"\n")
    facts = json.loads(body)
    (row,) = facts.pop("files")
    stretch = row[Part._fields.index("index_size")]
    size, table = _HEADER + _MANY_SHARDS * stretch, folder / facts["table"]["path"]
    os.truncate(table, size)
    with open(table, "rb") as content:
        facts["table"] |= {"size": size, "checksum": zlib.crc32(content.read(_HEAD))}
    facts["bounds"] = [_MANY_SHARDS * bound for bound in facts["bounds"]]
    rows = (
        [f"{number:06}.tar", *row[1:-2], _HEADER + number * stretch, row[-1]]
        for number in range(_MANY_SHARDS)
    )
    manifests.write(str(manifest), int(line.split()[2]), facts, rows)
    return manifest


def _token_manifest(scratch: Path, _: str) -> Path:
    folder = storage_files.hundred_thousand_prefixes(scratch)
    if not (saved := folder / "all.corpus").exists():
        shardeck.Corpus(sorted(folder.glob("*.idx"))).save(saved)  # a list, for the hard links
    return saved


def _open(manifest: Path, records: int | None, _: str) -> tuple[float, float]:
    """The ms and the private MiB that it takes, with one item read."""
    kind = shardeck.Records if records else shardeck.Corpus
    before, started = corpus.counter("status", "RssAnon"), time.perf_counter()
    data = kind(manifest)
    data[0]
    elapsed = time.perf_counter() - started
    assert records is None or len(data) == records
    return elapsed * 1e3, (corpus.counter("status", "RssAnon") - before) / 1024


def opening(scratch: Path) -> Iterator[Row]:
    tokens = trials.result(partial(_token_manifest, scratch), limit=600)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        jobs = {None: partial(_open, tokens, None)}
        for records in (10**7, 10**9):
            manifest = _vast_manifest(Path(folder, str(records)), records // _MANY_SHARDS)
            jobs[records] = partial(_open, manifest, records)
        turns = [{records: trials.result(job) for records, job in jobs.items()} for _ in range(5)]
    for at, (name, unit) in enumerate((("Opening", "ms"), ("Private memory for", "MiB"))):
        peer, *figures = (min(turn[records][at] for turn in turns) for records in jobs)
        for records, figure in zip(("1e7", "1e9"), figures, strict=True):
            measure = f"{name} a manifest of {records} records in 1e5 shards"
            yield Row(measure, figure, peer, unit, "1e5 token files")
