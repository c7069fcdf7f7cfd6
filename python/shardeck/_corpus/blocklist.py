"""From what a user gives as `exclude` to a corpus's own numbers for those documents."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks, show
from shardeck._corpus import selection
from shardeck._corpus.contents import Contents
from shardeck._corpus.corpus import Corpus, contents_of
from shardeck._files import absolute, urls
from shardeck._formats import names
from shardeck._state import exclusions

_ALL = "all"


def excluded(corpus: Corpus, exclude: Any) -> exclusions.Documents:
    """In ascending order. A document that a selection repeats goes with all its copies."""
    contents = contents_of(corpus)
    if isinstance(exclude, Mapping):
        documents = contents.documents_at(_origins(contents, exclude))
    elif isinstance(exclude, str | bytes) or not isinstance(exclude, Iterable):
        raise TypeError(
            f"exclude must be a list of documents, a mask, or a dict of each file's rows, got "
            f"{show(exclude)}"
        )
    else:
        documents = _rows(contents, "exclude", exclude, contents.core.documents, "the corpus")
        if len(documents) and contents.selection and contents.selection.has_repeats:
            origins = np.concatenate(list(selection.origins_of(contents.core)))[documents]
            documents = contents.documents_at(_ascending(origins))
    checks.integer("the number of excluded documents", len(documents), 0, exclusions.MOST)
    return documents.astype(np.uint64)


def union(corpus: Corpus, blocklists: Iterable[Any]) -> exclusions.Documents:
    found = [excluded(corpus, each) for each in blocklists if len(each)]
    return _ascending(np.concatenate([np.empty(0, np.uint64), *found]))


def of_all(corpus: Corpus) -> dict[str, NDArray[np.int64]]:
    """The blocklist that names each of its documents."""
    contents = contents_of(corpus)
    origins = np.sort(np.concatenate(list(selection.origins_of(contents.core))))
    if contents.opening.is_in_memory:
        return {str(contents.opening): origins}
    firsts = contents.opening.firsts
    rows = np.split(origins, origins.searchsorted(firsts[1:-1]))
    by_file = zip(contents.parts.paths, rows, firsts, strict=False)
    return {path: own - first for path, own, first in by_file}


def by_corpus(corpora: Sequence[Corpus], exclude: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each one's entries. A local file that none of them has must exist, or it is a misspelling."""
    holders: dict[str, list[int]] = {}
    for number, corpus in enumerate(corpora if exclude else ()):
        for path in contents_of(corpus).parts.paths:
            holders.setdefault(path, []).append(number)
    by_name, numbers = _by_name(holders), list(holders.values())
    shares: list[dict[str, Any]] = [{} for _ in corpora]
    for file, rows in exclude.items():
        if (at := _number_of(file, by_name)) is not None:
            for number in numbers[at]:
                shares[number][file] = rows
        elif not (urls.is_url(file) or os.path.exists(file) or os.path.exists(f"{file}.idx")):
            raise urls.not_found(file, "no such file")
    return shares


def _by_name(paths: Iterable[str]) -> dict[str, dict[str, int]]:
    by_name: dict[str, dict[str, int]] = {}
    for number, path in enumerate(paths):
        by_name.setdefault(os.path.basename(path), {})[path] = number
    return by_name


def _ascending(numbers: NDArray[Any]) -> NDArray[Any]:
    """As `np.unique`, which hashes, and so takes many seconds over millions."""
    numbers = np.sort(numbers)
    return np.concatenate([numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]])


def _rows(contents: Contents, name: str, given: Any, count: int, where: str) -> NDArray[Any]:
    """Ascending numbers, from a mask or a list of some of so many documents."""
    is_listed = isinstance(given, Iterable) and not hasattr(given, "__array__")
    chosen = selection.checked(name, list(given) if is_listed else given, count)
    rows = np.flatnonzero(chosen) if chosen.dtype == bool else _ascending(chosen)
    if len(rows) and not contents.indexed and (contents.eos, contents.bos) != (None, None):
        raise ValueError(
            f"{name} is {show(rows[:9].tolist())}, but {contents} has no document index, so its "
            "documents have no numbers: give them an index with `shardeck index`. To leave out a "
            f'whole file, pass exclude={{path: "{_ALL}"}}'
        )
    for row in (rows[0], rows[-1]) if len(rows) else ():
        if not 0 <= row < count:
            raise ValueError(f"{name} has document {row}, but {where} has {count:,}")
    return rows


def _origins(contents: Contents, exclude: Mapping[Any, Any]) -> NDArray[np.int64]:
    """The excluded documents' numbers among those of all the files."""
    opening, found = contents.opening, [np.empty(0, np.int64)]
    by_name = _by_name(contents.parts.paths)
    for key, given in exclude.items():
        file = urls.typed("exclude's keys", key, "paths, as origin gives")
        if opening.is_in_memory and file == str(opening):
            first, stop = 0, int(opening.firsts[-1])
        elif not opening.is_in_memory and (at := _number_of(file, by_name)) is not None:
            first, stop = opening.firsts[at : at + 2].tolist()
        else:
            continue
        if isinstance(given, str) and given == _ALL:
            found.append(np.arange(first, stop))
        else:
            rows = _rows(contents, f"exclude[{key!r}]", given, stop - first, "that file")
            found.append(first + rows.astype(np.int64))
    return _ascending(np.concatenate(found))


def _number_of(file: str, by_name: dict[str, dict[str, int]]) -> int | None:
    """Its place among the corpus's files, under any name that a blocklist may have for it."""
    tokens = names.token_file(absolute(file))
    # The second spelling is for a Megatron prefix.
    alike = {path: by_name.get(os.path.basename(path), {}) for path in (tokens, f"{tokens}.bin")}
    for path, numbers in alike.items():
        if path in numbers:
            return numbers[path]
    for path, numbers in alike.items():
        for own, number in numbers.items():
            if _is_same_file(file, path, own):
                return number
    is_glob = "*" in file and not os.path.exists(file)
    is_folder = file.endswith("/") or (os.path.isdir(file) and not os.path.exists(f"{file}.idx"))
    if is_glob or is_folder or file.endswith(names.MANIFEST):
        raise ValueError(f"exclude's keys must be token files, as origin gives, got {file!r}")
    return None


def _is_same_file(given: str, path: str, own: str) -> bool:
    """Passing over a file that has only moved would train on its documents."""
    exists = os.path.exists(path)
    if exists and os.path.exists(own):
        return os.path.samefile(path, own)
    is_alike = PurePath(given).parent.name in ("", PurePath(own).parent.name)
    is_elsewhere = not urls.is_url(own) if urls.is_url(path) else urls.is_url(own) or not exists
    if is_alike and is_elsewhere:
        raise ValueError(
            f"exclude names {given}, which is not a file of this corpus, but may be an earlier "
            f"path of {own}: name files as the corpus's origin does, or leave that entry out"
        )
    return False
