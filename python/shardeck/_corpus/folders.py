"""Where files' names, and what else their folders hold, say that they are not one corpus."""

import os
from collections.abc import Iterator, Sequence

from shardeck._corpus.paths import Listing
from shardeck._files import Place, Places, families
from shardeck._formats import Part, datatrove, names

IF_MEANT = "If you mean it, give Corpus the files as a list"
_SHOWN = 6


def doubts_about_names(
    places: Places, listings: list[Listing], parts: dict[str, Part], format: str | None
) -> Iterator[str]:
    yield from filter(None, (listing.ambiguity for listing in listings))
    yield from _held_out([path for path, part in parts.items() if part.tokens])
    for listing in listings:
        if listing.selector is not None:
            yield from _left_out(listing, listing.selector, format)
            yield from _not_one_family(places.of(listing.pattern), listing, parts)


def _held_out(paths: list[str]) -> Iterator[str]:
    """In a list too, which `sorted(glob(...))` makes unawares."""
    held, others = families.by_role(paths)
    if held and others:
        yield (
            f"{some(held)} may be held out from training, but would be one corpus with "
            f"{some(others)}: open each on its own. If you mean it, save each as a manifest, and "
            "open a list of those"
        )


def _left_out(listing: Listing, selector: str, format: str | None) -> Iterator[str]:
    taken, wanted = set(listing.paths), names.wanted_suffixes(format)
    missed = names.near_misses(listing.neighbours, selector, wanted)
    if missed := [path for path in missed if path not in taken]:
        yield (
            f"{listing.pattern} leaves out what may be token files that are unfinished, packed or "
            f"misnamed: {some(missed)}. Finish, unpack, rename or remove them. {IF_MEANT}"
        )
    if halves := names.halves(listing.neighbours, selector):
        yield (
            f"{listing.pattern} leaves out files whose tokens or index are missing: "
            f"{some(halves)}. Restore what is missing, or remove them. {IF_MEANT}"
        )


def _not_one_family(place: Place, listing: Listing, parts: dict[str, Part]) -> Iterator[str]:
    own = {file: parts[file] for file in map(names.token_file, listing.paths) if file in parts}
    filled = [file for file, part in own.items() if part.tokens]
    if len(groups := families.families(filled)) > 1:
        globs = [families.glob_of(group, filled) for group in groups[:_SHOWN]]
        yield (
            f"{listing.pattern} joins files whose names differ in more than their numbers, and so "
            "may hold a validation set, a mask or a second copy. Open one of "
            f"{some(globs, len(groups))}. {IF_MEANT}"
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
                f"that are missing, or remove those of an earlier merge. {IF_MEANT}"
            )


def _mixed_types(listing: Listing, parts: dict[str, Part]) -> Iterator[str]:
    kinds = {(part.format, part.dtype): file for file, part in reversed(parts.items())}
    if len(kinds) > 1:
        found = sorted(f"{file} ({format}, {dtype})" for (format, dtype), file in kinds.items())
        yield (
            f"{listing.pattern} joins files of several formats or token types, which may come from "
            f"different tokenizers: {some(found)}. Keep each kind in its own folder. {IF_MEANT}"
        )


def _lost_masks(listing: Listing, parts: list[Part]) -> Iterator[str]:
    lost = [f"{part.path}.loss" for part in parts if part.loss_checksum is None]
    if 0 < len(lost) < len(parts):
        yield (
            f"{listing.pattern} has loss masks for only some of its files, so all of the others' "
            f"tokens are targets: it lacks {some(lost)}. Restore what is missing. {IF_MEANT}"
        )


def _gaps(listing: Listing, filled: list[str], empty: list[str]) -> Iterator[str]:
    present, spare = _by_folder(listing.neighbours), _by_folder(empty)
    gaps = [
        (os.path.join(folder, gap.first), gap.missing)
        for folder, taken in _by_folder(filled).items()
        for gap in families.gaps(taken, present.get(folder, ()), spare.get(folder, ()))
    ]
    if gaps:
        lost = some([path for path, _ in gaps], sum(missing for _, missing in gaps))
        yield (
            f"{listing.pattern} has a gap in its files' numbers: it lacks {lost}. Restore what is "
            f"missing. {IF_MEANT}"
        )


def _by_folder(files: list[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for folder, _, name in (file.rpartition(os.sep) for file in files):
        folders.setdefault(folder + os.sep, []).append(name)
    return folders


def some(items: Sequence[str], count: int | None = None) -> str:
    more = (len(items) if count is None else count) - len(items[:_SHOWN])
    return ", ".join(items[:_SHOWN]) + (f" and {more:,} more" if more else "")
