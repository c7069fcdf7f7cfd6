"""A selection's table: for each document, its number among the parts' and where it ends."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks, digest

Rows: TypeAlias = NDArray[np.uint64]

#: The bytes before the rows in a saved table, and those of each row.
HEADER, ROW = 64, 16
_DOCUMENTS_AT_ONCE = 1 << 18
# So many lengths are read in a row in the time of one jump to a document.
_LENGTHS_A_JUMP = 16
# Fewer numbers may all be 0 or 1 by design.
_LEAST_TAKEN_FOR_A_MASK = 16


class InMemory:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def over(self, core: _core.Corpus) -> _core.Corpus:
        return core.with_rows(self.rows, int(self.rows[-1, 1]) if len(self.rows) else 0)

    @cached_property
    def has_repeats(self) -> bool:
        numbers = self.rows.view(np.int64)[:, 0]
        is_chosen = np.zeros(numbers.max(initial=0) + 1, bool)
        is_chosen[numbers] = True
        return bool(np.count_nonzero(is_chosen) < len(numbers))


class Saved(NamedTuple):
    """Its fields are those of a manifest's "selection"."""

    path: str
    documents: int
    tokens: int
    checksum: int
    has_repeats: bool

    def over(self, core: _core.Corpus) -> _core.Corpus:
        facts = HEADER + ROW * self.documents, self.checksum
        return core.with_saved_rows(self.path, facts, HEADER, self.tokens)


Selection: TypeAlias = InMemory | Saved


def lengths_of(core: _core.Corpus) -> NDArray[np.uint64]:
    lengths = np.empty(core.documents, np.uint64)
    for first in range(0, len(lengths), _DOCUMENTS_AT_ONCE):
        core.lengths_from(first, lengths[first : first + _DOCUMENTS_AT_ONCE])
    return lengths


def origins_of(core: _core.Corpus) -> Iterator[NDArray[np.int64]]:
    """Each document's number among those of all the files, so many at a time."""
    for first in range(0, core.documents, _DOCUMENTS_AT_ONCE):
        origins = np.empty(min(core.documents - first, _DOCUMENTS_AT_ONCE), np.uint64)
        core.origins_from(first, origins)
        yield origins.view(np.int64)


def digest_of(core: _core.Corpus) -> str:
    """Of every document's origin. It is part of the state format."""
    digests = [_core.digest(origins.view(np.uint64)) for origins in origins_of(core)]
    return digest(np.array(digests, np.uint64))


def select(core: _core.Corpus, documents: Any, unit: str = "document") -> InMemory:
    chosen = checked(f"{unit}s", documents, core.documents, unit)
    if chosen.dtype == bool:
        return table_of(core, int(np.count_nonzero(chosen)), _pieces(chosen, core.documents, unit))
    # One pass over all the lengths may be quicker than a jump to each of these documents.
    some = chosen[:: 1 + len(chosen) // _DOCUMENTS_AT_ONCE]
    falls = np.count_nonzero(some[1:] < some[:-1])
    are_many = _LENGTHS_A_JUMP * len(chosen) > core.documents
    lengths = lengths_of(core) if are_many and _LENGTHS_A_JUMP * falls > len(some) else None
    return table_of(core, len(chosen), _pieces(chosen, core.documents, unit), lengths)


def table_of(
    core: _core.Corpus, count: int, pieces: Iterable[Rows], lengths: Rows | None = None
) -> InMemory:
    """`pieces` have the numbers of so many documents."""
    rows, done = np.empty((count, 2), np.uint64), 0
    for numbers in pieces:
        tokens = int(rows[done - 1, 1]) if done else 0
        core.select(numbers, lengths, tokens, rows[done : done + len(numbers)])
        done += len(numbers)
    return InMemory(rows)


def checked(name: str, documents: Any, count: int, unit: str = "document") -> NDArray[Any]:
    """A mask over so many documents, or else numbers, whose range is not checked."""
    chosen = checks.vector(name, documents, integers=False)
    if chosen.dtype != bool:
        hint = ". To filter by a score, pass a comparison such as scores > 0.5"
        chosen = checks.vector(name, documents, integers=True, hint=hint)
        is_as_long = len(chosen) == count > _LEAST_TAKEN_FOR_A_MASK
        if is_as_long and chosen[:_LEAST_TAKEN_FOR_A_MASK].max() <= 1 and chosen.max() <= 1:
            raise ValueError(
                f"{name} has a 0 or a 1 for each of the {count:,} {unit}s, and as numbers "
                f"those would name only the first two: for a mask, pass {name}.astype(bool)"
            )
    elif len(chosen) != count:
        raise ValueError(
            f"{name} is a mask of {len(chosen):,} values, but there are {count:,} {unit}s. A "
            'split or a selection numbers its own from 0: select first, then split(by="file")'
        )
    return chosen


def _pieces(chosen: NDArray[Any], count: int, unit: str) -> Iterator[NDArray[np.uint64]]:
    """The documents' numbers, so few at a time that Ctrl-C works and they stay in the cache."""
    for first in range(0, len(chosen), _DOCUMENTS_AT_ONCE):
        some = chosen[first : first + _DOCUMENTS_AT_ONCE]
        if some.dtype == bool:
            yield (np.flatnonzero(some) + first).view(np.uint64)
            continue
        numbers = checks.native(some, np.int64).view(np.uint64)
        if numbers.max() >= count:
            at = int(np.argmax(numbers >= count))
            raise IndexError(
                f"{unit}s[{first + at}] is {some[at]}, but there are {count:,} {unit}s, "
                "numbered from 0"
            )
        yield numbers
