"""Files with no index beside them: llm.c's, numpy's, and bare tokens."""

import io
import math
import struct
import tokenize
from typing import Any

import numpy as np
from numpy.lib import format as npy

from shardeck._core import Opened
from shardeck._files import Place
from shardeck._formats import foreign, megatron
from shardeck._formats.parts import Part, is_token_type
from shardeck._formats.sizes import check_size, what_it_is

# llm.c's header is 256 int32s: the magic, the version, the tokens, and zeros.
_LLMC_HEADER = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_MAGICS = tuple(struct.pack("<i", magic) for magic, _ in _LLMC_TYPES)


def read(
    place: Place, path: str, format: str | None, dtype: np.dtype[Any] | None
) -> tuple[Part, list[Opened]]:
    data = place.open(path)
    return _part(path, data, format, dtype)._replace(size=data.size, checksum=data.checksum), [data]


def _part(path: str, data: Opened, format: str | None, dtype: np.dtype[Any] | None) -> Part:
    start = data.head[: foreign.START]
    if is_npy(data) and format != "llm.c":
        return _npy(path, data)
    if start.startswith(_LLMC_MAGICS) and format != "npy":
        return _llmc(path, data)
    if format in ("npy", "llm.c"):
        raise ValueError(
            f"{path} has no {format} header: it starts with {start[:8]!r}{what_it_is(data)}"
        )
    _check_may_be_tokens(path, start, data.size, format, dtype)
    if dtype is None:
        index = f", nor an index {megatron.index_path(path)}" if path.endswith(".bin") else ""
        raise ValueError(
            f"{path} has no header{index}, so its token size cannot be known. If it is bare "
            "tokens, pass dtype, such as 'uint16' or 'uint32'"
        )
    if data.size % dtype.itemsize:
        hint = ". Leave a mask out with a glob, and pass it as loss_masks" * (max(start) <= 1)
        raise ValueError(f"{path} is truncated or is not {dtype}: it has {data.size:,} bytes{hint}")
    return Part(path, "flat", dtype.name, data.size // dtype.itemsize)


def _check_may_be_tokens(
    path: str, start: bytes, size: int, format: str | None, dtype: np.dtype[Any] | None
) -> None:
    width = None if dtype is None else dtype.itemsize
    kind = foreign.identify(start, size, width)
    # A corpus of bytes may start with a web page.
    if kind is foreign.POINTER or (kind is foreign.WEB_PAGE and width != 1):
        raise ValueError(f"{path} is not a token file: it is {kind}")
    if format is None and (kind or not path.endswith((".bin", ".npy"))):
        raise ValueError(
            f"{path} is not a token file: {f'it is {kind}' if kind else 'its format is unknown'}. "
            'If it really is bare tokens, pass format="flat" and dtype'
        )


def _llmc(path: str, data: Opened) -> Part:
    if data.size < _LLMC_HEADER:
        raise ValueError(f"{path} is truncated: its {data.size} bytes are less than a header")
    magic, version, count = struct.unpack("<iiI", data.head[:12])
    if (magic, version) not in _LLMC_TYPES:
        raise ValueError(f"{path} has the unknown version {version} of llm.c's format {magic}")
    dtype = np.dtype(_LLMC_TYPES[magic, version])
    check_size(path, data, _LLMC_HEADER + count * dtype.itemsize, "its own header")
    return Part(path, "llm.c", dtype.name, count)


def is_npy(data: Opened) -> bool:
    return data.head.startswith(npy.MAGIC_PREFIX)


def npy_header(path: str, data: Opened) -> tuple[int, tuple[int, ...], bool, np.dtype[Any]]:
    """Its size, the array's shape, whether that is in Fortran order, and its type."""
    header = io.BytesIO(data.head)
    try:
        major, _ = npy.read_magic(header)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major} is unknown")
        parse = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, by_columns, dtype = parse(header)
    except (ValueError, TypeError, SyntaxError, IndexError, tokenize.TokenError) as error:
        raise ValueError(f"{path} has a truncated or damaged npy header: {error}") from None
    return header.tell(), shape, by_columns, dtype


def _npy(path: str, data: Opened) -> Part:
    header, shape, by_columns, dtype = npy_header(path, data)
    has_rows = len(shape) == 2 and shape[0] >= 0 and shape[1] > 1
    if not (len(shape) == 1 or has_rows) or not is_token_type(dtype):
        raise ValueError(
            f"{path} must hold little-endian integers in one dimension, or in rows of two or more, "
            f"but has {dtype} of shape {shape}. If it is not tokens, leave it out with a glob"
        )
    if has_rows and by_columns:
        raise ValueError(
            f"{path} is in Fortran order, so a row's tokens are not together: save "
            "np.ascontiguousarray of it"
        )
    check_size(path, data, header + math.prod(shape) * dtype.itemsize, "its own header")
    rows = (shape[0], shape[0]) if has_rows else (None, 1)
    return Part(path, "npy", dtype.name, math.prod(shape), *rows)
