"""Writes Megatron's PREFIX.bin and PREFIX.idx, whose layout `megatron.py` gives, and any mask."""

import array
import contextlib
import os
import re
import shlex
import sys
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardeck._base import arrow, checks
from shardeck._files import drafts
from shardeck._formats import loss_masks
from shardeck._formats.arrow import flattened, holds_lists, list_column
from shardeck._formats.megatron import HEADER, MAGIC, TYPES, UNFINISHED
from shardeck._formats.parts import token_type

# So that a column of one huge chunk is not converted all at once.
_ROWS_AT_ONCE = 4096
_MAX_LENGTH = 2**31 - 1
_CODES = {name: code for code, name in TYPES.items()}
_MASK = ".bin" + loss_masks.SUFFIX


class _Batch(NamedTuple):
    """One document or mask, or many from Arrow."""

    #: The argument that it came from, and its first document's number there.
    argument: str
    first: int
    values: NDArray[Any]
    lengths: Sequence[int]

    def name_of(self, place: int) -> str:
        """Of the document that holds a value."""
        within = np.searchsorted(np.cumsum(self.lengths), place, "right")
        return f"{self.argument}[{self.first + within}]"


def write(prefix: str, documents: Any, dtype: Any, masks: Any) -> None:
    documents = _batches("documents", _items("documents", documents))
    masks = None if masks is None else _batches("loss_masks", _items("loss_masks", masks))
    dtype = token_type(dtype)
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
            if masks is not None:
                documents = _writing_masks(files[_MASK], documents, masks)
            lengths = array.array("i")
            for batch in documents:
                _write_tokens(files[".bin"], batch, dtype)
                lengths.extend(batch.lengths)
            _write_index(files[".idx"], lengths, dtype)
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        # Files cannot be renamed at once. Meanwhile this note stands in the index's place.
        drafts.replace(f"{prefix}.idx", [note])
        _finish(prefix, paths)
    except BaseException:
        if drafts.start_of(f"{prefix}.idx", len(note)) == note:
            _finish(prefix, paths)
        for path in paths.values():
            Path(path).unlink(missing_ok=True)
        raise


def _how_to_finish(prefix: str, paths: dict[str, str]) -> bytes:
    def quoted(path: str) -> str:
        return shlex.quote(os.path.join(os.curdir, os.path.basename(path)))

    steps = [f"rm -f {quoted(prefix + _MASK)}"] * (_MASK not in paths)
    steps += [f"mv {quoted(path)} {quoted(prefix + end)}" for end, path in paths.items()]
    return UNFINISHED + os.fsencode("; ".join(steps))


def _finish(prefix: str, paths: dict[str, str]) -> None:
    if _MASK not in paths:
        Path(prefix + _MASK).unlink(missing_ok=True)
    for end, path in paths.items():
        if os.path.exists(path):  # or else it was renamed before an interruption
            os.replace(path, prefix + end)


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


def _items(argument: str, given: Any) -> Iterator[Any]:
    """It refuses at once what is not iterable."""
    if isinstance(given, (str, getattr(sys.modules.get("datasets"), "Dataset", str))):
        raise TypeError(
            f"{argument} must hold a list or an array for each document, got {checks.show(given)}: "
            "of a table, pass one column, as table[name]"
        )
    stored, dataset = arrow.unwrapped(given)
    is_stored = dataset is not None and dataset.format["type"] != "custom"
    if is_stored and dataset is given.source and _is_many(stored):
        given = dataset.select_columns(given.column_name).with_format("arrow").iter(_ROWS_AT_ONCE)
    try:
        return iter([given] if _is_many(given) else given)
    except TypeError:
        raise TypeError(f"{argument} must be iterable, got {checks.show(given)}") from None


def _is_many(item: Any) -> bool:
    """Whether it is an Arrow table or list column. An Arrow array of numbers is one document."""
    stored = arrow.unwrapped(item)[0] if type(item).__module__.startswith("pyarrow") else None
    return stored is not None and (hasattr(stored, "schema") or holds_lists(stored.type, True))


def _batches(argument: str, items: Iterable[Any]) -> Iterator[_Batch]:
    first = 0
    for item in items:
        if not _is_many(item):
            values = checks.vector(f"{argument}[{first}]", item, integers=argument == "documents")
            yield _Batch(argument, first, values, (values.size,))
            first += 1
            continue
        for chunk in list_column(argument, arrow.unwrapped(item)[0]).chunks:
            for start in range(0, len(chunk), _ROWS_AT_ONCE):
                lists = chunk[start : start + _ROWS_AT_ONCE]
                values, offsets = flattened(f"{argument}[{first}:{first + len(lists)}]", lists)
                yield _Batch(argument, first, values, np.diff(offsets).tolist())
                first += len(lists)


def _write_tokens(file: BinaryIO, batch: _Batch, dtype: np.dtype[Any]) -> None:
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


def _writing_masks(
    file: BinaryIO, documents: Iterator[_Batch], masks: Iterator[_Batch]
) -> Iterator[_Batch]:
    """Passes the documents on, and keeps in step with them: both may come from one generator."""
    ahead: deque[int] = deque()  # the lengths of masks that are written before their documents
    count, has_target = 0, False
    for batch in documents:
        yield batch
        while len(ahead) < len(batch.lengths):
            if (some := next(masks, None)) is None:
                raise ValueError(
                    f"loss_masks has only {count + len(ahead):,} masks, and there are more "
                    "documents"
                )
            if (at := loss_masks.first_stray(some.values)) is not None:
                loss_masks.check_values(some.name_of(at), some.values)
            file.write(np.ascontiguousarray(some.values, np.uint8).data)
            ahead.extend(some.lengths)
            has_target = has_target or bool(some.values.any())
        lengths = [ahead.popleft() for _ in batch.lengths]
        if lengths != list(batch.lengths):
            loss_masks.check_lengths(count, np.array(batch.lengths), np.array(lengths))
        count += len(lengths)
    if ahead or next(masks, None) is not None:
        raise ValueError(f"loss_masks has more masks than the {count:,} documents")
    if file.tell() and not has_target:
        raise ValueError(f"loss_masks are all 0. {loss_masks.NO_TARGET}")


def _write_index(file: BinaryIO, lengths: "array.array[int]", dtype: np.dtype[Any]) -> None:
    step, before = 1 << 20, 0
    file.write(HEADER.pack(MAGIC, 1, _CODES[dtype.name], len(lengths), len(lengths) + 1))
    file.write(lengths)
    for first in range(0, len(lengths), step):
        sizes = np.asarray(lengths[first : first + step], np.int64) * dtype.itemsize
        file.write((before + np.cumsum(sizes) - sizes).data)
        before += int(sizes.sum())
    for first in range(0, len(lengths) + 1, step):
        file.write(np.arange(first, min(first + step, len(lengths) + 1), dtype=np.int64).data)
