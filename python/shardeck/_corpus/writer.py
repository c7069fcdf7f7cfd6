"""Writes Megatron's PREFIX.bin and PREFIX.idx, whose layout `megatron.py` gives."""

import array
import contextlib
import os
import re
import uuid
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from shardeck._base import checks
from shardeck._corpus.megatron import HEADER, MAGIC, TYPES

_MAX_LENGTH = 2**31 - 1


def write(prefix: str, documents: Iterable[Any], dtype: np.dtype[Any]) -> None:
    codes = {name: code for code, name in TYPES.items()}
    if dtype.name not in codes:
        raise ValueError(f"dtype must be one of Megatron's, {', '.join(codes)}, got {dtype}")
    os.makedirs(os.path.dirname(prefix), exist_ok=True)
    _name_old_drafts(prefix)
    draft = f"{prefix}.{uuid.uuid4().hex}"
    tokens_draft, index_draft = f"{draft}.bin.tmp", f"{draft}.idx.tmp"
    try:
        with open(tokens_draft, "wb") as tokens, open(index_draft, "wb") as index:
            lengths = _write_tokens(tokens, documents, dtype)
            index.write(HEADER.pack(MAGIC, 1, codes[dtype.name], len(lengths), len(lengths) + 1))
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


def _name_old_drafts(prefix: str) -> None:
    """They are not removed, since one may belong to a live write on another machine."""
    folder, name = os.path.split(prefix)
    draft = re.compile(re.escape(name) + r"\.[0-9a-f]{32}\.(bin|idx)\.tmp")
    try:
        drafts = sorted(filter(draft.fullmatch, os.listdir(folder)))
    except PermissionError:  # a folder may allow writing alone
        return
    if drafts:
        checks.warn(
            f"another write of {prefix} was killed, or is still running. If it is not running, "
            f"delete its unfinished files from {folder}: {', '.join(drafts)}"
        )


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
