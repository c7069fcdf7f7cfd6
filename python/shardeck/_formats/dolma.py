"""Dolma's and open-instruct's NAME.csv.gz, whose rows begin with a document's start and end."""

import os
import re
import zlib
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from shardeck._files import Place, Places

_ROW = re.compile(rb'^(?:\xef\xbb\xbf)?"?([0-9]{1,18})"?, ?"?([0-9]{1,18})\b', re.MULTILINE)
_LONGEST_ROW, _BYTES_AT_ONCE = 1 << 16, 1 << 20


def list_beside(places: Places, tokens: str) -> str | None:
    path = os.path.splitext(tokens)[0] + ".csv.gz"
    with suppress(OSError):  # A store that may not be listed refuses to say.
        return path if places.of(path).is_file(path) else None
    return None


def listed_documents(place: Place, path: str, is_thorough: bool) -> NDArray[np.int64]:
    """The start and end of those in the list's first bytes, or of all. It may be no such list."""
    rows = rows_of(place, path, is_thorough)
    return rows if end_to_end(rows) == len(rows) else rows[:0]


def rows_of(place: Place, path: str, is_thorough: bool) -> NDArray[np.int64]:
    file, unpacker, text = place.open(path), zlib.decompressobj(wbits=31), b""
    found = [np.empty(0, np.int64)]
    step = _BYTES_AT_ONCE if is_thorough else len(file.head) or 1
    with suppress(zlib.error):
        for start in range(0, file.size if is_thorough else len(file.head), step):
            text += unpacker.decompress(file.read(start, start + step))
            end = len(text) if unpacker.eof else text.rfind(b"\n") + 1
            found.append(np.array(_ROW.findall(text, 0, end), np.int64).ravel())
            text = text[end:][-_LONGEST_ROW:]
    return np.concatenate(found).reshape(-1, 2)


def end_to_end(rows: NDArray[np.int64]) -> int:
    """How many of the first rows each start where the one before has ended."""
    follow = (rows[:, 0] == np.append(0, rows[:-1, 1])) & (rows[:, 0] <= rows[:, 1])
    return int(np.argmin(np.append(follow, False)))
