"""From what a user types to a list of token files, the same on every machine."""

import errno
import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from shardeck._base import checks
from shardeck._corpus import names


@dataclass
class Listing:
    """What one path of the user's stands for."""

    pattern: str
    #: Absolute paths of token files, and of their indexes and the like.
    paths: list[str]
    #: The glob that chose among base names. It is None if the user named the file.
    selector: str | None = None
    #: Everything in the folders that it chose from.
    neighbours: list[str] = field(default_factory=list)
    #: A warning, if the pattern could also mean other files.
    ambiguity: str | None = None


def listings(paths: Any, format: str | None) -> list[Listing]:
    return [_expand(pattern, format) for pattern in _patterns(paths)]


def token_files(found: Iterable[Listing], format: str | None) -> list[tuple[str, str | None]]:
    """The absolute path of each file of tokens, with its format if that is known."""
    paths = [path for listing in found for path in listing.paths]
    totals = names.totals(paths)
    files: dict[str, str | None] = {}
    named = set()
    for path in paths:
        if path in named:
            raise ValueError(f"{path} is named twice, so its tokens would be read twice a lap")
        named.add(path)
        if path not in totals:
            file = names.token_file(path)
            files[file] = format or files.get(file) or names.format_of_index(path)
    for file in sorted(names.cut_up(paths).intersection(files)):
        if not os.path.lexists(file):
            cause = (
                "the token file is missing, as it was cut into pieces. Join them with cat, or "
                "leave out the index: open a glob that ends in .bin, with dtype"
            )
            raise FileNotFoundError(errno.ENOENT, cause, file)
    return list(files.items())


def absolute(path: str) -> str:
    """Keeps links, whose names matter, except before `..`: that is the parent of their target."""
    if os.pardir in path and os.pardir in (parts := PurePath(path).parts):
        last = len(parts) - parts[::-1].index(os.pardir)
        path = os.path.join(os.path.realpath(os.path.join(*parts[:last])), *parts[last:])
    return os.path.abspath(path)


def _patterns(paths: Any) -> list[str]:
    one = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    try:
        patterns = [os.fsdecode(path) for path in ([paths] if one else paths)]
    except TypeError:
        raise TypeError(
            f"paths must be a path or a list of paths, got {checks.show(paths)}"
        ) from None
    if not patterns or not all(patterns):
        raise ValueError(f"paths must not be empty, got {checks.show(paths)}")
    # A set, or Path.glob's generator, comes in another order on another machine.
    return patterns if isinstance(paths, Sequence) else names.in_order(patterns)


def _expand(pattern: str, format: str | None) -> Listing:
    path = os.path.expanduser(pattern)
    # Megatron keeps its cache in a folder named as the prefix, so a prefix comes before a folder.
    if not os.path.isfile(path) and os.path.exists(f"{path}.idx"):
        return _prefix(pattern, path, format)
    if os.path.isdir(path):
        return _folder(pattern, path, format)
    if os.path.lexists(path):
        return Listing(pattern, [absolute(path)])
    if os.path.exists(f"{path}.bin"):
        return _prefix(pattern, path, format)  # whose index will be reported missing
    if glob.escape(path) != path:
        return _glob(pattern, path, format)
    raise _not_found(pattern, "no such file, folder or Megatron prefix")


def _prefix(pattern: str, path: str, format: str | None) -> Listing:
    listing = Listing(pattern, [absolute(f"{path}.idx")])
    # The index goes first, so that a cache in the folder is known for one.
    if set(_chosen(listing.paths + _entries(path), format)).difference(listing.paths):
        listing.ambiguity = (
            f"{pattern} is both a Megatron prefix and a folder of token files, and only the prefix "
            f"is read. Write {pattern}.idx for the prefix, or {os.path.join(pattern, '')} for the "
            "folder"
        )
    return listing


def _folder(pattern: str, path: str, format: str | None) -> Listing:
    folder = absolute(path)
    entries = [os.path.join(folder, name) for name in os.listdir(folder) if name[0] != "."]
    if found := _chosen(entries, format):
        return Listing(pattern, names.in_order(found), "*", entries)
    cause = f"this folder has no {' or '.join(names.wanted_suffixes(format))} file"
    if endings := sorted({os.path.splitext(entry)[1] for entry in entries} - {""}):
        cause += f", only {', '.join(endings[:5])}"
    raise _not_found(pattern, f"{cause}; for subfolders, use a glob with **")


def _glob(pattern: str, path: str, format: str | None) -> Listing:
    ambiguity, (selector, files) = None, _matches(path)
    if (literal := _with_real_folders_escaped(path)) != path:
        if files:
            ambiguity = (
                f"{pattern} has a folder's own name in it, which is read as a glob and matches "
                f"{min(files)}. For that folder itself, write {literal}"
            )
        else:
            selector, files = _matches(literal)
    if not (found := files if format == "flat" else _chosen(files, format)):
        cause = "this glob matches no file"
        if files:
            suffixes = " or ".join(names.wanted_suffixes(format))
            cause += f' that ends in {suffixes}; for bare tokens, pass format="flat"'
        raise _not_found(pattern, cause)
    found = [absolute(file) for file in names.in_order(found)]
    neighbours = [
        entry for folder in set(map(os.path.dirname, found)) for entry in _entries(folder)
    ]
    return Listing(pattern, found, selector, neighbours, ambiguity)


def _matches(path: str) -> tuple[str, list[str]]:
    """The files that it matches, or else the prefixes, or else what is in the folders."""
    for pattern in (path, f"{path}.idx", os.path.join(path, "*")):
        if files := [f for f in glob.glob(pattern, recursive=True) if not os.path.isdir(f)]:
            break
    return os.path.basename(pattern), files


def _with_real_folders_escaped(path: str) -> str:
    folder = os.path.dirname(path)
    while folder != os.path.dirname(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return glob.escape(folder) + path[len(folder) :]


def _chosen(paths: list[str], format: str | None) -> list[str]:
    wanted = names.wanted_suffixes(format)
    found = [path for path in paths if names.is_wanted(path, wanted)]
    return names.without_caches(found) if format is None else found


def _entries(folder: str) -> list[str]:
    """For warnings only, so a folder that cannot be listed is no error."""
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder) if name[0] != "."]
    except OSError:
        return []


def _not_found(pattern: str, cause: str) -> FileNotFoundError:
    if names.is_url(pattern):
        cause += "; a corpus is mapped into memory, so it must be on a mounted file system"
    return FileNotFoundError(errno.ENOENT, cause, pattern)
