"""Where opened files may not be the tokens that the user meant.

Programs exist that mean such things, so each doubt is a warning and changes nothing that is read.
"""

import os
from collections.abc import Hashable, Iterator, Sequence

from shardeck._corpus import datatrove, families, foreign, loss_masks, names, samples, urls
from shardeck._corpus.contents import Contents
from shardeck._corpus.files import Found
from shardeck._corpus.parts import Part
from shardeck._corpus.paths import Listing
from shardeck._corpus.places import Place, Places
from shardeck._corpus.threads import map_side_by_side

# Each sample costs a few reads, which are slow on a cold or remote disk.
_SAMPLED_FILES = 64
_SHOWN = 6
_IF_MEANT = "If you mean it, pass the files as a list"


def doubts_about(
    places: Places,
    listings: list[Listing],
    found: list[Found],
    contents: Contents,
    format: str | None,
    is_thorough: bool,
) -> list[str]:
    """A manifest's files are not among those `found`. They were doubted when it was saved."""
    parts = {each.part.path: each.part for each in found}
    doubts = [listing.ambiguity for listing in listings if listing.ambiguity]
    for listing in listings:
        if listing.selector is not None:
            doubts += _left_out(listing, listing.selector, format)
            doubts += _not_one_family(places.of(listing.pattern), listing, parts)
    doubts += _reached_twice(found)
    # Otherwise a foreign file has been refused.
    if format == "flat" or contents.dtype.itemsize == 1:
        doubts += _foreign(found)
    bare = [
        at
        for at, part in enumerate(contents.parts if found or is_thorough else ())
        if part.format == "flat" and (is_thorough or part.path in parts)
    ]
    doubts += _misread(contents, bare if is_thorough else _spread(bare, _SAMPLED_FILES))
    if contents.parts.paths[0] in parts:
        doubts += _doubled_markers(contents)
        doubts += loss_masks.doubts_about_targets(contents)
    doubts += loss_masks.doubts_about_pairs(list(parts.values()))
    return doubts


def _left_out(listing: Listing, selector: str, format: str | None) -> Iterator[str]:
    taken, wanted = set(listing.paths), names.wanted_suffixes(format)
    missed = names.near_misses(listing.neighbours, selector, wanted)
    if missed := [path for path in missed if path not in taken]:
        yield (
            f"{listing.pattern} leaves out what may be token files that are unfinished, packed or "
            f"misnamed: {_some(missed)}. Finish, unpack, rename or remove them"
        )
    if halves := names.halves(listing.neighbours, selector):
        yield (
            f"{listing.pattern} leaves out files whose tokens or index are missing: "
            f"{_some(halves)}. Restore what is missing, or remove them"
        )


def _not_one_family(place: Place, listing: Listing, parts: dict[str, Part]) -> Iterator[str]:
    own = {file: parts[file] for file in map(names.token_file, listing.paths) if file in parts}
    filled = [file for file, part in own.items() if part.tokens]
    if len(groups := families.families(filled)) > 1:
        globs = [families.glob_of(group, filled) for group in groups[:_SHOWN]]
        yield (
            f"{listing.pattern} joins files whose names differ in more than their numbers, so it "
            "may train on a validation set, a mask or a second copy. Open one of "
            f"{_some(globs, len(groups))}. {_IF_MEANT}"
        )
    else:
        yield from _mixed_types(listing, {file: own[file] for file in filled})
        yield from _lost_masks(listing, [own[file] for file in filled])
    yield from _gaps(listing, filled, [file for file, part in own.items() if not part.tokens])
    yield from _short_merges(place, listing, own)


def _short_merges(place: Place, listing: Listing, parts: dict[str, Part]) -> Iterator[str]:
    for total, merged in names.totals(listing.neighbours).items():
        if not all(file in parts for file in merged):  # a glob chose some
            continue
        stated, found = datatrove.stated_count(place, total), sum(parts[f].tokens for f in merged)
        if stated is not None and stated != found:
            yield (
                f"{total} counts {stated:,} tokens, but its files have {found:,}. Restore those "
                f"that are missing, or remove those of an earlier merge. {_IF_MEANT}"
            )


def _mixed_types(listing: Listing, parts: dict[str, Part]) -> Iterator[str]:
    kinds = {(part.format, part.dtype): file for file, part in reversed(parts.items())}
    if len(kinds) > 1:
        found = sorted(f"{file} ({format}, {dtype})" for (format, dtype), file in kinds.items())
        yield (
            f"{listing.pattern} joins files of several formats or token types, which may come from "
            f"different tokenizers: {_some(found)}. Keep each kind in its own folder. {_IF_MEANT}"
        )


def _lost_masks(listing: Listing, parts: list[Part]) -> Iterator[str]:
    lost = [f"{part.path}.loss" for part in parts if part.loss_checksum is None]
    if 0 < len(lost) < len(parts):
        yield (
            f"{listing.pattern} has loss masks for only some of its files, so all of the others' "
            f"tokens are targets: it lacks {_some(lost)}. Restore what is missing. {_IF_MEANT}"
        )


def _gaps(listing: Listing, filled: list[str], empty: list[str]) -> Iterator[str]:
    present, spare = _by_folder(listing.neighbours), _by_folder(empty)
    gaps = [
        (os.path.join(folder, gap.first), gap.missing)
        for folder, taken in _by_folder(filled).items()
        for gap in families.gaps(taken, present.get(folder, ()), spare.get(folder, ()))
    ]
    if gaps:
        lost = _some([path for path, _ in gaps], sum(missing for _, missing in gaps))
        yield (
            f"{listing.pattern} has a gap in its files' numbers: it lacks {lost}. Restore what is "
            f"missing. {_IF_MEANT}"
        )


def _by_folder(files: list[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for folder, _, name in (file.rpartition(os.sep) for file in files):
        folders.setdefault(folder + os.sep, []).append(name)
    return folders


def _reached_twice(found: list[Found]) -> Iterator[str]:
    first: dict[Hashable, str] = {}
    pairs = []
    for part, _, identity, _ in found:
        known = first.setdefault((identity, part.size), part.path)
        if known != part.path and identity and part.tokens:
            pairs.append(f"{part.path} is {known}")
    if pairs:
        yield (
            f"links lead to the same file, so its tokens are read twice a lap: {_some(pairs)}. "
            "Name each file once. To repeat data, give it more weight in a mixture"
        )


def _foreign(found: list[Found]) -> Iterator[str]:
    kinds: dict[foreign.Foreign, list[str]] = {}
    for each in found:
        if each.seems:
            kinds.setdefault(each.seems, []).append(each.part.path)
    for kind, files in kinds.items():
        yield f"{_some(files)}: read as bare tokens, but it seems to be {kind}"


def _misread(contents: Contents, bare: list[int]) -> Iterator[str]:
    def sign_in(at: int) -> str | None:
        part, width = contents.parts[at], contents.parts[at].type.itemsize

        def read(start: int, stop: int) -> bytes:
            return contents.tokens(at, start // width, stop // width).tobytes()

        sign = samples.misreading(samples.sample(read, part.tokens * width, part.dtype))
        return sign and f"{part.path} does not look like tokens of dtype {part.dtype}: {sign}"

    signs = map_side_by_side(sign_in, bare, is_remote=urls.is_url(contents.parts.paths[0]))
    yield from list(filter(None, signs))[:1]


def _doubled_markers(contents: Contents) -> Iterator[str]:
    part = contents.parts[0]
    scanned = min(part.tokens, samples.SCANNED_FOR_MARKERS)
    for name, marker in (("eos", contents.eos), ("bos", contents.bos)):
        if marker is not None and samples.comes_in_pairs(contents.tokens(0, 0, scanned), marker):
            cure = "" if contents.indexed else ", or give the documents an index with Corpus.write"
            yield (
                f"{name}={marker} both ends and starts the documents of {part.name}, so it makes "
                f"a document of one token between every two. Leave out {name}{cure}"
            )


def _spread(parts: list[int], most: int) -> list[int]:
    if len(parts) <= most:
        return parts
    return [parts[(len(parts) - 1) * at // (most - 1)] for at in range(most)]


def _some(items: Sequence[str], count: int | None = None) -> str:
    more = (len(items) if count is None else count) - len(items[:_SHOWN])
    return ", ".join(items[:_SHOWN]) + (f" and {more:,} more" if more else "")
