"""Dividing a corpus by shares: as a whole, or file by file."""

import re
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks
from shardeck._corpus.contents import Contents
from shardeck._corpus.selection import origins_of, table_of


def split(contents: Contents, shares: Any, by: Any) -> list[Contents]:
    fractions = _shares(shares)
    if by is not None and not (isinstance(by, str) and by == "file"):
        raise ValueError(f'by must be None or "file", got {checks.show(by)}')
    ends = [0.0, *np.cumsum(fractions / fractions.sum())[:-1], 1.0]
    if by is not None:
        return by_file(contents, ends)
    if contents.selection and contents.selection.has_repeats and np.count_nonzero(fractions) > 1:
        raise ValueError(
            f"{contents} repeats {contents.opening.unit}s, so a split may put one in two parts: "
            'pass by="file", which keeps all its copies together'
        )
    cuts = [min(round(end * contents.units), contents.units) for end in ends[:-1]]
    return [contents.slice(*each) for each in pairwise([*cuts, contents.units])]


def by_file_at(contents: Contents, first: int) -> list[Contents]:
    """The two parts of the split by file whose first part has so many units, if there is one."""
    if contents.selection:
        return []
    units, low, high = _units_by_file(contents), 0.0, 1.0
    while low < (end := (low + high) / 2) < high:
        if (found := _cuts_at(contents, end, units).sum()) == first:
            return by_file(contents, [0.0, end, 1.0])
        low, high = (end, high) if found < first else (low, end)
    return []


def by_file(contents: Contents, ends: list[float]) -> list[Contents]:
    """The part between each two of these fractions of every file."""
    units = _units_by_file(contents)
    cuts = [_cuts_at(contents, end, units).tolist() for end in ends]
    ranges = (list(zip(*each, strict=True)) for each in pairwise(cuts))
    parts = [contents.viewing(contents.core.narrowed(each), None) for each in ranges]
    return [_selected(part, contents) for part in parts] if contents.selection else parts


def _units_by_file(contents: Contents) -> NDArray[Any]:
    first, last, start, stop = np.array(contents.core.windows(), np.int64).T
    return np.asarray(last - first if contents.indexed else stop - start)


def _cuts_at(contents: Contents, end: float, units: NDArray[Any]) -> NDArray[Any]:
    cuts = np.rint(end * units)
    if contents.opening.is_in_memory:  # A column is one file, however many chunks it came in.
        cuts = np.rint(end * units.sum()) - (np.cumsum(units) - units)
    return np.asarray(np.clip(cuts.astype(np.int64), 0, units))


def _selected(part: Contents, selection: Contents) -> Contents:
    """The documents of a selection that lie in a part of what it has chosen from."""
    numbers = part.numbering()
    count = sum(len(numbers(origins)) for origins in origins_of(selection.core))
    pieces = (numbers(origins).view(np.uint64) for origins in origins_of(selection.core))
    return part.viewing(part.extents, table_of(part.core, count, pieces))


def _shares(shares: Any) -> NDArray[np.float64]:
    if isinstance(shares, Real):
        raise ValueError(f"shares must have a number for each part: {_two_shares(shares)}")
    numbers = shares
    if isinstance(shares, str):
        try:
            numbers = [float(share) for share in re.split(r"\s*[,/]\s*|\s+", shares.strip())]
        except ValueError:
            raise ValueError(f"shares must be like '99,1', got {checks.show(shares)}") from None
    fractions = checks.vector("shares", numbers, integers=False).astype(np.float64)
    if not ((fractions >= 0).all() and 0 < sum(fractions.tolist()) < np.inf):
        raise ValueError(
            f"shares must be finite, not negative and not all 0, got {checks.show(shares)}"
        )
    if fractions.size == 1 and fractions[0] < 1:
        raise ValueError(f"a single share would be the whole corpus: {_two_shares(fractions[0])}")
    return fractions


def _two_shares(share: Any) -> str:
    share = float(share) if 0 < share < 1 else 0.9
    return f"for two parts, write split([{share:g}, {1 - share:g}])"
