"""Files beside the tokens that say how those are to be read: masks, and lists of documents."""

import csv
import io
import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from shardeck._corpus import flat
from shardeck._corpus.contents import Contents
from shardeck._corpus.parts import Part
from shardeck._corpus.places import Place, Places

_MASK = re.compile(r"(?<!attention_)(?<!attn_)mask[^.]*\.(npy|bin)$", re.IGNORECASE)
_ROWS, _TOKENS_IN_ROWS = 64, 1 << 18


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


def disagreement(places: Places, contents: Contents, at: int, path: str) -> str | None:
    """How the first rows of a list of documents differ from what `eos` divides the tokens into."""
    try:
        text = zlib.decompressobj(wbits=31).decompress(places.of(path).open(path).head, 1 << 20)
        whole = text[: text.rfind(b"\n") + 1].decode(errors="replace")
        rows = [(int(row[0]), int(row[1])) for row in csv.reader(io.StringIO(whole))][:_ROWS]
    except (zlib.error, csv.Error, ValueError, IndexError):  # It is no such list.
        return None
    end = min(contents.parts[at].tokens, _TOKENS_IN_ROWS)
    if not (rows := [(start, stop) for start, stop in rows if 0 <= start < stop <= end]):
        return None
    is_eos = contents.tokens(at, 0, max(stop for _, stop in rows)) == contents.eos
    for start, stop in (row for row in rows if not is_eos[row[1] - 1]):
        return f"the one from token {start:,} to {stop:,} does not end with it"
    # A page may quote the token, but only chats have it inside most documents.
    if 2 * sum(bool(np.any(is_eos[start : stop - 1])) for start, stop in rows) > len(rows):
        return "most of them also have it inside"
    return None
