"""From what a user types to a corpus's contents: by listing and opening files, or by a manifest."""

from collections.abc import Iterable
from typing import Any, cast

from shardeck._corpus import manifest, paths
from shardeck._corpus.contents import Contents, restored
from shardeck._corpus.doubts import Given, check_files
from shardeck._corpus.manifest import Manifest
from shardeck._files import Places, Progress, Settings, map_side_by_side, urls
from shardeck._formats import Files, Found, Part, Parts, check_format, check_type, find, token_type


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
    progress: Progress = lambda done, total: None,
) -> Contents:
    """Without `has_doubts`, it takes the files for what they are said to be."""
    check_format(format)
    dtype = None if dtype is None else token_type(dtype)
    patterns = paths.patterns(given)
    mask_patterns = [] if loss_masks is None else paths.patterns(loss_masks, "loss_masks")
    settings = _for_paths(settings, patterns + mask_patterns)
    places = Places(settings.storage())
    listings = paths.listings(places, patterns, format)
    manifests = {
        listing.paths[0]: manifest.read(places.of(listing.paths[0]), listing.paths[0])
        for listing in listings
        if listing.is_manifest
    }
    for each in manifests.values():
        if mask_patterns:
            raise ValueError(
                f"loss_masks cannot be added to the manifest {each.path}: open the files with "
                "them, and save the manifest again"
            )
        settings = _for_paths(settings, each.parts.paths)
        settings = _for_paths(settings, filter(None, each.parts.by_name["loss_path"]))
        places = Places(settings.storage())

    files = paths.token_files(places, listings, format)
    unopened = [path for path in files if path not in manifests]
    masks = paths.mask_files(places, mask_patterns, unopened) if mask_patterns else {}
    found = map_side_by_side(
        lambda path: find(places, path, files[path], dtype, masks.get(path)),
        unopened,
        is_remote=any(map(urls.is_url, unopened + mask_patterns)),
        progress=progress,
    )
    if len(files) == len(manifests) == 1:
        contents = _of_one(next(iter(manifests.values())), settings, eos, bos)
    else:
        contents = _joined(list(files), manifests, found, settings, eos, bos)
    check_type(contents.parts.kinds, dtype)
    if manifests:
        cast(Files, contents.opening).share_versions()
    else:
        contents.core.check_small_indexes()
    for each in manifests.values():
        _check_format_of(each, format)
        if is_thorough:
            _check_is_current(places, each)
    if has_doubts:
        given_as = Given(listings, format, paths.is_list(given))
        check_files(places, given_as, found, contents, is_thorough)
    return contents


def _for_paths(settings: Settings, some: Iterable[str]) -> Settings:
    url = next(filter(urls.is_url, some), None)
    return settings if url is None else settings.for_url(url)


def _of_one(saved: Manifest, settings: Settings, eos: Any, bos: Any) -> Contents:
    with manifest.blamed(saved.path):
        paths.check_once(saved.parts.paths)
        files = Files(saved.parts, settings)
        Contents(files).viewing(saved.windows, saved.selection).core.with_bounds(saved.bounds)
        view = saved.bounds, saved.fingerprint, saved.windows, saved.selection, saved.digest
        contents = restored(files, saved.eos, saved.bos, *view)
    if eos is not None or bos is not None:
        contents = restored(files, eos, bos, *view)
    if saved.selection and contents.core.documents:
        contents.core.origin(0)  # so that a table which was left behind is missed at once
    return contents


def _joined(
    order: list[str],
    manifests: dict[str, Manifest],
    found: list[Found],
    settings: Settings,
    eos: Any,
    bos: Any,
) -> Contents:
    markers = set()
    for each in manifests.values():
        if (alone := _of_one(each, settings, None, None)).is_split or alone.selection:
            kind = "selection" if alone.selection else "split"
            raise ValueError(f"{each.path} is the manifest of a {kind}, so it must be opened alone")
        markers.add((alone.eos, alone.bos))
    if eos is None and bos is None and markers:
        if len(markers) > 1:
            raise ValueError(f"the manifests differ in their eos and bos, {markers}: pass yours")
        ((eos, bos),) = markers
    opened = iter(found)
    parts: list[Part] = []
    for path in order:
        parts += manifests[path].parts if path in manifests else [next(opened).part]
    paths.check_once([part.path for part in parts])
    return Contents(Files(Parts.of(parts), settings, found), eos, bos)


def _check_is_current(places: Places, saved: Manifest) -> None:
    def check(part: Part) -> None:
        now = find(places, part.path, part.format, part.type, part.loss_path).part
        for field, then, found in zip(Part._fields, part, now, strict=True):
            if then != found:
                raise ValueError(
                    f"{saved.path} is stale, since {part.path} has changed: {field} was {then}, "
                    f"and is {found}. Restore the files, or open them and save a new manifest"
                )

    map_side_by_side(check, list(saved.parts), is_remote=urls.is_url(saved.parts[0].path))
    if saved.selection:
        manifest.check_table(places.of(saved.selection.path), saved, saved.selection)


def _check_format_of(saved: Manifest, format: str | None) -> None:
    for part in saved.parts.kinds if format not in (None, "flat") else ():
        if part.format != format:
            raise ValueError(f"format is {format!r}, but {saved.path} lists {part.format} files")
