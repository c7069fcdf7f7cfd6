"""What shows that two corpora hold the same tokens."""

import os
from collections.abc import Hashable
from typing import Any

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


def begins_with(contents: Contents, saved: dict[str, Any]) -> bool:
    units = saved.get("documents" if contents.indexed else "tokens")
    if type(units) is not int or not 0 < units <= contents.units:
        return False
    start = contents.slice(0, units)
    return start.core.tokens == saved.get("tokens") and start.fingerprint == saved.get(
        "fingerprint"
    )
