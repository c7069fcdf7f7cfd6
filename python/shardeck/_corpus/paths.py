"""From what a user types to a list of token files, the same on every machine."""

import errno
import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardeck._base import checks
from shardeck._corpus import manifest
from shardeck._files import Place, Places, map_side_by_side, urls
from shardeck._formats import names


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
    #: What is wrong, if the pattern could also mean other files.
    ambiguity: str | None = None
    is_manifest: bool = False


def listings(places: Places, patterns: list[str], format: str | None) -> list[Listing]:
    return map_side_by_side(
        lambda pattern: _expand(places.of(pattern), pattern, format),
        patterns,
        is_remote=any(map(urls.is_url, patterns)),
    )


def check_once(paths: Sequence[str]) -> None:
    named = set()
    for path in paths if len(set(paths)) < len(paths) else ():
        if path in named:
            raise ValueError(f"{path} is named twice, so its tokens would be read twice a lap")
        named.add(path)


def token_files(
    places: Places, found: Iterable[Listing], format: str | None
) -> dict[str, str | None]:
    """The absolute path of each manifest and file of tokens, with its format if that is known."""
    paths = [path for listing in found for path in listing.paths]
    check_once(paths)
    totals = names.totals(paths)
    files: dict[str, str | None] = {}
    for path in paths:
        if path not in totals:
            file = names.token_file(path)
            files[file] = format or files.get(file) or names.format_of_index(path)
    for file in sorted(names.cut_up(paths).intersection(files)):
        if not places.of(file).has(file):
            cause = (
                "the token file is missing, as it was cut into pieces. Join them with cat, or "
                "leave out the index: open a glob that ends in .bin, with dtype"
            )
            raise FileNotFoundError(errno.ENOENT, cause, file)
    return files


def mask_files(places: Places, patterns: list[str], files: Sequence[str]) -> dict[str, str]:
    """The loss mask of each token file. They are paired in their order."""
    masks = [path for listing in listings(places, patterns, "flat") for path in listing.paths]
    for both in sorted(set(masks).intersection(files))[:1]:
        raise ValueError(f"{both} is among both the paths and the loss_masks: use narrower globs")
    if len(masks) != len(files):
        raise ValueError(
            f"loss_masks must name one file for each token file, in the same order, but it gives "
            f"{len(masks):,}, from {masks[0]}, for {len(files):,}, from {files[0]}"
        )
    return dict(zip(files, masks, strict=True))


def is_list(paths: Any) -> bool:
    return isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)


def patterns(paths: Any, name: str = "paths") -> list[str]:
    try:
        given = [urls.checked(os.fsdecode(path)) for path in (paths if is_list(paths) else [paths])]
    except TypeError:
        raise TypeError(
            f"{name} must be a path or a list of paths, got {checks.show(paths)}"
        ) from None
    if not given or not all(given):
        raise ValueError(f"{name} must not be empty, got {checks.show(paths)}")
    # A set, or Path.glob's generator, comes in another order on another machine.
    return given if isinstance(paths, Sequence) else names.in_order(given)


def _expand(place: Place, pattern: str, format: str | None) -> Listing:
    path = os.path.expanduser(pattern)
    if urls.is_url(path) and path.endswith(names.MANIFEST):  # It spares a request.
        return Listing(pattern, [path], is_manifest=True)
    is_file = place.is_file(path)
    # Megatron keeps its cache in a folder named as the prefix, so a prefix comes before a folder.
    if not is_file and not path.endswith("/") and place.has(f"{path}.idx"):
        return _prefix(place, pattern, path, format)
    if not is_file and place.is_folder(path):
        return _folder(place, pattern, path, format)
    if is_file or place.has(path):
        return Listing(pattern, [place.absolute(path)], is_manifest=manifest.is_one(place, path))
    if place.has(f"{path}.bin"):
        return _prefix(place, pattern, path, format)  # whose index will be reported missing
    if glob.escape(path) != path:
        return _glob(place, pattern, path, format)
    raise _not_found(pattern, "no such file, folder or Megatron prefix")


def _prefix(place: Place, pattern: str, path: str, format: str | None) -> Listing:
    listing = Listing(pattern, [place.absolute(f"{path}.idx")])
    # The index goes first, so that a cache in the folder is known for one.
    if set(_chosen(listing.paths + place.seen_in(path), format)).difference(listing.paths):
        listing.ambiguity = (
            f"{pattern} is both a Megatron prefix and a folder of token files. Write "
            f"{pattern}.idx for the prefix, or {os.path.join(pattern, '')} for the folder"
        )
    return listing


def _folder(place: Place, pattern: str, path: str, format: str | None) -> Listing:
    entries = place.entries(place.absolute(path))
    if found := _chosen(entries, format):
        return Listing(pattern, names.in_order(found), "*", entries)
    cause = f"this folder has no {' or '.join(names.wanted_suffixes(format))} file"
    if endings := sorted({os.path.splitext(entry)[1] for entry in entries} - {""}):
        cause += f", only {', '.join(endings[:5])}"
    raise _not_found(pattern, f"{cause}; for subfolders, use a glob with **")


def _glob(place: Place, pattern: str, path: str, format: str | None) -> Listing:
    ambiguity, (selector, files) = None, _matches(place, path)
    if (literal := _with_real_folders_escaped(place, path)) != path:
        if files:
            ambiguity = (
                f"{pattern} has a folder's own name in it, which is read as a glob and matches "
                f"{min(files)}. For that folder itself, write {literal}"
            )
        else:
            selector, files = _matches(place, literal)
    if not (
        found := names.without_manifests(files) if format == "flat" else _chosen(files, format)
    ):
        cause = "this glob matches no file"
        if files and not names.without_manifests(files):
            cause += " but manifests, which must be named, or given in a list"
        elif files:
            suffixes = " or ".join(names.wanted_suffixes(format))
            cause += f' that ends in {suffixes}; for bare tokens, pass format="flat"'
        raise _not_found(pattern, cause)
    found = [place.absolute(file) for file in names.in_order(found)]
    folders = set(map(os.path.dirname, found))
    neighbours = [entry for folder in folders for entry in place.seen_in(folder)]
    return Listing(pattern, found, selector, neighbours, ambiguity)


def _matches(place: Place, path: str) -> tuple[str, list[str]]:
    """The files that it matches, or else the prefixes, or else what is in the folders."""
    for pattern in (path, f"{path}.idx", os.path.join(path, "*")):
        if files := place.glob(pattern):
            break
    return os.path.basename(pattern), files


def _with_real_folders_escaped(place: Place, path: str) -> str:
    folder = os.path.dirname(path)
    while glob.escape(folder) != folder and not place.is_folder(folder):
        folder = os.path.dirname(folder)
    return glob.escape(folder) + path[len(folder) :]


def _chosen(paths: list[str], format: str | None) -> list[str]:
    wanted = names.wanted_suffixes(format)
    found = [path for path in paths if names.is_wanted(path, wanted)]
    return names.without_caches(found) if format is None else found


def _not_found(pattern: str, cause: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, cause + urls.advice(pattern), pattern)
