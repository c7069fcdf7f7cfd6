"""From what a user types to a corpus's contents: by listing and opening files, or by a manifest."""

import errno
import glob
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from shardeck._base import show
from shardeck._corpus import doubts
from shardeck._corpus.contents import Contents
from shardeck._corpus.manifest import Manifest
from shardeck._files import Listing, Place, Places, Settings, listings, manifests, threads, urls
from shardeck._formats import FORMATS, Files, Found, Part, Parts, find, names, token_type


def open_files(
    given: Any,
    format: str | None,
    dtype: Any,
    eos: Any,
    bos: Any,
    settings: Settings,
    *,
    loss_masks: Any = None,
    has_doubts: bool = True,
    is_thorough: bool = False,
    progress: threads.Progress = lambda done, total: None,
) -> Contents:
    """Without `has_doubts`, it takes the files for what they are said to be."""
    if format is not None and not (isinstance(format, str) and format in FORMATS):
        raise ValueError(f"format must be one of {FORMATS} or None, got {show(format)}")
    dtype = None if dtype is None else token_type(dtype)
    patterns = listings.patterns("paths", given)
    mask_patterns = [] if loss_masks is None else listings.patterns("loss_masks", loss_masks)
    settings = settings.for_paths(patterns + mask_patterns)
    places = Places(settings.storage())
    listed = threads.side_by_side(partial(_listing, places, format), patterns, patterns)
    saved = {each.paths[0]: Manifest(places, each.paths[0]) for each in listed if each.is_manifest}
    for each in saved.values():
        if mask_patterns:
            raise ValueError(
                f"loss_masks cannot be added to the manifest {each.path}: open the files with "
                "them, and save the manifest again"
            )
        settings = settings.for_paths(each.parts.paths)
        settings = settings.for_paths(filter(None, each.parts.by_name["loss_path"]))
        places = Places(settings.storage())

    files = _token_files(places, [path for each in listed for path in each.paths], format)
    unopened = [path for path in files if path not in saved]
    masks = _mask_files(places, mask_patterns, unopened) if mask_patterns else {}

    def find_one(path: str) -> Found:
        return find(places, path, files[path], dtype, masks.get(path))

    found = threads.side_by_side(find_one, unopened, unopened + mask_patterns, progress)
    if len(files) == len(saved) == 1:
        contents = next(iter(saved.values())).open(settings, eos, bos)
    else:
        parts = (each.part for each in found)
        order = [saved.get(path) or next(parts) for path in files]
        contents = joined(order, settings, found, eos, bos)
    for part in contents.opening.by_type.values():
        if dtype is not None and part.type != dtype:
            raise ValueError(f"{part.name} is for {part.dtype} tokens, but dtype is {dtype}")
    if saved:
        cast(Files, contents.opening).share_versions()
    else:
        contents.core.check_small_indexes()
    for path, each in saved.items():
        for part in each.parts.kinds:
            if format not in (None, "flat", part.format):
                raise ValueError(f"format is {format!r}, but {path} lists {part.format} files")
        if is_thorough:
            each.check_is_current(places)
    if has_doubts:
        doubts.check(places, listed, listings.is_list(given), format, found, contents, is_thorough)
    return contents


def joined(
    order: Sequence[Manifest | Part],
    settings: Settings,
    found: Sequence[Found] = (),
    eos: Any = None,
    bos: Any = None,
) -> Contents:
    markers = set()
    for each in (each for each in order if isinstance(each, Manifest)):
        if (alone := each.open(settings)).is_split or alone.selection:
            kind = "selection" if alone.selection else "split"
            raise ValueError(f"{each.path} is the manifest of a {kind}, so it must be opened alone")
        markers.add((alone.eos, alone.bos))
    if eos is None and bos is None and markers:
        if len(markers) > 1:
            raise ValueError(f"the manifests differ in their eos and bos, {markers}: pass yours")
        ((eos, bos),) = markers
    parts = [part for each in order for part in ([each] if isinstance(each, Part) else each.parts)]
    names.check_once([part.path for part in parts])
    return Contents(Files(Parts.of(parts), settings, found), eos, bos)


def _token_files(places: Places, paths: list[str], format: str | None) -> dict[str, str | None]:
    """Each manifest and file of tokens, with its format if that is known."""
    names.check_once(paths)
    totals = names.totals(paths)
    files: dict[str, str | None] = {}
    for path in paths:
        if path not in totals:
            file = names.token_file(path)
            told = names.FORMAT_OF_INDEX.get(names.known_suffix(path))
            files[file] = format or files.get(file) or told
    for file in sorted(names.cut_up(paths).intersection(files)):
        if not places.of(file).has(file):
            cause = (
                "the token file is missing, as it was cut into pieces. Join them with cat, or "
                "leave out the index: open a glob that ends in .bin, with dtype"
            )
            raise FileNotFoundError(errno.ENOENT, cause, file)
    return files


def _mask_files(places: Places, patterns: list[str], files: list[str]) -> dict[str, str]:
    """The loss mask of each token file. They are paired in their order."""
    listed = threads.side_by_side(partial(_listing, places, "flat"), patterns, patterns)
    masks = [path for listing in listed for path in listing.paths]
    for both in sorted(set(masks).intersection(files))[:1]:
        raise ValueError(f"{both} is among both the paths and the loss_masks: use narrower globs")
    if len(masks) != len(files):
        raise ValueError(
            f"loss_masks must name one file for each token file, in the same order, but it gives "
            f"{len(masks):,}, from {masks[0]}, for {len(files):,}, from {files[0]}"
        )
    return dict(zip(files, masks, strict=True))


def _listing(places: Places, format: str | None, pattern: str) -> Listing:
    place, path = places.of(pattern), os.path.expanduser(pattern)
    if urls.is_url(path) and path.endswith(names.MANIFEST):  # It spares a request.
        return Listing(pattern, [path], is_manifest=True)
    is_file = place.is_file(path)
    # Megatron keeps its cache in a folder named as the prefix, so a prefix comes before a folder.
    if not is_file and not path.endswith("/") and place.has(f"{path}.idx"):
        return _prefix(place, pattern, path, format)
    if not is_file and place.is_folder(path):
        return _folder(place, pattern, path, format)
    if is_file or place.has(path):
        is_manifest = path.endswith(names.MANIFEST)
        if is_file and not (is_manifest or names.known_suffix(path)):
            is_manifest = place.open(path).head.startswith(manifests.MAGIC)
        return Listing(pattern, [place.absolute(path)], is_manifest=is_manifest)
    if place.has(f"{path}.bin"):
        return _prefix(place, pattern, path, format)  # whose index will be reported missing
    if glob.escape(path) != path:
        return _glob(place, pattern, format)
    raise urls.not_found(pattern, "no such file, folder or Megatron prefix")


def _prefix(place: Place, pattern: str, path: str, format: str | None) -> Listing:
    index = [place.absolute(f"{path}.idx")]
    # The index goes first, so that a cache in the folder is known for one.
    is_both = set(names.chosen(index + place.seen_in(path), format)).difference(index)
    ambiguity = (
        f"{pattern} is both a Megatron prefix and a folder of token files. Write {pattern}.idx "
        f"for the prefix, or {os.path.join(pattern, '')} for the folder"
    )
    return Listing(pattern, index, ambiguity=ambiguity if is_both else None)


def _folder(place: Place, pattern: str, path: str, format: str | None) -> Listing:
    entries = place.entries(place.absolute(path))
    if found := names.chosen(entries, format):
        return Listing(pattern, listings.in_order(found), "*", entries)
    cause = f"this folder has no {' or '.join(names.wanted_suffixes(format))} file"
    if endings := sorted({os.path.splitext(entry)[1] for entry in entries} - {""}):
        cause += f", only {', '.join(endings[:5])}"
    raise urls.not_found(pattern, f"{cause}; for subfolders, use a glob with **")


def _glob(place: Place, pattern: str, format: str | None) -> Listing:
    matched = listings.matches(place, pattern, ".idx")
    files = names.without_manifests(matched.paths)
    if not (found := files if format == "flat" else names.chosen(files, format)):
        cause = "this glob matches no file"
        if files:
            suffixes = " or ".join(names.wanted_suffixes(format))
            cause += f' that ends in {suffixes}; for bare tokens, pass format="flat"'
        elif matched.paths:
            cause += " but manifests, which must be named, or given in a list"
        raise urls.not_found(pattern, cause)
    found = list(map(place.absolute, listings.in_order(found)))
    folders = set(map(os.path.dirname, found))
    neighbours = [entry for folder in folders for entry in place.seen_in(folder)]
    return matched._replace(paths=found, neighbours=neighbours)
