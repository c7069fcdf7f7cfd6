"""Files that have one name apart from its numbers. Nothing here looks at a file system."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from string import ascii_letters, hexdigits
from typing import TypeAlias

# A hash or a UUID counts as a number. The N of "of-N" does not: another N is another set of shards.
_HEX = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{6,}"
_HASH = rf"(?<![A-Za-z])(?:{_HEX}|{_HEX.upper()})(?![0-9A-Za-z])"
_NUMBER = re.compile(rf"(?=[0-9a-fA-F])(?<![0-9])(?<![-_]of[-_])({_HASH}|[0-9]+)")
_TOTAL = re.compile(r"[-_]of[-_]([0-9]+)")
_YEAR = re.compile("19[89][0-9]|20[0-3][0-9]")
_YEAR_AND_MONTH = re.compile("[0-9]{2}(0[1-9]|1[0-2])")
_WORD = re.compile("[a-z]+")
_TRAINING, _VALIDATION = {"train", "training"}, {"val", "valid", "validation"}
_HELD_OUT = {*_VALIDATION, "test", "eval", "dev", "heldout", "holdout"}
_ROLES = _TRAINING | _HELD_OUT

#: The text around a name's numbers, or the numbers.
_Pieces: TypeAlias = tuple[str, ...]
_Rows: TypeAlias = list[_Pieces]


def _parsed(name: str) -> tuple[_Pieces, _Pieces]:
    pieces = _NUMBER.split(name)
    return tuple(pieces[::2]), tuple(pieces[1::2])


def _joined(text: Iterable[str], numbers: Iterable[str]) -> str:
    return "".join(piece + number for piece, number in zip(text, [*numbers, ""], strict=True))


def families(paths: Sequence[str]) -> list[list[str]]:
    found: dict[_Pieces, list[str]] = {}
    for path in paths:
        found.setdefault(_parsed(path)[0], []).append(path)
    groups = list(found.values())
    is_one = len(groups) > 1 and (_count_in_hex(paths) or _have_own_totals(found))
    return [list(paths)] if is_one else groups


def _count_in_hex(paths: Sequence[str]) -> bool:
    """As shard_00 to shard_ff do."""
    if len(set(map(len, paths))) > 1:
        return False
    columns = (set(column) for column in zip(*paths, strict=True))
    varied = [column for column in columns if len(column) > 1]
    used = set().union(*varied)
    return used <= set(hexdigits) and {letter.isdigit() for letter in used} == {False, True}


def _have_own_totals(found: dict[_Pieces, list[str]]) -> bool:
    """Whether they differ only in the N of "of-N", of which each folder has one."""
    texts = {tuple(_TOTAL.sub("", piece) for piece in text) for text in found}
    folders = [folder for group in found.values() for folder in set(map(os.path.dirname, group))]
    return len(texts) == 1 and len(folders) == len(set(folders))


def by_role(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """The files that are named as held out, and the others, by where their paths differ.

    A word such as "test" has other uses, so it counts only beside a file named for training.
    """
    shared = len(os.path.commonprefix(paths).rstrip(ascii_letters))  # noqa: RUF071 (within names)
    roles = {}
    for path in paths:
        words = [word for word in _WORD.findall(path[shared:].lower()) if word in _ROLES]
        roles[path] = words[-1] if words else ""
    held = _HELD_OUT if _TRAINING.intersection(roles.values()) else _VALIDATION
    others = [path for path in paths if roles[path] not in _HELD_OUT]
    return [path for path in paths if roles[path] in held], others


def glob_of(family: Sequence[str], paths: Iterable[str]) -> str:
    """The plainest glob that matches the family and, if possible, no other of the paths."""
    others = set(paths).difference(family)
    text = [glob.escape(piece) for piece in _parsed(family[0])[0]]
    columns = [set(column) for column in zip(*(_parsed(path)[1] for path in family), strict=True)]
    globs = []
    for wild in ("*", "[0-9]*", "*[0-9]", None):
        numbers = (min(c) if len(c) == 1 else wild or "?" * len(min(c)) for c in columns)
        globs.append(_joined(text, numbers))
    for pattern in globs:
        has_own = all(fnmatchcase(path, pattern) for path in family)
        if has_own and not any(fnmatchcase(path, pattern) for path in others):
            return pattern
    return globs[0]


def gaps(taken: list[str], present: Iterable[str], empty: list[str]) -> Iterator[tuple[str, int]]:
    """Where the numbers of a folder's files skip some: the first path that is missing, with * for
    numbers that cannot be told, and how many are.

    A number is not missing if its file is `present` and was passed over, or if an `empty` file of
    any family has it: a task of datatrove that got no documents leaves one under another name.
    """
    others, spare = _rows(set(present).difference(taken)), _rows(empty, by_text=False)
    for (folder, text), rows in _rows(taken).items():
        beside = others.get((folder, text), []) + spare.get((folder, ()), [])
        for place in range(len(text) - 1):
            for name, missing in _gaps_at(place, text, rows, beside):
                yield os.path.join(folder + os.sep, name), missing


def _rows(paths: Iterable[str], by_text: bool = True) -> dict[tuple[str, _Pieces], _Rows]:
    """The numbers in each name, by its folder and the text around them."""
    rows: dict[tuple[str, _Pieces], _Rows] = {}
    for folder, _, name in (path.rpartition(os.sep) for path in paths):
        text, numbers = _parsed(name)
        rows.setdefault((folder, text if by_text else ()), []).append(numbers)
    return rows


def _gaps_at(place: int, text: _Pieces, rows: _Rows, others: _Rows) -> Iterator[tuple[str, int]]:
    columns = [set(column) for column in zip(*rows, strict=True)]
    column = columns[place]
    if not all(map(str.isdigit, column)) or _is_in_a_date(columns, place):
        return
    total = _TOTAL.match(text[place + 1])
    # A number that repeats is counted anew under each of the numbers before it.
    depth = place if total or len(column) < len(rows) else 0
    seen, there = _counts(rows, place, depth), _counts(rows + others, place, depth)
    example = {row[:depth]: row for row in rows}
    lowest, width = min(map(int, column)), min(map(len, column))
    padded = width >= 3 and any(number.startswith("0") for number in column)
    for group, values in seen.items():
        if total:  # Makers count from 0 or from 1. The Pile counts from 0 and includes its total.
            start = 0 if 0 in there[group] else 1
            expected = range(start, start + int(total[1]))
        elif lowest <= 1 or padded:
            expected = _run_through(values | {0} if lowest == 0 else values)
        else:  # years, sizes or versions
            continue
        if missing := expected.stop - expected.start - sum(n in expected for n in there[group]):
            first = next(number for number in expected if number not in there[group])
            numbers = [
                number if at < depth or len(columns[at]) == 1 else "*"
                for at, number in enumerate(example[group])
            ]
            numbers[place] = f"{first:0{width}}"
            yield _joined(text, numbers), missing


def _is_in_a_date(columns: list[set[str]], place: int) -> bool:
    """Months, weeks, days and hours are skipped for many reasons, so they are no count."""
    if all(map(_YEAR_AND_MONTH.fullmatch, columns[place])):  # as arXiv's 9912 and 0001
        return len({number[:2] for number in columns[place]}) > 1
    for at in range(place, max(place - 3, 0), -1):
        if max(map(len, columns[at])) > 2:
            return False
        if all(map(_YEAR.fullmatch, columns[at - 1])):
            return True
    return False


def _counts(rows: _Rows, place: int, depth: int) -> dict[_Pieces, set[int]]:
    counts: dict[_Pieces, set[int]] = {}
    for row in rows:
        if place < len(row) and row[place].isdigit():
            counts.setdefault(row[:depth], set()).add(int(row[place]))
    return counts


def _run_through(values: set[int]) -> range:
    """From the least to the greatest, unless they are too sparse to be a count, as offsets are."""
    low, high = min(values), max(values)
    is_count = high - low < 2 * len(values) or any(value + 1 in values for value in values)
    return range(low, high + 1) if is_count else range(0)
