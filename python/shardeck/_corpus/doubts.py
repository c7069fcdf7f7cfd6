"""Where opened files may not be the tokens that the user meant. Each doubt is a refusal."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardeck._corpus.contents import Contents, lacks_targets
from shardeck._corpus.folders import IF_MEANT, doubts_about_names, some
from shardeck._corpus.overlap import spread
from shardeck._corpus.paths import Listing
from shardeck._files import Places, map_side_by_side, urls
from shardeck._formats import Found, Part, foreign, loss_masks, names, neighbours, spot_checks

# Each sample costs a few reads, which are slow on a cold or remote disk.
_SAMPLED_FILES, _SAMPLED_LISTS, _TOKENS_COMPARED = 64, 4, 1 << 19
_TOKENS_AT_ONCE = 1 << 22
_IF_TOKENS = 'If it really is bare tokens, name it, and pass format="flat"'


class Given(NamedTuple):
    listings: list[Listing]
    format: str | None
    is_list: bool


def check_files(
    places: Places, given: Given, found: list[Found], contents: Contents, is_thorough: bool
) -> None:
    """A manifest's files are not among those `found`. They were checked when it was saved."""
    for doubt in _doubts(places, given, found, contents, is_thorough):
        raise ValueError(doubt)


def _doubts(
    places: Places, given: Given, found: list[Found], contents: Contents, is_thorough: bool
) -> Iterator[str]:
    parts = {each.part.path: each.part for each in found}
    named = {names.token_file(each.paths[0]) for each in given.listings if each.selector is None}
    unlisted = [each for each in found if not (given.is_list and each.part.path in named)]
    yield from doubts_about_names(places, given.listings, parts, given.format)
    yield from _reached_twice(found, {each.part.path for each in unlisted})
    yield from _tokenizers(unlisted)
    if not (found or is_thorough):
        return
    numbers = {path: at for at, path in enumerate(contents.parts.paths)}
    # Only a file that was named may be insisted on: a glob takes any file for flat.
    judged = [each for each in found if given.format != "flat" or each.part.path not in named]
    yield from _foreign(judged)
    yield from _never_written(places, contents, judged, numbers)
    if given.format != "flat":
        paths = numbers if is_thorough else parts
        bare = [numbers[path] for path in paths if contents.parts[numbers[path]].format == "flat"]
        yield from _misread(contents, bare if is_thorough else spread(bare, _SAMPLED_FILES))
    if contents.parts.paths[0] in parts:
        yield from _doubled_markers(contents)
    yield from _unlike_their_lists(
        places, contents, [numbers[each.part.path] for each in unlisted], is_thorough
    )
    yield from loss_masks.doubts_about_pairs(list(parts.values()))
    yield from _blank_masks(contents, found, unlisted, numbers)
    yield from _unnamed_masks(places, [each.part for each in unlisted])


def _tokenizers(found: list[Found]) -> Iterator[str]:
    kinds = {each.tokenizer: each.part.path for each in reversed(found) if each.tokenizer}
    if len(kinds) > 1:
        listed = sorted(f"{path} ({name})" for name, path in kinds.items())
        yield f"these files were made by different tokenizers: {some(listed)}. {IF_MEANT}"


def _reached_twice(found: list[Found], unlisted: set[str]) -> Iterator[str]:
    first: dict[Hashable, str] = {}
    pairs = []
    for part, _, identity, *_ in found:
        known = first.setdefault((identity, part.size), part.path)
        if known != part.path and identity and part.tokens and unlisted & {known, part.path}:
            pairs.append(f"{part.path} is {known}")
    if pairs:
        yield (
            f"links lead to the same file, whose tokens would be read twice a lap: {some(pairs)}. "
            f"Name each file once. {IF_MEANT}"
        )


def _foreign(found: list[Found]) -> Iterator[str]:
    kinds: dict[foreign.Foreign, list[str]] = {}
    for each in found:
        if each.seems:
            kinds.setdefault(each.seems, []).append(each.part.path)
    for kind, files in kinds.items():
        yield f"{some(files)} is not a token file: it is {kind}. {_IF_TOKENS}"


def _never_written(
    places: Places, contents: Contents, found: list[Found], numbers: dict[str, int]
) -> Iterator[str]:
    """Dolma gives a file its full size first, and cuts it to its tokens when it is done."""
    bare = [each for each in found if each.part.format == "flat" and each.part.size]
    sampled = {each.part.path for each in spread(bare, _SAMPLED_FILES)}

    def is_unwritten(each: Found) -> bool:
        part, at = each.part, numbers[each.part.path]
        if part.tokens < spot_checks.LEAST_ZEROS:
            return False
        if contents.tokens(at, part.tokens - spot_checks.LEAST_ZEROS, part.tokens).any():
            return False
        return each.is_blank or neighbours.list_of_documents(places, part) is not None

    tried = [each for each in bare if each.is_blank or each.part.path in sampled]
    blanks = map_side_by_side(is_unwritten, tried, is_remote=any(map(urls.is_url, sampled)))
    if files := [each.part.path for each, is_blank in zip(tried, blanks, strict=True) if is_blank]:
        yield (
            f"{some(files)} ends in nothing but zeros, as a file does whose writer was killed. "
            f"Write it again, or remove it. {_IF_TOKENS}"
        )


def _unlike_their_lists(
    places: Places, contents: Contents, parts: list[int], is_thorough: bool
) -> Iterator[str]:
    bare = [] if contents.indexed else parts
    for at in bare if is_thorough else spread(bare, _SAMPLED_LISTS):
        part = contents.parts[at]
        if (path := neighbours.list_of_documents(places, part)) is None:
            continue
        rows = neighbours.listed_documents(places.of(path), path, is_thorough)
        if (end := rows.max(initial=0)) > part.tokens:
            yield (
                f"{part.path} is truncated or is not {part.dtype}: it has {part.tokens:,} tokens, "
                f"and {path} lists at least {end:,}. {IF_MEANT}"
            )
        rows = rows if is_thorough else rows[rows[:, 1] <= _TOKENS_COMPARED]
        if contents.eos is not None and (how := _disagreement(contents, at, rows)):
            yield (
                f"eos={contents.eos} does not mark the documents that {path} lists: {how}. Check "
                f"eos, or divide the tokens by that list and pass them to Corpus.write. {IF_MEANT}"
            )


def _blank_masks(
    contents: Contents, found: list[Found], unlisted: list[Found], numbers: dict[str, int]
) -> Iterator[str]:
    """A list may have such files, but not only those."""
    judged = found if all(each.has_blank_mask for each in found) else unlisted
    blank = [each.part for each in judged if each.has_blank_mask]
    blank = [part for part in blank if lacks_targets(contents, [numbers[part.path]])]
    if not set(blank).isdisjoint(each.part for each in unlisted) or 0 < len(blank) == len(
        contents.parts
    ):
        masks = [part.loss_path or part.path + loss_masks.SUFFIX for part in blank]
        yield (
            f"the loss mask {some(masks)} starts with nothing but 0. {loss_masks.NO_TARGET}. "
            f"Make it again, or leave its file out{f'. {IF_MEANT}' * (len(blank) < len(found))}"
        )


def _unnamed_masks(places: Places, parts: list[Part]) -> Iterator[str]:
    bare = [part for part in parts if part.format in ("flat", "npy") and part.loss_checksum is None]
    for part, mask in neighbours.unnamed_masks(places, bare):
        yield (
            f"{mask} seems to be the loss mask of {part.path}, whose every token would be a "
            f"target: name the masks as loss_masks. To do without, give Corpus the files as a list"
        )


def _misread(contents: Contents, bare: list[int]) -> Iterator[str]:
    def sign_in(at: int) -> str | None:
        part, width = contents.parts[at], contents.parts[at].type.itemsize

        def read(start: int, stop: int) -> bytes:
            return contents.tokens(at, start // width, stop // width).tobytes()

        sign = spot_checks.misreading(spot_checks.sample(read, part.tokens * width, part.dtype))
        return sign and (
            f"{part.path} does not look like tokens of dtype {part.dtype}: {sign}. If dtype is "
            'right, pass format="flat"'
        )

    signs = map_side_by_side(sign_in, bare, is_remote=urls.is_url(contents.parts.paths[0]))
    yield from list(filter(None, signs))[:1]


def _doubled_markers(contents: Contents) -> Iterator[str]:
    part = contents.parts[0]
    scanned = min(part.tokens, spot_checks.SCANNED_FOR_MARKERS)
    for name, marker in (("eos", contents.eos), ("bos", contents.bos)):
        if marker is not None and spot_checks.comes_in_pairs(
            contents.tokens(0, 0, scanned), marker
        ):
            cure = "" if contents.indexed else ", or give the documents an index with Corpus.write"
            yield (
                f"{name}={marker} both ends and starts the documents of {part.name}, so it makes "
                f"a document of one token between every two. Leave out {name}{cure}"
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
