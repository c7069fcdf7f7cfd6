"""What shows that two corpora hold the same tokens. Only a fingerprint reads any."""

from shardeck._base.lap_readers import Stretch
from shardeck._corpus.contents import Contents


def stretches_of(contents: Contents) -> list[Stretch]:
    """Each under its path and under its identity, which a manifest or a bucket does not tell."""
    opening, stretches = contents.opening, []
    for at, start, stop in contents.core.stretches():
        path = opening.parts.paths[at]
        if not opening.is_in_memory:
            stretches.append(Stretch(path, start, stop))
        if path in opening.identities:
            stretches.append(Stretch(opening.identities[path], start, stop))
    return stretches


def fingerprint_of_start(contents: Contents, documents: int, tokens: int) -> str | None:
    units = documents if contents.indexed else tokens
    if not 0 < units <= contents.units or contents.core.slice(0, units).tokens != tokens:
        return None
    return contents.slice(0, units).fingerprint
