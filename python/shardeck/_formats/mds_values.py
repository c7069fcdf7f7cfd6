"""From the bytes of an MDS column to its value. Nothing is unpickled, and images stay bytes."""

import json
import struct
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Decode: TypeAlias = Callable[[bytes], Any]
#: What a damaged value may raise.
FAULTS = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, struct.error)

# An array's own code for its type is its bits, plus 1 if it is signed and 2 if it is a float.
_TYPES = {
    bits + kind: f"{name}{bits}"
    for bits in (8, 16, 32, 64)
    for kind, name in enumerate(("uint", "int", "float"))
    if (bits, name) != (8, "float")
}


def decoder(encoding: str) -> Decode | None:
    """None if the value stays bytes."""
    name, *details = encoding.split(":")
    if name == "ndarray":
        dtype, shape, *_ = *details, "", ""
        return partial(_array, dtype, shape)
    return partial(_number, name) if name in _TYPES.values() else _DECODERS.get(name)


def _number(dtype: str, data: bytes) -> Any:
    (value,) = np.frombuffer(data, dtype)
    return value


def _array(dtype: str, shape: str, data: bytes) -> NDArray[Any]:
    """What the encoding's name leaves open comes first in the data."""
    at = 0 if dtype else 1
    if shape:
        sizes = list(map(int, shape.split(",")))
    else:
        axes, width = data[at] >> 2, 1 << data[at] % 4
        sizes = np.frombuffer(data, f"<u{width}", axes, at + 1).tolist()
        at += 1 + axes * width
    # A copy, since torch wants an array that it may write to.
    return np.frombuffer(data, dtype or _TYPES[data[0]], offset=at).reshape(sizes).copy()


def _pieces(skipped: int, data: bytes) -> list[bytes]:
    """A count, a size for each piece, and the pieces."""
    (count,) = struct.unpack_from("<I", data, skipped)
    sizes = np.frombuffer(data, "<u4", count, skipped + 4).tolist()
    ends = list(accumulate(sizes, initial=skipped + 4 + 4 * count))
    if ends[-1] != len(data):
        raise ValueError("its pieces' sizes do not add up")
    return [data[start:stop] for start, stop in pairwise(ends)]


_DECODERS: dict[str, Decode] = {
    "str": bytes.decode,
    "int": lambda data: struct.unpack("<q", data)[0],
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
    **dict.fromkeys(("list[pil]", "list[jpeg]", "list[png]"), partial(_pieces, 4)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_pieces, 0)),
}
