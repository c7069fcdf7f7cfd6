"""From what a user gives as `exclude` to a corpus's own numbers for those documents."""

import os
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks, show
from shardeck._corpus import selection
from shardeck._corpus.contents import Contents
from shardeck._files import absolute, urls
from shardeck._formats import names
from shardeck._state import exclusions

_ALL = "all"


def excluded(contents: Contents, exclude: Any) -> exclusions.Documents:
    """In ascending order. A document that a selection repeats goes with all its copies."""
    if isinstance(exclude, Mapping):
        documents = contents.documents_at(_origins(contents, exclude))
    else:
        documents = _numbers(contents, exclude)
        if len(documents) and contents.selection and contents.selection.has_repeats:
            origins = selection.all_origins(contents.core)[documents]
            documents = contents.documents_at(_ascending(origins))
    checks.integer("the number of excluded documents", len(documents), 0, exclusions.MOST)
    return documents.astype(np.uint64)


def _ascending(numbers: NDArray[Any]) -> NDArray[Any]:
    """As `np.unique`, which hashes, and so takes many seconds over millions."""
    numbers = np.sort(numbers)
    return np.concatenate([numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]])


def _numbers(contents: Contents, exclude: Any) -> NDArray[Any]:
    if isinstance(exclude, str | bytes) or not isinstance(exclude, Iterable):
        raise TypeError(
            f"exclude must be a list of documents, a mask, or a dict of each file's rows, got "
            f"{show(exclude)}"
        )
    count = contents.core.documents
    listed = exclude if hasattr(exclude, "__array__") else list(exclude)
    chosen = selection.checked("exclude", listed, count)
    documents = np.flatnonzero(chosen) if chosen.dtype == bool else _ascending(chosen)
    _check_rows(contents, "exclude", documents, count, "the corpus")
    return documents


def _check_rows(contents: Contents, name: str, rows: NDArray[Any], count: int, where: str) -> None:
    if len(rows) and not contents.indexed and (contents.eos, contents.bos) != (None, None):
        raise ValueError(
            f"{name} is {show(rows[:9].tolist())}, but {contents} has no document index, so its "
            "documents have no numbers: give them an index with Corpus.write. To leave out a "
            f'whole file, pass exclude={{path: "{_ALL}"}}'
        )
    for row in (rows.min(), rows.max()) if len(rows) else ():
        if not 0 <= row < count:
            raise ValueError(f"{name} has document {row}, but {where} has {count:,}")


def _origins(contents: Contents, exclude: Mapping[Any, Any]) -> NDArray[np.int64]:
    files, found = _Files(contents), [np.empty(0, np.int64)]
    for file, given in exclude.items():
        if not isinstance(file, str | os.PathLike):
            raise TypeError(f"exclude's keys must be paths, as origin gives, got {show(file)}")
        if (held := files.documents_of(os.fsdecode(file))) is None:
            continue
        if isinstance(given, str) and given == _ALL:
            rows = np.arange(len(held))
        else:
            name = f"exclude[{file!r}]"
            is_listed = isinstance(given, Iterable) and not hasattr(given, "__array__")
            chosen = selection.checked(name, list(given) if is_listed else given, len(held))
            rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
            _check_rows(contents, name, rows, len(held), "that file")
        found.append(held.start + rows.astype(np.int64))
    return _ascending(np.concatenate(found))


class _Files:
    """A corpus's files, under the names that a blocklist may have for them."""

    def __init__(self, contents: Contents) -> None:
        self._opening, self._paths = contents.opening, contents.parts.paths
        self._numbers = {path: at for at, path in enumerate(self._paths)}
        self._by_name: dict[str, list[int]] = {}
        for at, path in enumerate(self._paths):
            self._by_name.setdefault(os.path.basename(path), []).append(at)

    def documents_of(self, file: str) -> range | None:
        """Their numbers among all the files' documents, unless the corpus lacks the file."""
        firsts = self._opening.firsts
        if self._opening.is_in_memory:
            return range(firsts[-1]) if file == str(self._opening) else None
        at = self._number_of(file)
        return None if at is None else range(firsts[at], firsts[at + 1])

    def _number_of(self, file: str) -> int | None:
        file = urls.checked(os.path.expanduser(file))
        path = names.token_file(file if urls.is_url(file) else absolute(file))
        spellings = (path, f"{path}.bin")  # The second is for a Megatron prefix.
        for path in (path for path in spellings if path in self._numbers):
            return self._numbers[path]
        for path in spellings:
            for at in self._by_name.get(os.path.basename(path), ()):
                if _is_same_file(file, path, self._paths[at]):
                    return at
        is_glob = "*" in file and not os.path.exists(file)
        is_folder = file.endswith("/") or (
            os.path.isdir(file) and not os.path.exists(f"{file}.idx")
        )
        if is_glob or is_folder or file.endswith(names.MANIFEST):
            raise ValueError(f"exclude's keys must be token files, as origin gives, got {file!r}")
        return None


def _is_same_file(given: str, path: str, own: str) -> bool:
    """Passing over a file that has only moved would train on its documents."""
    if os.path.exists(path) and os.path.exists(own):
        return os.path.samefile(path, own)
    is_alike = PurePath(given).parent.name in ("", PurePath(own).parent.name)
    is_elsewhere = urls.is_url(path) != urls.is_url(own) or not (
        urls.is_url(path) or os.path.exists(path)
    )
    if is_alike and is_elsewhere:
        raise ValueError(
            f"exclude names {given}, which is not a file of this corpus, but may be an earlier "
            f"path of {own}: name files as the corpus's origin does, or leave that entry out"
        )
    return False
