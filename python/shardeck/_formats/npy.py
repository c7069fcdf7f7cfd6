"""numpy's NAME.npy: one run of tokens, or a row for each document."""

import io
import math
import tokenize
from typing import Any

import numpy as np
from numpy.lib import format as npy

from shardeck._core import Opened
from shardeck._formats.foreign import check_size
from shardeck._formats.parts import Part, TokenFile, is_token_type


def read(file: TokenFile) -> Part | None:
    path, data = file.path, file.data
    if not is_one(data):
        return None
    header, shape, by_columns, dtype = header_of(path, data)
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


def is_one(data: Opened) -> bool:
    return data.head.startswith(npy.MAGIC_PREFIX)


def header_of(path: str, data: Opened) -> tuple[int, tuple[int, ...], bool, np.dtype[Any]]:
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
