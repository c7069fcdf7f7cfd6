"""Token files as the source of a corpus, each in its own format."""

import platform
import uuid
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from shardeck import _core
from shardeck._base import checks, is_starting_a_worker, shared_words
from shardeck._files import Place, Places, Settings
from shardeck._formats import datatrove, flat, foreign, loss_masks, megatron
from shardeck._formats.parts import Opening, Part, Parts

FORMATS = ("megatron", "datatrove", "llm.c", "npy", "flat")


def check_format(format: Any) -> None:
    if format is not None and not (isinstance(format, str) and format in FORMATS):
        raise ValueError(f"format must be one of {FORMATS} or None, got {checks.show(format)}")


class Found(NamedTuple):
    """What opening one token file showed."""

    part: Part
    files: list[_core.File]
    identity: Hashable | None
    #: What it seems to be, if it is read as bare tokens and seems to be something else.
    seems: foreign.Foreign | None
    tokenizer: str | None
    #: Whether its first bytes are all 0, and whether its loss mask's are.
    is_blank: bool
    has_blank_mask: bool


def find(
    places: Places, path: str, format: str | None, dtype: np.dtype[Any] | None, mask: str | None
) -> Found:
    part, opened, tokenizer = _read(places.of(path), path, format, dtype)
    part, masks = loss_masks.read(places.of(mask or path), part, mask)
    data, seems = opened[0], None
    if part.format == "flat":
        seems = foreign.identify(data.head[: foreign.START], data.size, part.type.itemsize)
    blanks = (
        _is_blank(data.head),
        any(_is_blank(mask.head[part.loss_header :]) for mask in masks),
    )
    return Found(
        part, [each.file for each in opened + masks], data.identity, seems, tokenizer, *blanks
    )


def _is_blank(head: bytes) -> bool:
    return not head.strip(b"\0")


def _read(
    place: Place, path: str, format: str | None, dtype: np.dtype[Any] | None
) -> tuple[Part, list[_core.Opened], str | None]:
    may_be_megatron = format is None and path.endswith(".bin")
    if format == "megatron" or (may_be_megatron and place.has(megatron.index_path(path))):
        return *megatron.read(place, path), None
    if format == "datatrove" or (format is None and path.endswith(".ds")):
        return datatrove.read(place, path)
    return *flat.read(place, path, format, dtype), None


class Files(Opening):
    """It pickles as its parts, so a worker or another rank opens it with no I/O."""

    def __init__(
        self, parts: Parts, settings: Settings, found: Sequence[Found] = (), key: str = ""
    ) -> None:
        opened = [file for each in found for file in each.files]
        super().__init__(parts, _core.Corpus(settings.storage(), parts.by_name, opened))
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
    key: str, parts: Parts, settings: Settings, versions: list[int], machine: str, seen: Any = None
) -> Files:
    if (files := _UNPICKLED.get(key)) is None:
        own = _OPEN.get(key)
        files = _UNPICKLED[key] = Files(parts, own.settings if own else settings, key=key)
        files.core.expect_versions(versions, machine == platform.node())
        files.share_versions(seen)
    return files
