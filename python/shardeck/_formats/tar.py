"""WebDataset's tar shards. `rust/storage/src/records` has the rules for their members."""

import zlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from shardeck import _core
from shardeck._formats import foreign
from shardeck._formats.parts import Part, Table

#: Some fields, how many records have just those, and the first one's key.
Shape: TypeAlias = tuple[list[str], int, str]
_BLOCK = 512


class Scanned(NamedTuple):
    #: Its table is in memory, and its `index_checksum` is that of the keys.
    part: Part
    #: Each record's, with a NUL after it.
    keys: bytes
    shapes: list[Shape]


def scan(path: str, file: _core.Opened, check: Callable[[], None] = lambda: None) -> Scanned:
    """`check` is called often, and may raise to end the scan."""
    head = file.head[:_BLOCK]
    if head[257:262] != b"ustar" and head != bytes(_BLOCK) and (kind := foreign.identify(file, 1)):
        raise ValueError(f"{path} is not a tar shard: it is {foreign.as_a_shard(kind)}")
    ends, keys, shapes = _core.scan_tar(file, check)
    count, blocks = len(ends) // 4, int.from_bytes(ends[-4:], "little")
    facts = file.size, file.checksum, len(ends), zlib.crc32(keys)
    part = Part(path, "tar", "uint8", blocks, count, count, *facts, table=Table.of(ends))
    return Scanned(part, keys, shapes)
