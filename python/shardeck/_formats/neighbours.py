"""Files beside the tokens that say how those are to be read: masks, and lists of documents."""

import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from shardeck._files import Place, Places
from shardeck._formats import flat
from shardeck._formats.parts import Part

_MASK = re.compile(r"(?<!attention_)(?<!attn_)mask[^.]*\.(npy|bin)$", re.IGNORECASE)
_ROW = re.compile(rb"^([0-9]{1,18}),([0-9]{1,18})\b", re.MULTILINE)
_LONGEST_ROW = 1 << 16


def unnamed_masks(places: Places, parts: Sequence[Part]) -> Iterator[tuple[Part, str]]:
    """The first part, if any, that has a mask of its own number and length in its folder."""
    by_folder: dict[str, dict[tuple[str, ...], list[str]]] = {}
    for part in parts:
        place, folder = places.of(part.path), os.path.dirname(part.path)
        if folder not in by_folder:
            by_folder[folder] = {}
            for path in sorted(filter(_MASK.search, map(os.path.basename, place.seen_in(folder)))):
                by_folder[folder].setdefault(_numbers(path), []).append(os.path.join(folder, path))
        for mask in by_folder[folder].get(_numbers(os.path.basename(part.path)), ()):
            if mask != part.path and _length(place, mask) == part.tokens:
                yield part, mask
                return


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(re.findall("[0-9]+", name))


def _length(place: Place, path: str) -> int | None:
    with suppress(OSError, ValueError):
        mask = place.open(path, "loss mask")
        return math.prod(flat.npy_header(path, mask)[1]) if flat.is_npy(mask) else mask.size
    return None


def list_of_documents(places: Places, part: Part) -> str | None:
    """Dolma's and open-instruct's, in which a row starts with a document's start and end."""
    path = os.path.splitext(part.path)[0] + ".csv.gz"
    with suppress(OSError):  # A store that may not be listed refuses to say.
        return path if places.of(path).is_file(path) else None
    return None


def listed_documents(place: Place, path: str, is_thorough: bool) -> NDArray[np.int64]:
    """The start and end of those in the list's first bytes, or of all. It may be no such list."""
    file, unpacker, text = place.open(path), zlib.decompressobj(wbits=31), b""
    found = [np.empty(0, np.int64)]
    with suppress(zlib.error):
        for start in range(0, file.size if is_thorough else len(file.head), len(file.head) or 1):
            text += unpacker.decompress(file.read(start, start + len(file.head)))
            end = text.rfind(b"\n") + 1
            found.append(np.array(_ROW.findall(text, 0, end), np.int64).ravel())
            text = text[end:][-_LONGEST_ROW:]
    rows = np.concatenate(found).reshape(-1, 2)
    are_end_to_end = np.array_equal(rows[:, 0], np.append(0, rows[:, 1])[:-1])
    return rows if are_end_to_end else rows[:0]
