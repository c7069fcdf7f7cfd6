"""Sources of a recipe that have the same data. Each counts its own laps, and has its own split."""

from collections.abc import Iterable, Mapping
from itertools import product

from shardeck._corpus import Corpus, blocklist, contents_of, sharing, stretches_of
from shardeck._recipes.sources import OpenSource
from shardeck._state import Stretch


def check_are_apart(sources: Mapping[str, OpenSource]) -> None:
    found = {name: _stretches(source.whole) for name, source in sources.items()}
    found = {name: found[name] for pair in sharing(found) for name in pair}
    _check_nothing_leaks([sources[name] for name in found])
    # A selection of another source's documents is a way to repeat those on purpose.
    wholes = {name: contents_of(sources[name].whole) for name in sources}
    found = {
        name: (*found.get(name, ()), Stretch(contents.fingerprint, 0, 1))  # for a copy of its files
        for name, contents in wholes.items()
        if not contents.selection
    }
    pairs = [pair for pair in sharing(found) if any(sources[name].max_laps for name in pair)]
    for is_packed in (False, True):
        pairs += sharing(
            {n: own for n, own in found.items() if is_packed == bool(sources[n].packing)}
        )
    for one, other in pairs:
        raise sources[other].origin.refusal(
            sources[other].key,
            f"has some of the same data as {one!r}, which would then repeat uncounted: list that "
            "data once, and give it a greater weight",
        )


def _check_nothing_leaks(sources: list[OpenSource]) -> None:
    held = _grouped((each, each.held_out) for each in sources if each.held_out)
    read = _grouped((each, each.train) for each in sources if each.train)
    for one, other in product(held, read):
        pairs = (
            product(held[one], read[other]) if any(sharing({"held": one, "read": other})) else ()
        )
        for (holder, held_out), (reader, train) in pairs:
            if _share_a_document(held_out, train):
                raise reader.origin.refusal(
                    reader.key,
                    f"would train on documents that {holder.name!r} holds out: give sources with "
                    "the same files the same `validation`, or 0 to one that was split already",
                )


def _grouped(
    parts: Iterable[tuple[OpenSource, Corpus]],
) -> dict[tuple[Stretch, ...], list[tuple[OpenSource, Corpus]]]:
    """Hundreds of selections from the same files are compared as one."""
    groups: dict[tuple[Stretch, ...], list[tuple[OpenSource, Corpus]]] = {}
    for source, part in parts:
        groups.setdefault(_stretches(part), []).append((source, part))
    return groups


def _stretches(corpus: Corpus) -> tuple[Stretch, ...]:
    """A selection gives what it chooses from."""
    contents = contents_of(corpus)
    return tuple(
        stretches_of(contents.viewing(contents.extents, None) if contents.selection else contents)
    )


def _share_a_document(one: Corpus, other: Corpus) -> bool:
    """For two whose stretches overlap."""
    if not (contents_of(one).selection or contents_of(other).selection):
        return True
    return bool(len(blocklist.excluded(other, blocklist.of_all(one))))
