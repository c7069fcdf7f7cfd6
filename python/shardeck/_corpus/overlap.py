"""What shows that two corpora hold the same tokens."""

import os
from collections.abc import Hashable

from shardeck._base.lap_readers import Stretch
from shardeck._corpus.contents import Contents
from shardeck._corpus.parts import Part


def stretches_of(contents: Contents) -> list[Stretch]:
    first, start, _ = contents.core.locate(0)
    last, _, stop = contents.core.locate(contents.core.documents - 1)
    return [
        Stretch(_storage_of(part), start * (at == first), stop if at == last else part.tokens.size)
        for at, part in enumerate(contents.parts[first : last + 1], first)
    ]


def _storage_of(part: Part) -> Hashable:
    try:
        status = os.stat(part.name)
    except OSError:  # an Arrow chunk, or a file that was removed after it was mapped
        return part.tokens.ctypes.data
    return status.st_dev, status.st_ino


def fingerprint_of_start(contents: Contents, documents: int, tokens: int) -> str | None:
    units = documents if contents.indexed else tokens
    if not 0 < units <= contents.units or contents.core.slice(0, units).tokens != tokens:
        return None
    return contents.slice(0, units).fingerprint
