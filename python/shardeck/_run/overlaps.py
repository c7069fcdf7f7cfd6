"""A run that reaches the same data in two ways."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, permutations
from typing import NoReturn, TypeVar

from shardeck._corpus import sharing
from shardeck._orders import Order
from shardeck._sources import Source
from shardeck._state import Description, SavedRun

_Place = TypeVar("_Place", bound=str | tuple[str, int])


def sharing_tokens(found: Mapping[_Place, Sequence[Source]]) -> Iterator[tuple[_Place, _Place]]:
    return sharing({at: chain(*(each.stretches() for each in own)) for at, own in found.items()})


def check_laps_are_counted(found: Mapping[tuple[str, int], Sequence[Source]], order: Order) -> None:
    """`found` has the sources at each source's name and first index."""
    limited = {place for place in found if order.is_limited(place[1])}
    for pair in sharing_tokens(found) if limited else ():
        if not limited.isdisjoint(pair):
            refuse_shared(*sorted(name for name, _ in pair))


def check_rests_are_alone(found: Mapping[tuple[str, int], Sequence[Source]], order: Order) -> None:
    """A rest has just what its source would read next, and so has a second one."""
    parts = [(at, each.description) for at, own in found.items() for each in own]
    by_fingerprint: dict[object, list[tuple[tuple[str, int], Description]]] = {}
    for place, part in parts if any("rest" in part for _, part in parts) else ():
        if order.has_weight(place[1]):
            first, *_ = *part.stages(), part
            by_fingerprint.setdefault(first.get("fingerprint", place), []).append((place, part))
    for related in by_fingerprint.values():
        for (place, part), (other, rest) in permutations(related, 2):
            is_twin = "rest" in rest and rest["after"] == part.get("after")
            if place != other and (is_twin or ("rest" in rest and rest.comes_after(part))):
                raise ValueError(
                    f"{place[0]} and {other[0]} would both read what is left of one lap: keep only "
                    "one that has after=state, and drop the other, or give it a weight of 0"
                )


def refuse_shared(one: str, other: str) -> NoReturn:
    both = f"two parts of {one}" if one == other else f"{one} and {other}"
    raise ValueError(
        f"{both} hold some of the same data, whose repeats max_laps cannot count: give that data "
        "once, with a greater weight, or set max_laps to None for it"
    )


def check_is_new(
    saved: SavedRun, name: str, found: Sequence[Source], kept: Collection[str]
) -> None:
    """For a source that a remix adds, which must not be an old one under a new name."""
    for source in found:
        own = source.description
        if saved.before(own):
            continue
        # Only a dropped corpus is looked for at a new one's start. A kept one is upweighted.
        starts = (*saved.by_first.get(own.first(), ()), *saved.by_first.get(None, ()))
        same = saved.by_fingerprint.get(str(own.get("fingerprint")), ())
        for key in (*same, *(key for key in starts if key[0] not in kept)):
            is_again = saved[key].get("seed") == own.get("seed") and saved.has_drawn(key)
            if is_again and source.starts_with(saved[key]):
                other_ways = (
                    ", or give its Sequences after=state. To start over on purpose, give them "
                    "another seed"
                )
                raise ValueError(
                    f"source {name!r} has the data of the state's {key[0]!r}, but under a new name "
                    "it would start over, and repeat what was read: keep the name"
                    + other_ways
                    * own.is_corpus
                )
