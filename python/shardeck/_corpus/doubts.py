"""Where opened files may not be the tokens that the user meant. Each doubt is a refusal."""

import numpy as np
from numpy.typing import NDArray

from shardeck._corpus.contents import Contents, lacks_targets
from shardeck._corpus.overlap import spread
from shardeck._files import Listing, Place, Places, sets, side_by_side
from shardeck._files.sets import some
from shardeck._formats import Found, Part, datatrove, dolma, foreign, loss_masks, names

# Each sample costs a few reads, which are slow on a cold or remote disk.
_SAMPLED_FILES, _SAMPLED_LISTS, _TOKENS_COMPARED = 64, 4, 1 << 19
_TOKENS_AT_ONCE, _SCANNED_FOR_MARKERS = 1 << 22, 1 << 14
# So many zeros in a row are no text.
_LEAST_ZEROS = 1024
_IF_MEANT = "If you mean it, give Corpus the files as a list"
_IF_TOKENS = 'If it really is bare tokens, name it, and pass format="flat"'


def check(
    places: Places,
    listings: list[Listing],
    is_list: bool,
    format: str | None,
    found: list[Found],
    contents: Contents,
    is_thorough: bool,
) -> None:
    """A manifest's files are not among those `found`. They were checked when it was saved."""
    parts = {each.part.path: each.part for each in found}
    named = {names.token_file(each.paths[0]) for each in listings if each.selector is None}
    unlisted = [each for each in found if not (is_list and each.part.path in named)]
    _check_names(places, listings, parts, format)
    filled = (each for each in found if each.identity and each.part.tokens)
    identities = {each.part.path: (each.identity, each.part.size) for each in filled}
    sets.check_links(identities, {each.part.path for each in unlisted}, "tokens", _IF_MEANT)
    kinds = {each.tokenizer: each.part.path for each in reversed(unlisted) if each.tokenizer}
    if len(kinds) > 1:
        listed = sorted(f"{path} ({name})" for name, path in kinds.items())
        raise ValueError(
            f"these files were made by different tokenizers: {some(listed)}. {_IF_MEANT}"
        )
    if not (found or is_thorough):
        return
    numbers = contents.parts.numbers
    # Only a file that was named may be insisted on: a glob takes any file for flat.
    judged = [each for each in found if format != "flat" or each.part.path not in named]
    for kind in filter(None, (each.seems for each in judged)):
        files = [each.part.path for each in judged if each.seems == kind]
        raise ValueError(f"{some(files)} is not a token file: it is {kind}. {_IF_TOKENS}")
    _check_were_written(places, contents, judged)
    if format != "flat":
        paths = numbers if is_thorough else parts
        bare = [numbers[path] for path in paths if contents.parts[numbers[path]].format == "flat"]
        _check_type(contents, bare if is_thorough else spread(bare, _SAMPLED_FILES))
    if contents.parts.paths[0] in parts:
        _check_markers(contents)
    bare = [] if contents.indexed else [numbers[each.part.path] for each in unlisted]
    for at in bare if is_thorough else spread(bare, _SAMPLED_LISTS):
        _check_against_list(places, contents, at, is_thorough)
    loss_masks.check_pairs(list(parts.values()))
    _check_have_targets(contents, found, unlisted)
    loss_masks.check_none_is_unnamed(places, [each.part for each in unlisted])


def _check_names(
    places: Places, listings: list[Listing], parts: dict[str, Part], format: str | None
) -> None:
    for ambiguity in filter(None, (listing.ambiguity for listing in listings)):
        raise ValueError(ambiguity)
    sets.check_roles([path for path, part in parts.items() if part.tokens], "corpus")
    for listing in listings:
        if listing.selector is not None:
            _check_left_out(listing, listing.selector, format)
            _check_family(places.of(listing.pattern), listing, parts)


def _check_left_out(listing: Listing, selector: str, format: str | None) -> None:
    taken, missed = set(listing.paths), names.near_misses(listing.neighbours, selector, format)
    if missed := [path for path in missed if path not in taken]:
        raise ValueError(
            f"{listing.pattern} leaves out what may be token files that are unfinished, packed or "
            f"misnamed: {some(missed)}. Finish, unpack, rename or remove them. {_IF_MEANT}"
        )
    if halves := names.halves(listing.neighbours, selector):
        raise ValueError(
            f"{listing.pattern} leaves out files whose tokens or index are missing: "
            f"{some(halves)}. Restore what is missing, or remove them. {_IF_MEANT}"
        )


def _check_family(place: Place, listing: Listing, parts: dict[str, Part]) -> None:
    own = {file: parts[file] for file in map(names.token_file, listing.paths) if file in parts}
    filled = [file for file, part in own.items() if part.tokens]
    sets.check_is_one_family(listing, filled, _IF_MEANT)
    kinds = {(own[file].format, own[file].dtype): file for file in reversed(filled)}
    if len(kinds) > 1:
        found = sorted(f"{file} ({format}, {dtype})" for (format, dtype), file in kinds.items())
        raise ValueError(
            f"{listing.pattern} joins files of several formats or token types, which may come from "
            f"different tokenizers: {some(found)}. Keep each kind in its own folder. {_IF_MEANT}"
        )
    lost = [file + loss_masks.SUFFIX for file in filled if own[file].loss_checksum is None]
    if 0 < len(lost) < len(filled):
        raise ValueError(
            f"{listing.pattern} has loss masks for only some of its files, so all of the others' "
            f"tokens are targets: it lacks {some(lost)}. Restore what is missing. {_IF_MEANT}"
        )
    empty = [file for file, part in own.items() if not part.tokens]
    sets.check_has_no_gap(listing, filled, empty, _IF_MEANT)
    for total, merged in names.totals(listing.neighbours).items():
        if not all(file in own for file in merged):  # a glob chose some
            continue
        stated, count = datatrove.stated_count(place, total), sum(own[f].tokens for f in merged)
        if stated not in (None, count):
            raise ValueError(
                f"{total} counts {stated:,} tokens, but its files have {count:,}. Restore those "
                f"that are missing, or remove those of an earlier merge. {_IF_MEANT}"
            )


def _check_were_written(places: Places, contents: Contents, found: list[Found]) -> None:
    """Dolma gives a file its full size first, and cuts it to its tokens when it is done."""
    bare = [each for each in found if each.part.format == "flat" and each.part.size]
    sampled = {each.part.path for each in spread(bare, _SAMPLED_FILES)}

    def is_unwritten(each: Found) -> bool:
        part, at = each.part, contents.parts.numbers[each.part.path]
        start = part.tokens - _LEAST_ZEROS
        if start < 0 or contents.tokens(at, start, part.tokens).any():
            return False
        return each.is_blank or dolma.list_beside(places, part.path) is not None

    tried = [each for each in bare if each.is_blank or each.part.path in sampled]
    blanks = side_by_side(is_unwritten, tried, sampled)
    if files := [each.part.path for each, is_blank in zip(tried, blanks, strict=True) if is_blank]:
        raise ValueError(
            f"{some(files)} ends in nothing but zeros, as a file does whose writer was killed. "
            f"Write it again, or remove it. {_IF_TOKENS}"
        )


def _check_type(contents: Contents, bare: list[int]) -> None:
    def check_part(at: int) -> None:
        part, width = contents.parts[at], contents.parts[at].type.itemsize

        def read(start: int, stop: int) -> bytes:
            return contents.tokens(at, start // width, stop // width).tobytes()

        if sign := foreign.misreading(foreign.sample(read, part.size, part.dtype)):
            raise ValueError(
                f"{part.path} does not look like tokens of dtype {part.dtype}: {sign}. If dtype is "
                'right, pass format="flat"'
            )

    side_by_side(check_part, bare, contents.parts.paths[:1])


def _check_markers(contents: Contents) -> None:
    """One must not stand exactly twice between all of the first documents. Padding varies."""
    part = contents.parts[0]
    end = min(part.tokens, _SCANNED_FOR_MARKERS)
    for name, marker in (("eos", contents.eos), ("bos", contents.bos)):
        if marker is None:
            continue
        marked = contents.tokens(0, 0, end) == marker
        runs = np.diff(np.flatnonzero(np.diff(marked)))[int(marked[:1].any()) :: 2]
        if runs.size >= 3 and (runs == 2).all():
            cure = "" if contents.indexed else ", or give the documents an index with Corpus.write"
            raise ValueError(
                f"{name}={marker} both ends and starts the documents of {part.name}, so it makes "
                f"a document of one token between every two. Leave out {name}{cure}"
            )


def _check_against_list(places: Places, contents: Contents, at: int, is_thorough: bool) -> None:
    part = contents.parts[at]
    if (path := dolma.list_beside(places, part.path)) is None:
        return
    rows = dolma.listed_documents(places.of(path), path, is_thorough)
    if (end := rows.max(initial=0)) > part.tokens:
        raise ValueError(
            f"{part.path} is truncated or is not {part.dtype}: it has {part.tokens:,} tokens, "
            f"and {path} lists at least {end:,}. {_IF_MEANT}"
        )
    rows = rows if is_thorough else rows[rows[:, 1] <= _TOKENS_COMPARED]
    if contents.eos is not None and (how := _disagreement(contents, at, rows)):
        raise ValueError(
            f"eos={contents.eos} does not mark the documents that {path} lists: {how}. Check "
            f"eos, or leave it out: `shardeck index` needs only the list. {_IF_MEANT}"
        )


def _disagreement(contents: Contents, at: int, rows: NDArray[np.int64]) -> str | None:
    """How some listed documents differ from what `eos` divides the tokens into."""
    rows = rows[rows[:, 0] < rows[:, 1]]
    end = int(rows.max(initial=0))
    reads = ((first, min(first + _TOKENS_AT_ONCE, end)) for first in range(0, end, _TOKENS_AT_ONCE))
    found = (read[0] + np.flatnonzero(contents.tokens(at, *read) == contents.eos) for read in reads)
    markers = np.concatenate([rows[:0, 0], *found])
    for start, stop in rows[~np.isin(rows[:, 1] - 1, markers)][:1].tolist():
        return f"the one from token {start:,} to {stop:,} does not end with it"
    divided = np.count_nonzero(np.diff(np.searchsorted(markers, rows)) > 1)
    # A page may quote the token, but only chats have it inside most documents.
    return "most of them also have it inside" if 2 * divided > len(rows) else None


def _check_have_targets(contents: Contents, found: list[Found], unlisted: list[Found]) -> None:
    """A list may have such files, but not only those."""
    judged = found if all(each.has_blank_mask for each in found) else unlisted
    blank = [each.part for each in judged if each.has_blank_mask]
    blank = [part for part in blank if lacks_targets(contents, [contents.parts.numbers[part.path]])]
    is_unlisted = not set(blank).isdisjoint(each.part for each in unlisted)
    if is_unlisted or len(blank) == len(contents.parts):
        masks = [part.loss_path or part.path + loss_masks.SUFFIX for part in blank]
        raise ValueError(
            f"the loss mask {some(masks)} starts with nothing but 0. {loss_masks.NO_TARGET}. "
            f"Make it again, or leave its file out{f'. {_IF_MEANT}' * (len(blank) < len(found))}"
        )
