"""Writes Megatron's PREFIX.bin and PREFIX.idx, whose layout `megatron.py` gives, and any mask."""

import array
import contextlib
import os
import re
import uuid
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from shardeck._base import checks
from shardeck._corpus import loss_masks
from shardeck._corpus.megatron import HEADER, MAGIC, TYPES
from shardeck._corpus.written import Batch

_MAX_LENGTH = 2**31 - 1
_CODES = {name: code for code, name in TYPES.items()}
_MASK = ".bin" + loss_masks.SUFFIX


def write(
    prefix: str, documents: Iterator[Batch], dtype: np.dtype[Any], masks: Iterator[Batch] | None
) -> None:
    if dtype.name not in _CODES:
        raise ValueError(f"dtype must be one of Megatron's, {', '.join(_CODES)}, got {dtype}")
    os.makedirs(os.path.dirname(prefix), exist_ok=True)
    _name_old_drafts(prefix)
    draft = f"{prefix}.{uuid.uuid4().hex}"
    drafts = {end: f"{draft}{end}.tmp" for end in [_MASK] * (masks is not None) + [".bin", ".idx"]}
    try:
        with contextlib.ExitStack() as stack:
            files = {end: stack.enter_context(open(path, "wb")) for end, path in drafts.items()}
            mask_writer = None if masks is None else _MaskWriter(files[_MASK], masks)
            _write_all(files[".bin"], files[".idx"], documents, dtype, mask_writer)
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        # Files cannot be renamed at once. In this order, no index ever meets other tokens or masks.
        _remove(f"{prefix}.idx")
        _remove(prefix + _MASK)
        for end, path in drafts.items():
            os.replace(path, prefix + end)
    finally:
        for path in drafts.values():
            _remove(path)


def _write_all(
    tokens: BinaryIO,
    index: BinaryIO,
    documents: Iterator[Batch],
    dtype: np.dtype[Any],
    masks: "_MaskWriter | None",
) -> None:
    lengths = array.array("i")
    for batch in documents:
        _write_tokens(tokens, batch, dtype)
        lengths.extend(batch.lengths)
        if masks:
            masks.follow(batch)
    if masks:
        masks.finish(len(lengths))
    index.write(HEADER.pack(MAGIC, 1, _CODES[dtype.name], len(lengths), len(lengths) + 1))
    _write_offsets(index, lengths, dtype.itemsize)


def _name_old_drafts(prefix: str) -> None:
    """They are not removed, since one may belong to a live write on another machine."""
    folder, name = os.path.split(prefix)
    draft = re.compile(re.escape(name) + r"\.[0-9a-f]{32}\.(bin|idx|bin\.loss)\.tmp")
    try:
        drafts = sorted(filter(draft.fullmatch, os.listdir(folder)))
    except PermissionError:  # a folder may allow writing alone
        return
    if drafts:
        checks.warn(
            f"another write of {prefix} was killed, or is still running. If it is not running, "
            f"delete its unfinished files from {folder}: {', '.join(drafts)}"
        )


def _write_tokens(file: BinaryIO, batch: Batch, dtype: np.dtype[Any]) -> None:
    tokens = batch.values
    if tokens.size > _MAX_LENGTH and (longest := max(batch.lengths)) > _MAX_LENGTH:
        name = f"documents[{batch.first + batch.lengths.index(longest)}]"
        raise ValueError(f"{name} has {longest:,} tokens; the format holds 2**31 - 1")
    if tokens.size and not np.can_cast(tokens.dtype, dtype):
        limits = np.iinfo(dtype)
        for token in (int(tokens.min()), int(tokens.max())):
            if not limits.min <= token <= limits.max:
                name = batch.name_of(int((tokens == token).argmax()))
                raise ValueError(f"{name} has the token {token}, which {dtype} cannot hold")
    file.write(np.ascontiguousarray(tokens, dtype).data)


class _MaskWriter:
    """It keeps in step with the documents, since both may come from one generator."""

    def __init__(self, file: BinaryIO, masks: Iterator[Batch]) -> None:
        self._file, self._masks = file, masks
        #: The lengths of the masks that have been written ahead of their documents.
        self._ahead: deque[int] = deque()

    def follow(self, documents: Batch) -> None:
        while len(self._ahead) < len(documents.lengths):
            if (masks := next(self._masks, None)) is None:
                count = documents.first + len(self._ahead)
                raise ValueError(
                    f"loss_masks has only {count:,} masks, and there are more documents"
                )
            if (at := loss_masks.first_stray(masks.values)) is not None:
                loss_masks.check_values(masks.name_of(at), masks.values)
            self._file.write(np.ascontiguousarray(masks.values, np.uint8).data)
            self._ahead.extend(masks.lengths)
        lengths = [self._ahead.popleft() for _ in documents.lengths]
        if lengths != list(documents.lengths):
            loss_masks.check_lengths(
                documents.first, np.array(documents.lengths), np.array(lengths)
            )

    def finish(self, documents: int) -> None:
        if self._ahead or next(self._masks, None) is not None:
            raise ValueError(f"loss_masks has more masks than the {documents:,} documents")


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
