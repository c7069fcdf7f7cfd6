"""Opens token files, and says where they may not be the tokens that the user meant.

Programs exist that mean such things, so each doubt is a warning and changes nothing that is read.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from shardeck._corpus import datatrove, families, foreign, names, paths, samples
from shardeck._corpus.contents import Contents
from shardeck._corpus.files import Files, check_format
from shardeck._corpus.parts import Part, token_type
from shardeck._corpus.paths import Listing

# Each sample costs a few reads, which are slow on a cold or remote disk.
_SAMPLED_FILES = 64
_SHOWN = 6
_IF_MEANT = "If you mean it, pass the files as a list"


def open_files(
    given: Any,
    format: str | None,
    dtype: Any,
    eos: Any = None,
    bos: Any = None,
    *,
    sample_every_file: bool = False,
) -> tuple[Contents, list[str]]:
    """The contents, and the doubts about them."""
    check_format(format)
    dtype = None if dtype is None else token_type(dtype)
    listings = paths.listings(given, format)
    files = paths.token_files(listings, format)
    contents = Contents(Files(files, dtype), eos, bos)
    parts = {path: part for (path, _), part in zip(files, contents.parts, strict=True)}

    doubts = [listing.ambiguity for listing in listings if listing.ambiguity]
    for listing in listings:
        if listing.selector is not None:
            doubts += _left_out(listing, listing.selector, format)
            doubts += _not_one_family(listing, parts)
    doubts += _reached_twice([path for path, part in parts.items() if part.tokens.size])
    bare = [part for part in contents.parts if part.format == "flat"]
    # Otherwise a foreign file has been refused.
    if format == "flat" or contents.dtype.itemsize == 1:
        doubts += _foreign(bare)
    doubts += _misread(bare if sample_every_file else _spread(bare, _SAMPLED_FILES))
    doubts += _doubled_markers(contents)
    return contents, doubts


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


def _not_one_family(listing: Listing, parts: dict[str, Part]) -> Iterator[str]:
    own = {file: parts[file] for file in map(names.token_file, listing.paths) if file in parts}
    filled = [file for file, part in own.items() if part.tokens.size]
    if len(groups := families.families(filled)) > 1:
        globs = [families.glob_of(group, filled) for group in groups[:_SHOWN]]
        yield (
            f"{listing.pattern} joins files whose names differ in more than their numbers, so it "
            "may train on a validation set, a mask or a second copy. Open one of "
            f"{_some(globs, len(groups))}. {_IF_MEANT}"
        )
    else:
        yield from _mixed_types(listing, {file: own[file] for file in filled})
    yield from _gaps(listing, filled, [file for file, part in own.items() if not part.tokens.size])
    yield from _short_merges(listing, own)


def _short_merges(listing: Listing, parts: dict[str, Part]) -> Iterator[str]:
    for total, merged in names.totals(listing.neighbours).items():
        if not all(file in parts for file in merged):  # a glob chose some
            continue
        stated, found = datatrove.stated_count(total), sum(parts[f].tokens.size for f in merged)
        if stated is not None and stated != found:
            yield (
                f"{total} counts {stated:,} tokens, but its files have {found:,}. Restore those "
                f"that are missing, or remove those of an earlier merge. {_IF_MEANT}"
            )


def _mixed_types(listing: Listing, parts: dict[str, Part]) -> Iterator[str]:
    kinds = {(part.format, part.tokens.dtype): file for file, part in reversed(parts.items())}
    if len(kinds) > 1:
        found = sorted(f"{file} ({format}, {dtype})" for (format, dtype), file in kinds.items())
        yield (
            f"{listing.pattern} joins files of several formats or token types, which may come from "
            f"different tokenizers: {_some(found)}. Keep each kind in its own folder. {_IF_MEANT}"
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


def _reached_twice(files: list[str]) -> Iterator[str]:
    first: dict[tuple[int, int, int], str] = {}
    pairs = []
    for file in files:
        status = os.stat(file)
        known = first.setdefault((status.st_dev, status.st_ino, status.st_size), file)
        if known != file and status.st_ino:  # some file systems give every file the number 0
            pairs.append(f"{file} is {known}")
    if pairs:
        yield (
            f"links lead to the same file, so its tokens are read twice a lap: {_some(pairs)}. "
            "Name each file once. To repeat data, give it more weight in a mixture"
        )


def _foreign(bare: list[Part]) -> Iterator[str]:
    found: dict[foreign.Foreign, list[str]] = {}
    for part in bare:
        start = part.tokens[: foreign.START].tobytes()[: foreign.START]
        if kind := foreign.identify(start, part.tokens.nbytes, part.tokens.itemsize):
            found.setdefault(kind, []).append(part.name)
    for kind, files in found.items():
        yield f"{_some(files)}: read as bare tokens, but it seems to be {kind}"


def _misread(bare: list[Part]) -> Iterator[str]:
    for part in bare:
        if sign := samples.misreading(samples.sample(part.tokens)):
            yield f"{part.name} does not look like tokens of dtype {part.tokens.dtype}: {sign}"
            return


def _doubled_markers(contents: Contents) -> Iterator[str]:
    part = contents.parts[0]
    for name, marker in (("eos", contents.eos), ("bos", contents.bos)):
        if marker is not None and samples.comes_in_pairs(part.tokens, marker):
            cure = "" if contents.indexed else ", or give the documents an index with Corpus.write"
            yield (
                f"{name}={marker} both ends and starts the documents of {part.name}, so it makes "
                f"a document of one token between every two. Leave out {name}{cure}"
            )


def _spread(parts: list[Part], most: int) -> list[Part]:
    if len(parts) <= most:
        return parts
    return [parts[(len(parts) - 1) * at // (most - 1)] for at in range(most)]


def _some(items: Sequence[str], count: int | None = None) -> str:
    more = (len(items) if count is None else count) - len(items[:_SHOWN])
    return ", ".join(items[:_SHOWN]) + (f" and {more:,} more" if more else "")
