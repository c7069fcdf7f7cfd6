"""Megatron's PREFIX.bin and PREFIX.idx.

The .bin is bare tokens. The .idx is a header and then, with no padding: each sequence's length in
tokens (i32), its offset in bytes (i64), and each document's first sequence (i64) followed by the
number of sequences. A multimodal index ends with a byte a sequence, which nothing marks.
"""

import array
import contextlib
import os
import struct
import uuid
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from shardeck._base import checks
from shardeck._corpus.mapping import check_size, mapped
from shardeck._corpus.parts import Part

MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the token type, the sequences, and the documents plus 1.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_FLOAT_CODES = (6, 7)
_MAX_LENGTH = 2**31 - 1


def index_path(path: str) -> str:
    return path.removesuffix(".bin") + ".idx"


def read(path: str) -> Part:
    name = index_path(path)
    index = mapped(name, "Megatron index")
    header = index[: _HEADER.size].tobytes()
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise ValueError(f"{name} is not a Megatron index: it starts with {header[:9]!r}")
    if len(header) < _HEADER.size:
        raise ValueError(f"{name} is truncated: its {len(header)} bytes are less than a header")
    _, version, code, count, entries = _HEADER.unpack(header)
    if version != 1:
        raise ValueError(f"{name} has version {version} of Megatron's format; only 1 is known")
    if code not in _TYPES:
        kind = "floats, not tokens" if code in _FLOAT_CODES else f"the unknown dtype code {code}"
        raise ValueError(f"{name} is for {kind}")
    offsets_at = _HEADER.size + 4 * count
    groups_at = offsets_at + 8 * count
    end = groups_at + 8 * entries
    if index.size != end + count:
        check_size(name, index, end, "its own header")
    lengths = index[_HEADER.size : offsets_at].view("<i4")
    offsets = index[offsets_at:groups_at].view("<i8")
    groups = index[groups_at:end].view("<i8")

    dtype, data = np.dtype(_TYPES[code]), mapped(path)
    size = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize if count else 0
    check_size(path, data, size, name)
    if (count and offsets[0] != 0) or size % dtype.itemsize:
        raise ValueError(f"{name} is damaged: its first or last offset is wrong")
    return Part(
        "megatron",
        name,
        data.view(dtype),
        indexed=True,
        pieces=count,
        ends=offsets[1:],
        shift=dtype.itemsize.bit_length() - 1,
        lengths=lengths,
        # Some scripts never end a document. GPTDataset then takes each sequence for one.
        groups=None if entries == 1 and groups[0] == 0 else groups,
    )


def write(prefix: str, documents: Iterable[Any], dtype: np.dtype[Any]) -> None:
    codes = {name: code for code, name in _TYPES.items()}
    if dtype.name not in codes:
        raise ValueError(f"dtype must be one of Megatron's, {', '.join(codes)}, got {dtype}")
    os.makedirs(os.path.dirname(prefix), exist_ok=True)
    draft = f"{prefix}.{uuid.uuid4().hex}"
    tokens_draft, index_draft = f"{draft}.bin.tmp", f"{draft}.idx.tmp"
    try:
        with open(tokens_draft, "wb") as tokens, open(index_draft, "wb") as index:
            lengths = _write_tokens(tokens, documents, dtype)
            index.write(_HEADER.pack(MAGIC, 1, codes[dtype.name], len(lengths), len(lengths) + 1))
            _write_offsets(index, lengths, dtype.itemsize)
            for file in (tokens, index):
                file.flush()
                os.fsync(file.fileno())
        # Two files cannot be renamed at once. In this order, no index ever meets other tokens.
        _remove(f"{prefix}.idx")
        os.replace(tokens_draft, f"{prefix}.bin")
        os.replace(index_draft, f"{prefix}.idx")
    finally:
        _remove(tokens_draft)
        _remove(index_draft)


def _write_tokens(
    file: BinaryIO, documents: Iterable[Any], dtype: np.dtype[Any]
) -> "array.array[int]":
    lengths, limits = array.array("i"), np.iinfo(dtype)
    for number, document in enumerate(documents):
        name = f"documents[{number}]"
        tokens = checks.vector(name, document, integers=True)
        if tokens.size > _MAX_LENGTH:
            raise ValueError(f"{name} has {tokens.size:,} tokens; the format holds 2**31 - 1")
        if tokens.size and not np.can_cast(tokens.dtype, dtype):
            for token in (int(tokens.min()), int(tokens.max())):
                if not limits.min <= token <= limits.max:
                    raise ValueError(f"{name} has the token {token}, which {dtype} cannot hold")
        file.write(np.ascontiguousarray(tokens, dtype).data)
        lengths.append(tokens.size)
    return lengths


def _write_offsets(file: BinaryIO, lengths: "array.array[int]", width: int) -> None:
    step, before = 1 << 20, 0
    file.write(lengths)
    for first in range(0, len(lengths), step):
        sizes = np.asarray(lengths[first : first + step], np.int64) * width
        file.write((before + np.cumsum(sizes) - sizes).data)
        before += int(sizes.sum())
    for first in range(0, len(lengths) + 1, step):
        file.write(np.arange(first, min(first + step, len(lengths) + 1), dtype=np.int64).data)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
