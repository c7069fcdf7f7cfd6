"""Mosaic's MDS shards, and the index.json that lists them.

A shard has a count, an offset for each record and one for the end, all as u32s, and then its
settings as JSON.
"""

import struct
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

from shardeck._base import checks, from_json, show
from shardeck._files import Place, manifests
from shardeck._formats import foreign
from shardeck._formats.parts import Layout, Part

INDEX = "index.json"
_LONGEST_SETTINGS, _LONGEST_INDEX = 16 << 20, 1 << 30
_SAMPLED, _MOST_GUESSED = 4096, 64 << 10


class Listed(NamedTuple):
    """What index.json says of a shard."""

    path: str
    records: int
    size: int
    #: The compressed file's path, if the writer made one.
    packed: str | None


def read(place: Place, path: str, listed: Listed | None) -> Part:
    # With the count known, the first read usually brings all that is needed.
    guess = 4 * listed.records + 2 * _SAMPLED if listed else 0
    file = place.open(path, "shard", min(max(guess, 0), _MOST_GUESSED))
    count, first = struct.unpack("<II", file.head[:8].ljust(8, b"\0"))
    settings_at = 4 * (count + 2)
    if file.size >= 2**32:
        raise ValueError(
            f"{path} has {file.size:,} bytes, so its offsets have wrapped at 4 GiB: write it "
            "again, with a smaller size_limit"
        )
    if not settings_at < first <= min(file.size, settings_at + _LONGEST_SETTINGS):
        kind = foreign.identify(file, 1)
        cause = f"it is {foreign.as_a_shard(kind)}" if kind else f"it claims {count:,} records"
        raise ValueError(f"{path} is not an MDS shard, or is damaged: {cause}")
    rest = file.read(settings_at - 4, first + _SAMPLED)
    foreign.check_size(path, file, int.from_bytes(rest[:4], "little"), "its offsets")
    try:
        layout = _layout_in(rest[4 : 4 + first - settings_at])
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: it has no list of columns ({error!r:.200})") from None
    # Where records have one size, the head holds only offsets that other shards have too.
    facts = file.size, file.checksum, 0, zlib.crc32(rest[4:])
    return Part(path, "mds", "uint8", file.size - first, count, count, *facts, layout=layout)


@lru_cache(16)
def _layout_in(settings: bytes) -> Layout:
    found = from_json(settings)
    lists = (found[f"column_{what}"] for what in ("names", "encodings", "sizes"))
    return checked_layout(zip(*lists, strict=True))


def checked_layout(columns: Any) -> Layout:
    layout = []
    for name, encoding, size in columns:
        if not (isinstance(name, str) and isinstance(encoding, str)):
            raise ValueError(f"a column is {show(name)}, in the encoding {show(encoding)}")
        layout.append((name, encoding, checks.integer("a column's size", size) if size else None))
    return tuple(layout)


def listed_in(place: Place, index: str) -> list[Listed]:
    file, folder = place.open(index, ahead=4 << 20), index.removesuffix(INDEX)

    def listed(shard: Any) -> Listed:
        if shard["format"] != "mds":
            raise ValueError(f"it lists shards of the format {show(shard['format'])}")
        raw, packed = shard["raw_data"], shard.get("zip_data")
        packed = packed and manifests.located(packed["basename"], folder)
        path = manifests.located(raw["basename"], folder)
        return Listed(path, int(shard["samples"]), int(raw["bytes"]), packed)

    try:
        return list(map(listed, from_json(file.read(0, _LONGEST_INDEX))["shards"]))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as e:
        raise ValueError(
            f"{index} is not an index of MDS shards, or is damaged ({e!r:.200}). To read them "
            f"without it, open {folder}*.mds"
        ) from None
