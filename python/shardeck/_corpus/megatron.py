"""Megatron's PREFIX.bin and PREFIX.idx.

The .bin is bare tokens. The .idx is a header and then, with no padding: each sequence's length in
tokens (i32), its offset in bytes (i64), and each document's first sequence (i64) followed by the
number of sequences. A multimodal index ends with a byte a sequence, which nothing marks.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._corpus import samples
from shardeck._corpus.mapping import check_size, mapped, what_it_is
from shardeck._corpus.parts import Part

MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the token type, the sequences, and the documents plus 1.
HEADER = struct.Struct("<9sQBQQ")
TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
# In Megatron, 6 and 7 are floats.
_DEEPSPEED_TYPES = {6: "uint16", 7: "uint32", 8: "uint64"}
_FAIRSEQ_TYPES = TYPES | {9: "uint32", 10: "uint64"}


def index_path(path: str) -> str:
    return path.removesuffix(".bin") + ".idx"


def read(path: str) -> Part:
    name = index_path(path)
    index = mapped(name, "Megatron index")
    code, count, entries = _header(name, index)
    offsets_at = HEADER.size + 4 * count
    groups_at = offsets_at + 8 * count
    end = groups_at + 8 * entries
    if index.size != end + count:
        check_size(name, index, end, "its own header")
    lengths = index[HEADER.size : offsets_at].view("<i4")
    offsets = index[offsets_at:groups_at].view("<i8")
    groups = index[groups_at:end].view("<i8")

    data = mapped(path)
    last_offset, last_length = (int(offsets[-1]), int(lengths[-1])) if count else (0, 0)
    dtype = _token_type(name, code, data, last_offset, last_length)
    size = last_offset + last_length * dtype.itemsize
    if data.size > size and (data.size - size) % 2**32 == 0:
        raise ValueError(
            f"{name} has offsets that wrapped around at 32 bits, as some old writers' did past "
            f"2 GiB. Write it again with a current one, or {_without_index(path, dtype.name)}"
        )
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


def _header(name: str, index: NDArray[np.uint8]) -> tuple[int, int, int]:
    header = index[: HEADER.size].tobytes()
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


def _token_type(
    name: str, code: int, data: NDArray[np.uint8], last_offset: int, last_length: int
) -> np.dtype[Any]:
    """Where Megatron and DeepSpeed mean different types by a code, the tokens tell which."""

    def fits(dtype: str) -> bool:
        width = np.dtype(dtype).itemsize
        return data.size == last_offset + last_length * width and data.size % width == 0

    own, other = TYPES.get(code), _DEEPSPEED_TYPES.get(code)
    if own is not None:
        return np.dtype(other if other and fits(other) and not fits(own) else own)
    if other and fits(other):
        # The bits of a float32 are a number beyond any vocabulary.
        if samples.sample(data.view(other)).max(initial=0) < samples.TOKEN_LIMIT:
            return np.dtype(other)
    elif not (fits("float32") or fits("float64")):
        return np.dtype(other)  # so that the file's size is reported
    raise ValueError(f"{name} is for floats, not tokens")


def _without_index(path: str, dtype: str) -> str:
    return f'open {path} with format="flat", dtype="{dtype}" and the eos that ends a document'
