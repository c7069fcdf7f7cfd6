"""Writes Megatron's PREFIX.bin and PREFIX.idx, whose layout `megatron.py` gives, and any mask."""

import array
import contextlib
import os
import re
import shlex
import uuid
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from shardeck._base import checks
from shardeck._files import drafts
from shardeck._formats import loss_masks
from shardeck._formats.given_documents import Batch
from shardeck._formats.megatron import HEADER, MAGIC, TYPES, UNFINISHED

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
    paths = {end: f"{draft}{end}.tmp" for end in [_MASK] * (masks is not None) + [".bin", ".idx"]}
    note = _how_to_finish(prefix, paths)
    try:
        with contextlib.ExitStack() as stack:
            files = {end: stack.enter_context(open(path, "wb")) for end, path in paths.items()}
            mask_writer = None if masks is None else _MaskWriter(files[_MASK], masks)
            _write_all(files[".bin"], files[".idx"], documents, dtype, mask_writer)
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        # Files cannot be renamed at once. Meanwhile this note stands in the index's place.
        drafts.replace(f"{prefix}.idx", note)
        _finish(prefix, paths)
    except BaseException:
        if drafts.starts_with(f"{prefix}.idx", note):
            _finish(prefix, paths)
        for path in paths.values():
            drafts.remove(path)
        raise


def _how_to_finish(prefix: str, paths: dict[str, str]) -> bytes:
    def quoted(path: str) -> str:
        return shlex.quote(os.path.join(os.curdir, os.path.basename(path)))

    steps = [f"rm -f {quoted(prefix + _MASK)}"] * (_MASK not in paths)
    steps += [f"mv {quoted(path)} {quoted(prefix + end)}" for end, path in paths.items()]
    return UNFINISHED + os.fsencode("; ".join(steps))


def _finish(prefix: str, paths: dict[str, str]) -> None:
    if _MASK not in paths:
        drafts.remove(prefix + _MASK)
    for end, path in paths.items():
        if os.path.exists(path):  # or else it was renamed before an interruption
            os.replace(path, prefix + end)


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
    draft = re.compile(re.escape(name) + r"(\.idx)?\.[0-9a-f]{32}(\.bin|\.idx|\.bin\.loss)?\.tmp")
    try:
        found = sorted(filter(draft.fullmatch, os.listdir(folder)))
    except PermissionError:  # a folder may allow writing alone
        return
    if found:
        checks.warn(
            f"another write of {prefix} was killed, or is still running. If it is not running, "
            f"delete its files, once this write is done, from {folder}: {', '.join(found)}"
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
        self._has_target = False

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
            self._has_target = self._has_target or bool(masks.values.any())
        lengths = [self._ahead.popleft() for _ in documents.lengths]
        if lengths != list(documents.lengths):
            loss_masks.check_lengths(
                documents.first, np.array(documents.lengths), np.array(lengths)
            )

    def finish(self, documents: int) -> None:
        if self._ahead or next(self._masks, None) is not None:
            raise ValueError(f"loss_masks has more masks than the {documents:,} documents")
        if self._file.tell() and not self._has_target:
            raise ValueError(f"loss_masks are all 0. {loss_masks.NO_TARGET}")


def _write_offsets(file: BinaryIO, lengths: "array.array[int]", width: int) -> None:
    step, before = 1 << 20, 0
    file.write(lengths)
    for first in range(0, len(lengths), step):
        sizes = np.asarray(lengths[first : first + step], np.int64) * width
        file.write((before + np.cumsum(sizes) - sizes).data)
        before += int(sizes.sum())
    for first in range(0, len(lengths) + 1, step):
        file.write(np.arange(first, min(first + step, len(lengths) + 1), dtype=np.int64).data)
