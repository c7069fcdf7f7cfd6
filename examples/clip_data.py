"""Writes scikit-learn's digits, with captions, as tar shards and as MDS shards, for clip.py.

python examples/clip_data.py digits

It stands in for img2dataset and for Mosaic's MDSWriter, so that the example needs neither.
"""

import argparse
import io
import json
import struct
import tarfile
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import shardeck

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CAPTIONS = ("a handwritten {}", "the digit {}", "a scan of the number {}")
SHARD_SIZE, CORRUPT = 200, 123
Digit = tuple[int, np.ndarray, int]


def encode(pixels: np.ndarray, kind: str) -> bytes:
    image, file = Image.fromarray((pixels * 15).astype(np.uint8)), io.BytesIO()
    image.resize((32, 32), Image.Resampling.BILINEAR).save(file, kind)
    return file.getvalue()


def caption(number: int, label: int) -> bytes:
    return CAPTIONS[number % len(CAPTIONS)].format(NAMES[label]).encode()


def write_tar(path: Path, digits: list[Digit]) -> None:
    with tarfile.open(path, "w") as tar:
        for number, pixels, label in digits:
            image = b"<html>Not found</html>" if number == CORRUPT else encode(pixels, "JPEG")
            fields = {"cls": b"%d" % label, "jpg": image, "txt": caption(number, label)}
            for field, content in fields.items():
                member = tarfile.TarInfo(f"{number:06}.{field}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def write_mds(path: Path, digits: list[Digit]) -> dict:
    """Returns the shard's entry in index.json."""
    rows = []
    for number, pixels, label in digits:
        text, image = caption(number, label), encode(pixels, "PNG")
        sizes = struct.pack("<II", len(text), len(image))
        rows.append(sizes + text + image + struct.pack("<q", label))
    config = {
        "column_encodings": ["str", "png", "int"],
        "column_names": ["caption", "image", "label"],
        "column_sizes": [None, None, 8],
        "compression": None,
        "format": "mds",
        "hashes": [],
        "size_limit": None,
        "version": 2,
    }
    text = json.dumps(config).encode()
    offsets = accumulate(map(len, rows), initial=4 * (len(rows) + 2) + len(text))
    header = struct.pack(f"<{len(rows) + 2}I", len(rows), *offsets)
    size = path.write_bytes(header + text + b"".join(rows))
    file = {"basename": path.name, "bytes": size, "hashes": {}}
    return config | {"raw_data": file, "samples": len(rows), "zip_data": None}


def write(folder: Path) -> None:
    bunch = load_digits()
    digits = list(zip(range(len(bunch.target)), bunch.images, bunch.target.tolist(), strict=True))
    shards = [digits[start : start + SHARD_SIZE] for start in range(0, len(digits), SHARD_SIZE)]
    for name in ("tar", "mds"):
        (folder / name).mkdir(parents=True, exist_ok=True)

    for number, shard in enumerate(shards[:6]):
        write_tar(folder / f"tar/{number:05}.tar", shard)
    # Tar shards in a bucket open only through a manifest.
    shardeck.Records(folder / "tar").save(folder / "tar.records")

    entries = [
        write_mds(folder / f"mds/shard.{number:05}.mds", shard)
        for number, shard in enumerate(shards[6:])
    ]
    (folder / "mds/index.json").write_text(json.dumps({"shards": entries, "version": 2}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
