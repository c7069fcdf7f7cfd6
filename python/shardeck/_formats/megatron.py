"""Megatron's PREFIX.bin and PREFIX.idx.

The .bin is bare tokens. The .idx is a header and then, with no padding: each sequence's length in
tokens (i32), its offset in bytes (i64), and each document's first sequence (i64) followed by the
number of sequences. A multimodal index ends with a byte a sequence, which nothing marks.
"""

import os
import struct

import numpy as np

from shardeck._core import Opened
from shardeck._formats.foreign import TOKEN_LIMIT, check_size, sample, what_it_is
from shardeck._formats.parts import Part, TokenFile

MAGIC = b"MMIDIDX\0\0"
#: `Corpus.write` leaves this and some commands in an index's place while it renames the files.
UNFINISHED = b"shardeck was replacing these files. To finish, run: "
# The magic, the version, the token type, the sequences, and the documents plus 1.
HEADER = struct.Struct("<9sQBQQ")
TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
# In Megatron, 6 and 7 are floats.
_DEEPSPEED_TYPES = {6: "uint16", 7: "uint32", 8: "uint64"}
_FAIRSEQ_TYPES = TYPES | {9: "uint32", 10: "uint64"}


def index_path(path: str) -> str:
    return path.removesuffix(".bin") + ".idx"


def read(file: TokenFile) -> Part | None:
    path, name = file.path, index_path(file.path)
    if not (file.format or (path.endswith(".bin") and file.place.has(name))):
        return None
    index = file.index = file.place.open(name, "Megatron index")
    code, count, entries = _header(name, index)
    offsets_at = HEADER.size + 4 * count
    groups_at = offsets_at + 8 * count
    end = groups_at + 8 * entries
    if index.size != end + count:
        check_size(name, index, end, "its own header")
    last_length = first_offset = last_offset = first_group = 0
    if count:  # One array's last entry lies beside the next one's first, so one read has both.
        last_length, first_offset = struct.unpack("<iq", index.read(offsets_at - 4, offsets_at + 8))
        ends = index.read(groups_at - 8, groups_at + 8).ljust(16, b"\0")
        last_offset, first_group = struct.unpack("<qq", ends)
    last_group = struct.unpack("<q", index.read(end - 8, end))[0] if entries else -1

    data = file.data
    dtype = np.dtype(_token_type(name, code, data, last_offset, last_length))
    size = last_offset + last_length * dtype.itemsize
    if data.size > size and (data.size - size) % 2**32 == 0:
        raise ValueError(
            f"{name} has offsets that wrapped around at 32 bits, as some old writers' did past "
            f"2 GiB. Write it again with a current one, or {_without_index(path, dtype.name)}"
        )
    check_size(path, data, size, name)
    if first_offset or size % dtype.itemsize:
        raise ValueError(f"{name} is damaged: its first or last offset is wrong")
    # Some scripts never end a document. GPTDataset then takes each sequence for one.
    has_groups = (entries, last_group) != (1, 0)
    if has_groups and (first_group, last_group) != (0, count):
        raise ValueError(f"{name} is damaged: its documents do not cover its tokens")
    documents = entries - 1 if has_groups else count
    return Part(path, "megatron", dtype.name, size // dtype.itemsize, documents, count)


def _header(name: str, index: Opened) -> tuple[int, int, int]:
    header = index.head[: HEADER.size]
    if index.head.startswith(UNFINISHED):
        raise ValueError(
            f"Corpus.write was killed while it renamed the files of {name}, or is doing so now. "
            "The new ones are whole. To finish, run these in that folder, and pass over a file "
            f"that has been moved already: {os.fsdecode(index.head.removeprefix(UNFINISHED))}"
        )
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise ValueError(
            f"{name} is not a Megatron index: it starts with {header[:9]!r}{what_it_is(index)}"
        )
    if len(header) < HEADER.size:
        raise ValueError(f"{name} is truncated: its {len(header)} bytes are less than a header")
    _, version, code, count, entries = HEADER.unpack(header)
    if version != 1:
        raise ValueError(f"{name} has version {version} of Megatron's format; only 1 is known")
    # fairseq's has the same magic, but neither the documents nor their count.
    if index.size == HEADER.size - 8 + 12 * count and code in _FAIRSEQ_TYPES:
        advice = _without_index(name.removesuffix(".idx") + ".bin", _FAIRSEQ_TYPES[code])
        raise ValueError(f"{name} is fairseq's index, which has no table of documents: {advice}")
    if code not in TYPES and code not in _DEEPSPEED_TYPES:
        raise ValueError(f"{name} is for the unknown dtype code {code}")
    return code, count, entries


def _token_type(name: str, code: int, data: Opened, last_offset: int, last_length: int) -> str:
    """Where Megatron and DeepSpeed mean different types by a code, the tokens tell which."""

    def fits(dtype: str) -> bool:
        width = np.dtype(dtype).itemsize
        return data.size == last_offset + last_length * width and data.size % width == 0

    if own := TYPES.get(code):
        other = _DEEPSPEED_TYPES.get(code, own)
        return other if fits(other) and not fits(own) else own
    if fits(other := _DEEPSPEED_TYPES[code]):
        # The bits of a float32 are a number beyond any vocabulary.
        if sample(data.read, data.size, other).max(initial=0) < TOKEN_LIMIT:
            return other
    elif not (fits("float32") or fits("float64")):
        return other  # so that the file's size is reported
    raise ValueError(f"{name} is for floats, not tokens")


def _without_index(path: str, dtype: str) -> str:
    return f'open {path} with format="flat", dtype="{dtype}" and the eos that ends a document'
