"""Small token files in every format, written without shardeck."""

import struct
from itertools import accumulate, pairwise

import numpy as np

MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def numbered(lengths):
    """Documents in which no two tokens are equal."""
    return [list(range(*ends)) for ends in pairwise(accumulate(lengths, initial=0))]


def joined(documents, dtype):
    return np.array([token for document in documents for token in document], dtype)


def megatron_index(prefix, lengths, dtype, groups=None):
    lengths, width = np.asarray(lengths, np.int64), np.dtype(dtype).itemsize
    groups = np.arange(len(lengths) + 1) if groups is None else np.asarray(groups)
    header = struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(groups))
    arrays = (lengths.astype("<i4"), (lengths.cumsum() - lengths) * width, groups.astype("<i8"))
    index = prefix.with_name(f"{prefix.name}.idx")
    index.write_bytes(b"MMIDIDX\0\0" + header + b"".join(array.tobytes() for array in arrays))
    return index


def megatron(prefix, documents, dtype="int32", groups=None):
    joined(documents, dtype).tofile(f"{prefix}.bin")
    return megatron_index(prefix, list(map(len, documents)), dtype, groups)


def sparse(prefix, lengths):
    """Its tokens are all 0, and take no room."""
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(int(np.sum(lengths)))
    return megatron_index(prefix, lengths, "uint8")


def megatron_with_code(prefix, documents, dtype, code):
    """As forks write it, which have other types and other codes for them."""
    joined(documents, dtype).tofile(f"{prefix}.bin")
    index = megatron_index(prefix, list(map(len, documents)), f"int{8 * np.dtype(dtype).itemsize}")
    written = index.read_bytes()
    index.write_bytes(written[:17] + bytes([code]) + written[18:])
    return index


def datatrove(prefix, documents, dtype="uint32"):
    joined(documents, dtype).tofile(f"{prefix}.ds")
    np.cumsum(list(map(len, documents)), dtype="<u8").tofile(f"{prefix}.ds.index")
    return prefix.with_name(f"{prefix.name}.ds")


def llmc(prefix, documents, dtype="uint16"):
    tokens, header = joined(documents, dtype), np.zeros(256, "<i4")
    header[:3] = (*{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(tokens))
    path = prefix.with_name(f"{prefix.name}.bin")
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path


def npy(prefix, documents, dtype="int32"):
    np.save(f"{prefix}.npy", joined(documents, dtype))
    return prefix.with_name(f"{prefix.name}.npy")


def bare(path, documents, dtype="uint16"):
    joined(documents, dtype).tofile(path)
    return path


def as_lists(item):
    if isinstance(item, dict):
        return {name: values.tolist() for name, values in item.items()}
    return [document.tolist() for document in item]
