"""From what a user types to lists of files, in the same order on every machine."""

import glob
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardeck._base import show
from shardeck._files import urls
from shardeck._files.places import Place


class Listing(NamedTuple):
    """What one path of the user's stands for."""

    pattern: str
    paths: list[str]
    #: The glob that chose among base names. It is None if the user named the file.
    selector: str | None = None
    #: Everything in the folders that it chose from.
    neighbours: Sequence[str] = ()
    #: What is wrong, if the pattern could also mean other files.
    ambiguity: str | None = None
    is_manifest: bool = False


def in_order(paths: Iterable[str], separator: str = os.sep) -> list[str]:
    """Sorted by their bytes, with forward slashes, so that every system agrees."""
    return sorted(paths, key=lambda path: os.fsencode(path.replace(separator, "/")))


def is_list(paths: Any) -> bool:
    return isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)


def patterns(name: str, paths: Any) -> list[str]:
    try:
        given = [urls.checked(os.fsdecode(path)) for path in (paths if is_list(paths) else [paths])]
    except TypeError:
        raise TypeError(f"{name} must be a path or a list of paths, got {show(paths)}") from None
    if not given or not all(given):
        raise ValueError(f"{name} must not be empty, got {show(paths)}")
    # A set, or Path.glob's generator, comes in another order on another machine.
    return given if isinstance(paths, Sequence) else in_order(given)


def matches(place: Place, pattern: str, suffix: str) -> Listing:
    """The files that a glob matches, or else matches with `suffix`, or else its folders hold."""

    def listed(path: str) -> Listing:
        for each in (path, path + suffix, os.path.join(path, "*")):
            if files := place.glob(each):
                break
        return Listing(pattern, files, os.path.basename(each))

    path = os.path.expanduser(pattern)
    found, folder = listed(path), os.path.dirname(path)
    while glob.escape(folder) != folder and not place.is_folder(folder):
        folder = os.path.dirname(folder)
    if (literal := glob.escape(folder) + path[len(folder) :]) == path:
        return found
    if not found.paths:
        return listed(literal)
    return found._replace(
        ambiguity=f"{pattern} has a folder's own name in it, which is read as a glob and matches "
        f"{min(found.paths)}. For that folder itself, write {literal}"
    )
