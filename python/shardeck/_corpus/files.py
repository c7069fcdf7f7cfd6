"""Token files as the source of a corpus, each in its own format."""

import platform
import uuid
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from shardeck import _core
from shardeck._base import checks
from shardeck._corpus import datatrove, flat, foreign, loss_masks, megatron
from shardeck._corpus.parts import Opening, Part, Parts
from shardeck._corpus.places import Place, Places
from shardeck._corpus.settings import Settings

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


def find(
    places: Places, path: str, format: str | None, dtype: np.dtype[Any] | None, mask: str | None
) -> Found:
    part, opened = _read(places.of(path), path, format, dtype)
    part, masks = loss_masks.read(places.of(mask or path), part, mask)
    data, seems = opened[0], None
    if part.format == "flat":
        seems = foreign.identify(data.head[: foreign.START], data.size, part.type.itemsize)
    return Found(part, [each.file for each in opened + masks], data.identity, seems)


def _read(
    place: Place, path: str, format: str | None, dtype: np.dtype[Any] | None
) -> tuple[Part, list[_core.Opened]]:
    may_be_megatron = format is None and path.endswith(".bin")
    if format == "megatron" or (may_be_megatron and place.has(megatron.index_path(path))):
        return megatron.read(place, path)
    if format == "datatrove" or (format is None and path.endswith(".ds")):
        return datatrove.read(place, path)
    return flat.read(place, path, format, dtype)


class Files(Opening):
    """It pickles as its parts, so a worker or another rank opens it with no I/O."""

    def __init__(
        self, parts: Parts, settings: Settings, found: Sequence[Found] = (), key: str = ""
    ) -> None:
        opened = [file for each in found for file in each.files]
        super().__init__(parts, _core.Corpus(settings.storage(), parts.by_name, opened))
        self.identities = {each.part.path: each.identity for each in found if each.identity}
        self.reads_by_ranges = settings.mmap is False
        self._settings, self._key = settings, key or uuid.uuid4().hex

    def __str__(self) -> str:
        more = len(self.parts) - 1
        return self.parts[0].path + (f" and {more:,} more" if more else "")

    def __reduce__(self) -> tuple[Any, ...]:
        seen = (self.core.versions(), platform.node())
        return _unpickled, (self._key, self.parts, self._settings, *seen)

    def __deepcopy__(self, memo: Any) -> "Files":
        return self


# So that splits which were pickled apart share their maps and their cached blocks.
_UNPICKLED: WeakValueDictionary[str, Files] = WeakValueDictionary()


def _unpickled(
    key: str, parts: Parts, settings: Settings, versions: list[int], machine: str
) -> Files:
    if (files := _UNPICKLED.get(key)) is None:
        files = _UNPICKLED[key] = Files(parts, settings, key=key)
        files.core.expect_versions(versions, machine == platform.node())
    return files
