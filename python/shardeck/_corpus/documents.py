"""Where the documents of bare tokens end: by the list beside each file, or else by `eos`."""

import zlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shardeck._corpus.contents import Contents
from shardeck._files import Places
from shardeck._formats import Part, Table, dolma

_TOKENS_AT_ONCE = 1 << 20


def finder(contents: Contents) -> Callable[[int, Callable[[], None]], tuple[Part, str]]:
    """It gives a file's part with a table in memory, and what the table came from."""
    places = contents.places()

    def find(at: int, check: Callable[[], None]) -> tuple[Part, str]:
        part = contents.parts[at]
        if (path := dolma.list_beside(places, part.path)) is not None:
            ends, source = _listed(places, path, part), ".csv.gz"
        elif contents.eos is not None:
            ends, source = _marked(contents, at, check), "eos"
        else:
            raise ValueError(f"{part.path} has no .csv.gz that lists its documents: pass --eos")
        table, count = ends.astype("<i8").tobytes(), len(ends)
        part = part._replace(index_size=len(table), index_checksum=zlib.crc32(table))
        return part._replace(documents=count, pieces=count, table=Table.of(table)), source

    return find


def _listed(places: Places, path: str, part: Part) -> NDArray[np.int64]:
    rows = dolma.rows_of(places.of(path), path, is_thorough=True)
    ends = rows[: dolma.end_to_end(rows), 1]
    if (end := ends.max(initial=0)) != part.tokens or len(ends) < len(rows):
        then = "the next row starts elsewhere" if len(ends) < len(rows) else "no row follows"
        raise ValueError(
            f"{path} must list documents end to end through all {part.tokens:,} tokens of "
            f"{part.path}, in rows that begin START,END. Its first {len(ends):,} get to {end:,}, "
            f"and {then}. Check --dtype and the list; or remove the list, and pass --eos"
        )
    return ends


def _marked(contents: Contents, at: int, check: Callable[[], None]) -> NDArray[np.int64]:
    """What follows the last marker is a document too."""
    part, found = contents.parts[at], [np.empty(0, np.int64)]
    for start in range(0, part.tokens, _TOKENS_AT_ONCE):
        check()
        tokens = contents.tokens(at, start, min(start + _TOKENS_AT_ONCE, part.tokens))
        found.append(start + 1 + np.flatnonzero(tokens == contents.eos))
    ends = np.concatenate(found)
    if part.tokens > _TOKENS_AT_ONCE * (at > 0) and not ends.size:
        raise ValueError(f"--eos {contents.eos} is not among the tokens of {part.path}")
    return ends if ends.max(initial=0) == part.tokens else np.append(ends, part.tokens)
