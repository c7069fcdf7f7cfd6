"""The table beside a manifest that says where records, or the documents of bare tokens, end."""

import glob
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from shardeck._base import digest
from shardeck._files import Places, drafts
from shardeck._formats import Part, Table, names

_HEADER, _HEAD = 64, 4096
_BYTES_AT_ONCE = 8 << 20


def write(manifest: str, parts: Sequence[Part], ends_of: Callable[[Part], bytes]) -> list[Part]:
    """The same parts, with one table. Its name follows its content, so it replaces no other."""
    listed = [part for part in parts if part.table]
    if not listed:
        return list(parts)
    facts = [(part.size, part.checksum, part.index_size, part.index_checksum) for part in listed]
    name = digest(np.array(facts, np.uint64).ravel())
    path = f"{manifest}.{name}{names.TABLE_OF_ENDS}"

    def pieces() -> Iterator[bytes]:
        yield f"shardeck table {name}".ljust(_HEADER - 1).encode() + b"\n"
        yield from map(ends_of, listed)

    if not (all(part.table and part.table.path == path for part in listed) and Path(path).exists()):
        drafts.replace(path, pieces())
    table = Table(path, os.path.getsize(path), zlib.crc32(drafts.start_of(path, _HEAD)))
    moved, offset = [], _HEADER
    for part in parts:
        moved.append(part._replace(table=table, table_offset=offset) if part.table else part)
        offset += part.index_size if part.table else 0
    return moved


def remove_others(manifest: str, parts: Sequence[Part]) -> None:
    """Once the manifest that named them has been replaced."""
    kept = {part.table.path for part in parts if part.table}
    for path in glob.glob(f"{glob.escape(manifest)}.{'[0-9a-f]' * 16}{names.TABLE_OF_ENDS}"):
        if path not in kept:
            Path(path).unlink(missing_ok=True)


def reader(places: Places) -> Callable[[Part], bytes]:
    """It gives a part's stretch of its table, and is quickest for parts in their order."""

    @lru_cache(1)
    def block(table: Table, number: int) -> bytes:
        file = places.of(table.path).open(table.path, "table")
        if (file.size, file.checksum) != (table.size, table.checksum):
            raise ValueError(f"{table.path} has changed since its manifest was saved")
        return file.read(number * _BYTES_AT_ONCE, (number + 1) * _BYTES_AT_ONCE)

    def ends_of(part: Part) -> bytes:
        if part.table is None or part.table.in_memory is not None:
            return (part.table and part.table.in_memory) or b""
        start, stop = part.table_offset, part.table_offset + part.index_size
        return b"".join(
            block(part.table, first // _BYTES_AT_ONCE)[max(start - first, 0) : stop - first]
            for first in range(start - start % _BYTES_AT_ONCE, stop, _BYTES_AT_ONCE)
        )

    return ends_of
