"""What shows that two corpora hold the same tokens."""

from shardeck._base.lap_readers import Stretch
from shardeck._corpus.contents import Contents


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


def part_at(contents: Contents, first: int, documents: int, tokens: int) -> Contents | None:
    """The split that starts at `first`, if there is one of so many documents and tokens."""
    if (first, documents, tokens) == (0, contents.core.documents, contents.core.tokens):
        return contents
    stop = first + (documents if contents.indexed else tokens)
    if not 0 <= first < stop <= contents.units:
        return None
    part = contents.slice(first, stop)
    return part if part.core.tokens == tokens else None
