"""The same captioned images in each library's format, written by that library's own writer."""

import io
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import shardeck
from benches import records_trials as trials
from benches.harness import drain
from benches.storage_files import _once

BATCH = 128
#: A shard then holds about 64 MB, as Mosaic's and litData's do by default.
RECORDS_A_SHARD = 2560
SHARDS = 8
RECORDS = SHARDS * RECORDS_A_SHARD
SHARD_NAMES = [f"{number:05}.tar" for number in range(SHARDS)]
MANIFEST = "all.records"


def folder(data: Callable[[Path], Path], scratch: Path) -> Path:
    """Made if need be, in a trial's process; and read, so that the system has it cached."""
    if not (made := scratch / data.__name__).exists():
        trials.result(partial(_make, data, scratch), limit=600)
    for file in filter(Path.is_file, made.rglob("*")):
        with open(file, "rb") as content:
            drain(iter(partial(content.read, 2**20), b""))
    return made


def _make(data: Callable[[Path], Path], scratch: Path, _: str) -> None:
    data(scratch)


def _jpeg(random: np.random.Generator) -> bytes:
    """Blurred noise, with about as much detail as a photograph."""
    side = random.integers(48, 84)
    coarse = Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8))
    coarse.resize((256, 256), Image.Resampling.BICUBIC).save(
        out := io.BytesIO(), "JPEG", quality=82
    )
    return out.getvalue()


def _samples() -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    images = [_jpeg(random) for _ in range(512)]
    for number, image in enumerate(random.integers(len(images), size=RECORDS)):
        yield {"jpg": images[image], "txt": f"a picture of noise, number {number}"}


@_once
def tar(into: Path) -> None:
    import webdataset

    pattern = str(into / "%05d.tar")
    with webdataset.ShardWriter(pattern, maxcount=RECORDS_A_SHARD, verbose=0) as writer:
        for number, sample in enumerate(_samples()):
            writer.write({"__key__": f"{number:09}", **sample})


@_once
def too_many_to_map(into: Path) -> None:
    """Hard links make 12 GB, and the manifest is of their first records."""
    for number in range(20 * SHARDS):
        os.link(tar(into.parent) / SHARD_NAMES[number % SHARDS], into / f"{number:05}.tar")
    index(sorted(into.iterdir()), into / MANIFEST)
    shardeck.Records(into / MANIFEST).split([1, 19])[0].save(into / MANIFEST)


@_once
def mds(into: Path) -> None:
    import streaming

    with streaming.MDSWriter(out=str(into), columns={"jpg": "bytes", "txt": "str"}) as writer:
        for sample in _samples():
            writer.write(sample)


@_once
def chunks(into: Path) -> None:
    from litdata.streaming import Cache

    writer = Cache(str(into), chunk_bytes="64MB")
    for number, sample in enumerate(_samples()):
        writer[number] = sample
    writer.done()
    writer.merge()


def _link_shards(into: Path) -> None:
    original = tar(into.parent.parent)  # `_once` fills a folder two levels down
    for name in SHARD_NAMES:
        os.link(original / name, into / name)


@_once
def prepared_tar(into: Path) -> None:
    """With what `energon prepare` adds."""
    from megatron.energon import BaseWebdatasetFactory

    _link_shards(into)
    BaseWebdatasetFactory.prepare_dataset(
        into, SHARD_NAMES, split_parts_ratio=[("train", 1.0)], workers=1
    )
    kind = "__module__: megatron.energon\n__class__: CrudeWebdataset\n"
    (into / ".nv-meta/dataset.yaml").write_text(kind)


def index(shards: list[Path], manifest: Path) -> None:
    command = [sys.executable, "-m", "shardeck", "index", *shards, "--save", manifest]
    if (done := subprocess.run(command, capture_output=True, text=True, timeout=300)).returncode:
        raise RuntimeError(done.stderr)


@_once
def indexed_tar(into: Path) -> None:
    """With `MANIFEST` and its table."""
    _link_shards(into)
    index([into / name for name in SHARD_NAMES], into / MANIFEST)
