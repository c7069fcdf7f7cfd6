"""The NAME.parquet that img2dataset writes beside each NAME.tar, with a row for each download."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import show
from shardeck._files import Places
from shardeck._formats import tar
from shardeck._formats.parts import Part


def column(places: Places, part: Part, name: str) -> NDArray[Any]:
    """A value for each of a shard's records."""
    path = part.path.removesuffix(".tar") + ".parquet"
    table = _read(places, path, name)
    if "status" in table.column_names:
        table = table.filter(np.array(table["status"].to_pylist(), object) == "success")
    keys = [str(key).encode() for key in table["key"].to_pylist()]
    values: NDArray[Any] = table[name].to_numpy()
    # Usually these are the shard's keys in their order, and the shard need not be read.
    checksum = zlib.crc32(b"\0".join([*keys, b""]))
    if (len(keys), checksum) == (part.documents, part.index_checksum):
        return values
    now = tar.scan(part.path, places.of(part.path).open(part.path, "shard"))
    if now.part.index_checksum != part.index_checksum:
        raise ValueError(f"{part.path} has changed since it was indexed: it has other keys")
    rows = {key: row for row, key in enumerate(each.removeprefix(b"./") for each in keys)}
    if len(rows) < len(keys):
        twice = next(key for row, key in enumerate(keys) if rows.get(key) != row)
        raise ValueError(f"{path} has two rows for the key {show(twice.decode())}")
    try:
        return values[[rows[key.removeprefix(b"./")] for key in now.keys.split(b"\0")[:-1]]]
    except KeyError as error:
        key = show(error.args[0].decode(errors="replace"))
        raise ValueError(f"{path} has no row for the record {key} of {part.path}") from None


def _read(places: Places, path: str, name: str) -> Any:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ImportError("column needs pyarrow: pip install pyarrow") from None
    # All of it at once, since a column is a piece for every hundred rows.
    file = places.of(path).open(path, "shard's .parquet file", 4 << 20)
    try:
        parquet = pq.ParquetFile(pa.BufferReader(file.read(0, file.size)))
        names = parquet.schema_arrow.names
        for lacked in (each for each in (name, "key") if each not in names):
            raise KeyError(f"{path} has no column {show(lacked)}, only {', '.join(names)}")
        return parquet.read(sorted({name, "key", "status"}.intersection(names)), use_threads=False)
    except pa.ArrowException as error:
        raise ValueError(f"{path} is damaged, or its writer was not closed: {error}") from None
