"""Files with no document index: llm.c's, numpy's, and bare tokens."""

import io
import struct
import tokenize
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardeck._corpus import megatron
from shardeck._corpus.mapping import check_size, mapped
from shardeck._corpus.parts import Part, is_token_type

# llm.c's header is 256 int32s: the magic, the version, the tokens, and zeros.
_LLMC_HEADER = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_MAGICS = tuple(struct.pack("<i", magic) for magic, _ in _LLMC_TYPES)
_FOREIGN = {
    megatron.MAGIC: "a Megatron index",
    b"version https://git-lfs": "a Git LFS pointer",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file (see Corpus.from_arrow)",
    b"\xff\xff\xff\xff": "an Arrow stream (see Corpus.from_arrow)",
    b"PK\x03\x04": "a zip archive or a torch checkpoint",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\0": "compressed with xz",
    b"\x89HDF": "an HDF5 file",
}


def read(path: str, format: str | None, dtype: np.dtype[Any] | None) -> Part:
    data = mapped(path)
    start = data[:32].tobytes()
    if start.startswith(npy.MAGIC_PREFIX) and format != "llm.c":
        return Part("npy", path, _npy_tokens(path, data))
    if start.startswith(_LLMC_MAGICS) and format != "npy":
        return Part("llm.c", path, _llmc_tokens(path, data))
    if format in ("npy", "llm.c"):
        raise ValueError(f"{path} has no {format} header: it starts with {start[:8]!r}")
    if format is None:
        _check_may_be_tokens(path, start)
    if dtype is None:
        index = f", nor an index {megatron.index_path(path)}" if path.endswith(".bin") else ""
        raise ValueError(
            f"{path} has no header{index}, so its token size cannot be known. If it is bare "
            "tokens, pass dtype, such as 'uint16' or 'uint32'"
        )
    if data.size % dtype.itemsize:
        raise ValueError(f"{path} is truncated or is not {dtype}: it has {data.size:,} bytes")
    return Part("flat", path, data.view(dtype))


def _check_may_be_tokens(path: str, start: bytes) -> None:
    kind = next((kind for magic, kind in _FOREIGN.items() if start.startswith(magic)), None)
    if kind or not path.endswith((".bin", ".npy")):
        raise ValueError(
            f"{path} is not a token file: {f'it is {kind}' if kind else 'its format is unknown'}. "
            'If it really is bare tokens, pass format="flat" and dtype'
        )


def _llmc_tokens(path: str, data: NDArray[np.uint8]) -> NDArray[Any]:
    if data.size < _LLMC_HEADER:
        raise ValueError(f"{path} is truncated: its {data.size} bytes are less than a header")
    magic, version, count = struct.unpack("<iiI", data[:12].tobytes())
    if (magic, version) not in _LLMC_TYPES:
        raise ValueError(f"{path} has the unknown version {version} of llm.c's format {magic}")
    dtype = np.dtype(_LLMC_TYPES[magic, version])
    check_size(path, data, _LLMC_HEADER + count * dtype.itemsize, "its own header")
    return data[_LLMC_HEADER:].view(dtype)


def _npy_tokens(path: str, data: NDArray[np.uint8]) -> NDArray[Any]:
    header = io.BytesIO(data[:4096].tobytes())
    try:
        major, _ = npy.read_magic(header)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major} is unknown")
        parse = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, _, dtype = parse(header)
    except (ValueError, TypeError, SyntaxError, IndexError, tokenize.TokenError) as error:
        raise ValueError(f"{path} has a truncated or damaged npy header: {error}") from None
    if len(shape) != 1 or not is_token_type(dtype):
        raise ValueError(
            f"{path} must hold little-endian integers in one dimension, but has {dtype} "
            f"of shape {shape}"
        )
    check_size(path, data, header.tell() + shape[0] * dtype.itemsize, "its own header")
    return data[header.tell() :].view(dtype)
