"""A run that reaches the same tokens in two ways."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from shardeck._base.checks import warn
from shardeck._base.lap_readers import Stretch, Tokens
from shardeck._orders.base import Order
from shardeck._run.descriptions import comes_after, earlier_stages

_Place = TypeVar("_Place", bound=str | tuple[str, int])


def sharing_tokens(found: Mapping[_Place, Sequence[Tokens]]) -> Iterator[tuple[_Place, _Place]]:
    """Pairs that share tokens. Each place that shares any is in at least one pair."""
    by_file: dict[Hashable, list[tuple[int, int, _Place]]] = {}
    for place, all_tokens in found.items():
        for tokens in all_tokens:
            stages = [described := tokens.describe(), *earlier_stages(described)]
            copies = (Stretch(stage["fingerprint"], 0, 1) for stage in stages)
            for file, start, stop in (*copies, *tokens.stretches()):
                if start < stop:
                    by_file.setdefault(file, []).append((start, stop, place))
    for stretches in by_file.values():
        reached, holder = 0, stretches[0][2]
        for start, stop, place in sorted(stretches):
            if start < reached and place != holder:
                yield holder, place
            reached, holder = max((reached, holder), (stop, place))


def check_laps_are_counted(found: Mapping[tuple[str, int], Sequence[Tokens]], order: Order) -> None:
    """`found` has the tokens at each source's name and first index."""
    limited = {place for place in found if order.is_limited(place[1])}
    for pair in sharing_tokens(found) if limited else ():
        if not limited.isdisjoint(pair):
            refuse_shared(*sorted(name for name, _ in pair))


def refuse_shared(one: str, other: str) -> NoReturn:
    both = f"two parts of {one}" if one == other else f"{one} and {other}"
    raise ValueError(
        f"{both} hold some of the same data, whose repeats max_laps cannot count: give that data "
        "once, with a greater weight, or set max_laps to None for it"
    )


def warn_of_known_corpora(
    new: Mapping[str, Sequence[Tokens]],
    saved: Mapping[str, Sequence[dict[str, Any]]],
    kept: Collection[str],
) -> None:
    """For sources that a remix adds, and whose tokens the saved run has been reading."""
    known = {str(part.get("fingerprint")): old for old, parts in saved.items() for part in parts}
    # Only a dropped corpus is looked for at a new one's start. A kept one shares its files with it.
    dropped = (part for old, parts in saved.items() if old not in kept for part in parts)
    counts = ((part.get("documents"), part.get("tokens")) for part in dropped)
    sizes = {(a, b) for a, b in counts if isinstance(a, int) and isinstance(b, int)}
    for name, all_tokens in new.items():
        for tokens in (each for each in all_tokens if not _is_rest_of(saved, each.describe())):
            starts = (tokens.fingerprint_of_start(*size) for size in sizes)
            candidates = (tokens.describe()["fingerprint"], *filter(None, starts))
            if olds := [known[each] for each in candidates if each in known]:
                warn(
                    f"source {name!r} has the data of the saved run's {olds[0]!r}, but under a new "
                    "name it starts over, and repeats what was read: keep the old source as it "
                    "was and make a new source only of new files, or give Sequences after=state"
                )
                break


def _is_rest_of(saved: Mapping[str, Sequence[dict[str, Any]]], own: dict[str, Any]) -> bool:
    return "after" in own and any(comes_after(own, p) for parts in saved.values() for p in parts)


def warn_of_dropped_rests(
    own: Mapping[str, Sequence[dict[str, Any]]], saved: Mapping[str, Sequence[dict[str, Any]]]
) -> None:
    """For a source that goes on, although a rest of it has been read since."""
    dropped = ((old, part) for old, parts in saved.items() if old not in own for part in parts)
    for old, rest in (each for each in dropped if "after" in each[1]):
        for name in (name for name in own if any(comes_after(rest, part) for part in own[name])):
            warn(
                f"source {name!r} goes on where it was, and so repeats what its rest, {old!r}, "
                "has read since: give its Sequences after=state"
            )
