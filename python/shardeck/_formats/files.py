"""Token files as the source of a corpus, each in its own format."""

import platform
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from shardeck import _core
from shardeck._base import is_starting_a_worker, shared_words
from shardeck._files import Places, Settings
from shardeck._formats import datatrove, flat, foreign, llmc, loss_masks, megatron, npy
from shardeck._formats.parts import Opening, Part, Parts, Table, TokenFile


class Format(NamedTuple):
    #: It gives a file's counts, or None if the file is of another format.
    read: Callable[[TokenFile], Part | None]
    suffix: str = ""
    index_suffix: str = ""


#: In the order in which they are tried. `formats.rs` knows where each keeps its arrays.
TABLE = {
    "megatron": Format(megatron.read, ".bin", ".idx"),
    "datatrove": Format(datatrove.read, ".ds", ".ds.index"),
    "llm.c": Format(llmc.read, ".bin"),
    "npy": Format(npy.read, ".npy"),
    "flat": Format(flat.read),
}
FORMATS = tuple(TABLE)


class Found(NamedTuple):
    """What opening one token file showed."""

    part: Part
    files: list[_core.File]
    identity: Hashable | None
    #: What it seems to be, if it is read as bare tokens and seems to be something else.
    seems: str | None
    tokenizer: str | None
    #: Whether its first bytes are all 0, and whether its loss mask's are.
    is_blank: bool
    has_blank_mask: bool


def find(places: Places, path: str, format: str | None, dtype: Any, named: str | None) -> Found:
    """`named` is the loss mask that the user gave for the file."""
    file = TokenFile(places.of(path), path, format, dtype)
    part, mask = loss_masks.read(places.of(named or path), _read(file), named)
    data, index = file.data, file.index
    part = part._replace(size=data.size, checksum=data.checksum)
    if index:
        part = part._replace(index_size=index.size, index_checksum=index.checksum)
    files = [each.file for each in (data, index, mask) if each]
    seems = foreign.identify(data, part.type.itemsize) if part.format == "flat" else None
    is_blank = not data.head.strip(b"\0")
    has_blank_mask = mask is not None and not mask.head[part.loss_header :].strip(b"\0")
    return Found(part, files, data.identity, seems, file.tokenizer, is_blank, has_blank_mask)


def _read(file: TokenFile) -> Part:
    for name, format in TABLE.items():
        # A header is believed even of a file that is said to be flat.
        may_overrule = file.format == "flat" and not format.index_suffix
        if (file.format in (None, name) or may_overrule) and (part := format.read(file)):
            return part
    raise ValueError(
        f"{file.path} has no {file.format} header: it starts with {file.data.head[:8]!r}"
        f"{foreign.what_it_is(file.data)}"
    )


class Files(Opening):
    """It pickles as its parts, so a worker or another rank opens it with no I/O."""

    def __init__(
        self, parts: Parts, settings: Settings, found: Sequence[Found] = (), key: str = ""
    ) -> None:
        opened = [file for each in found for file in each.files]
        tables: dict[Table, int] = {}
        numbers = [each and tables.setdefault(each, len(tables)) for each in parts.by_name["table"]]
        columns = parts.by_name | {"table": numbers}
        super().__init__(parts, _core.Corpus(settings.storage(), columns, list(tables), opened))
        self.identities = {each.part.path: each.identity for each in found if each.identity}
        self.reads_by_ranges = settings.mmap is False
        self.settings, self._key = settings, key or uuid.uuid4().hex
        _OPEN.setdefault(self._key, self)
        self._seen: Any = None

    def share_versions(self, seen: Any = None) -> None:
        """Only workers read a manifest's files, and the next epoch's must find the same ones."""
        if all(versions := self.core.versions()):
            return
        self._seen = shared_words(len(versions)) if seen is None else seen
        self.core.share_versions(np.frombuffer(self._seen, np.uint64))

    def __str__(self) -> str:
        more = len(self.parts) - 1
        return self.parts[0].path + (f" and {more:,} more" if more else "")

    def __reduce__(self) -> tuple[Any, ...]:
        is_for_worker = is_starting_a_worker()
        settings = self.settings if is_for_worker else self.settings.without_secrets()
        seen = (self.core.versions(), platform.node(), self._seen if is_for_worker else None)
        return _unpickled, (self._key, self.parts, settings, *seen)

    def __deepcopy__(self, memo: Any) -> "Files":
        return self


# So that splits which were pickled apart share their maps and their cached blocks.
_UNPICKLED: WeakValueDictionary[str, Files] = WeakValueDictionary()
# So that a pickle which comes back to its own process has the secrets again.
_OPEN: WeakValueDictionary[str, Files] = WeakValueDictionary()


def _unpickled(
    key: str, parts: Parts, settings: Settings, versions: list[int], machine: str, seen: Any
) -> Files:
    if (files := _UNPICKLED.get(key)) is None:
        own = _OPEN.get(key)
        files = _UNPICKLED[key] = Files(
            parts, own.settings if own else settings.unpickled(), key=key
        )
        files.core.expect_versions(versions, machine == platform.node())
        files.share_versions(seen)
    return files
