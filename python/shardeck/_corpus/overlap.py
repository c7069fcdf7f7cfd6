"""What shows that two corpora hold the same tokens."""

import hashlib
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from shardeck._corpus.contents import Contents
from shardeck._corpus.selection import digest_of
from shardeck._state import Description, Stretch

_Item = TypeVar("_Item")
_Place = TypeVar("_Place", bound=str | tuple[str, int])
#: A part's number, and some of its tokens.
_Extent: TypeAlias = tuple[int, int, int]

_SAVED_FILES, _MARKED_TOKENS = 8, 1024


def stretches_of(contents: Contents) -> list[Stretch]:
    """Each under its path and under its identity, which a manifest or a bucket does not tell."""
    opening, stretches = contents.opening, []
    # Only a pass over their tables could tell whether two selections share a document.
    for at, start, stop in () if contents.selection else contents.stretches():
        path = opening.parts.paths[at]
        if not opening.is_in_memory:
            stretches.append(Stretch(path, start, stop))
        if path in opening.identities:
            stretches.append(Stretch(opening.identities[path], start, stop))
    return stretches


def sharing(found: Mapping[_Place, Iterable[Stretch]]) -> Iterator[tuple[_Place, _Place]]:
    """Pairs that share tokens. Each place that shares any is in at least one pair."""
    by_file: dict[Hashable, list[tuple[int, int, _Place]]] = {}
    for place, own in found.items():
        for file, start, stop in own:
            if start < stop:
                by_file.setdefault(file, []).append((start, stop, place))
    for stretches in (each for each in by_file.values() if len(each) > 1):
        reached, holder = 0, stretches[0][2]
        for start, stop, place in sorted(stretches):
            if start < reached and place != holder:
                yield holder, place
            reached, holder = max((reached, holder), (stop, place))


def part_at(contents: Contents, first: int, documents: int, tokens: int) -> Contents | None:
    """The split that starts at `first`, if there is one of so many documents and tokens."""
    if (first, documents, tokens) == (0, contents.core.documents, contents.core.tokens):
        return contents
    stop = first + (documents if contents.indexed else tokens)
    if not 0 <= first < stop <= contents.units:
        return None
    part = contents.slice(first, stop)
    return part if part.core.tokens == tokens else None


def starts_with(contents: Contents, saved: Description) -> bool:
    start = part_at(contents, 0, *saved.counts()) if saved.is_corpus else None
    if start is None or start.fingerprint != saved.get("fingerprint"):
        return False
    if not saved.get("selection") or not contents.selection:
        return True
    return saved.has_selection(contents.digest if start is contents else digest_of(start.core))


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """From the first to the last."""
    if len(items) <= most:
        return list(items)
    return [items[(len(items) - 1) * at // (most - 1)] for at in range(most)]


def mark_of(contents: Contents, at: int) -> str:
    """What a state knows a file by, wherever it has moved. It reads no file."""
    part = contents.parts[at]
    facts = [part.tokens, part.documents, part.size, part.checksum, part.index_checksum]
    if contents.opening.is_in_memory:
        facts.append(zlib.crc32(contents.tokens(at, 0, min(part.tokens, _MARKED_TOKENS)).data))
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def marked(contents: Contents, extents: Sequence[_Extent]) -> list[Stretch]:
    return [Stretch(mark_of(contents, at), start, stop) for at, start, stop in extents]


def first_document(contents: Contents) -> str:
    part, row = contents.core.origin(0)
    return f"{mark_of(contents, part)}:{row}"


def described_files(contents: Contents) -> dict[str, Any]:
    """What tells a later stage whether its new files are new to the run."""
    described: dict[str, Any] = {"first": first_document(contents)}
    for key, extents in (("some", contents.stretches()), ("next", _following(contents))):
        described[key] = list(map(list, marked(contents, spread(extents, _SAVED_FILES))))
    return described


def _following(contents: Contents) -> list[_Extent]:
    """What a split has left of its files behind its own end."""
    last, _, stop = contents.stretches()[-1]
    sizes = contents.parts.by_name["tokens"]
    starts = ((at, stop if at == last else 0) for at in range(last, len(sizes)))
    return [(at, start, sizes[at]) for at, start in starts if start < sizes[at]]


def is_first_of_a_plain_split(contents: Contents) -> bool:
    """Or a selection from one. A split by file has cut the earlier files too."""
    sizes = contents.parts.by_name["tokens"]
    are_whole = all(stop == sizes[at] for at, _, stop in contents.stretches()[:-1])
    ends_early = contents.core.bounds[3] < contents.uncut[3]
    return ends_early or (are_whole and bool(_following(contents)))


def beyond(contents: Contents, units: int) -> list[_Extent]:
    """Where the documents after so many lie. Those of a selection may lie."""
    if not contents.selection:
        return contents.slice(units, contents.units).stretches()
    first, token, _ = contents.core.locate(units)
    later = (extent for extent in contents.stretches() if extent[0] >= first)
    return [(at, token if at == first else start, stop) for at, start, stop in later]
