"""The datasets under a stream that read laps, and their fingerprints in saved state."""

import copy
from bisect import bisect_left
from collections.abc import Hashable
from typing import Any, NoReturn, TypeAlias

from shardeck._base import codec
from shardeck._base.checks import show, warn
from shardeck._base.lap_readers import Tokens, identity_of
from shardeck._orders.base import Order
from shardeck._run import overlaps
from shardeck._run.wrappers import Search

_Parts: TypeAlias = list[dict[str, Any]]
#: For each source by name, the descriptions of the datasets in it.
Data: TypeAlias = dict[str, _Parts]

# The name under an order that has no sources.
WHOLE = "dataset"
EXCLUDED = "excluded"
_MORE_FILES = (
    ". Its files, its split or its selection have changed. If it has gained files, read on with "
    "Sequences(corpus, seq_len, after=state), or add only the new ones as a new source: a new name "
    "for them all would repeat data"
)
_HELD_OUT = (
    "reads only some of its Sequences, and this pass goes beyond their first lap, where other "
    "tokens have the same numbers. If the rest are held out, their tokens will be trained on: "
    "divide the corpus with its split(), or give Sequences shuffle=False"
)
_REST_AGAIN = (
    "is the rest of an earlier run's lap. From sample {at:,} of the run on, this pass reads that "
    "rest again and not the whole corpus: lower its weight, or end the stage before then"
)
_OTHER_REST = ". A stage must be resumed with the after=state that it began with"
#: What to do about a field in which a state's corpus differs.
_CURES = {
    "documents": _MORE_FILES,
    "tokens": _MORE_FILES,
    "seq_len": ". To read on at another length, use Sequences(corpus, seq_len, after=state)",
    "after": _OTHER_REST,
}


def without_exclusions(description: dict[str, Any]) -> dict[str, Any]:
    """Exclusions move no token, so they may change at a resume."""
    return {field: value for field, value in description.items() if field != EXCLUDED}


class Fingerprints:
    """It never changes, so that a refused load leaves it as it was."""

    def __init__(self) -> None:
        self._found: dict[str, list[Tokens]] = {}
        self._own: Data = {}
        #: What a loaded state says. A later loader may show those datasets, or a later remix bring
        #: a dropped source back, so it is saved again.
        self._expected: Data = {}
        self.json: str | None = None
        #: For each index whose dataset should stay in its first lap, the warning if it does not.
        self._one_lap: dict[tuple[str, int], str] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A sampler that was built from sizes must not take its loader's corpora along.
        return vars(self) | {"_found": {}}

    def __bool__(self) -> bool:
        return bool(self._own)

    @property
    def own(self) -> Data:
        return {name: _bare(parts) for name, parts in self._own.items()}

    @property
    def known(self) -> Data:
        """With the sources that only a loaded state has had."""
        dropped = sorted(self._expected.keys() - self._own.keys())
        return self._own | {name: self._expected[name] for name in dropped}

    @property
    def identities(self) -> frozenset[Hashable]:
        return frozenset(identity_of(part) for parts in self.own.values() for part in parts)

    @property
    def tokens(self) -> tuple[Tokens, ...]:
        return tuple(tokens for found in self._found.values() for tokens in found)

    def _with(self, found: dict[str, list[Tokens]], own: Data, expected: Data) -> "Fingerprints":
        for name in (name for name in expected if name in own):
            theirs, ours = expected[name], own[name]
            # A corpus that the state does not list, as one deep in a wrapper, is not checked.
            is_same = _bare(theirs) == _bare(ours)
            if not (is_same or (len(theirs) != len(ours) and _is_among(theirs, ours))):
                _refuse("state belongs to other data", name, "in it", theirs, ours)
        changed = copy.copy(self)
        vars(changed).update(_found=found, _own=own, _expected=expected)
        changed.json = codec.to_json(changed.known) if own or expected else None
        return changed

    def expecting(self, saved: Data) -> "Fingerprints":
        """Raises for a source that both know, and know differently."""
        return self._with(self._found, self._own, saved)

    def adding(self, order: Order, *datasets: tuple[Any, int]) -> "Fingerprints":
        """With the datasets that read laps inside these, which come with their first indices."""
        search, sources = Search(), order.all_sources
        found: dict[str, list[Tokens]] = {}
        places: dict[tuple[str, int], list[Tokens]] = {}
        one_lap = dict(self._one_lap)
        for dataset, first in datasets:
            for offset, tokens in search.inside(dataset):
                if (start := first + offset) < order.dataset_size:
                    name = WHOLE if sources is None else sources.source_of(start)[0]
                    found.setdefault(name, []).append(tokens)
                    places.setdefault((label(name), start), []).append(tokens)
                    is_cut = tokens in search.cut_short or start + len(tokens) > order.dataset_size
                    if is_cut and tokens.shuffle:
                        one_lap[name, start] = _HELD_OUT
                    elif tokens.is_rest:
                        one_lap[name, start] = _REST_AGAIN
        if not found:
            return self
        own = dict(self._own)
        for name, all_tokens in found.items():
            ours, theirs = own.get(name, []), list(map(_describe, all_tokens))
            if _bare(ours) == _bare(theirs) or not _is_among(theirs, ours):
                if not _is_among(ours, theirs):
                    problem = "the dataset is not the sampler's"
                    _refuse(problem, name, "in the sampler", ours, theirs)
                own[name] = theirs
        changed = self._with(self._found | found, own, self._expected)
        vars(changed).update(_one_lap=one_lap)
        if own != self._own:
            overlaps.check_laps_are_counted(places, order)
            changed.warn_of_changes()
        return changed

    def warn_of_later_laps(self, order: Order, positions: range) -> None:
        """Before a pass over these absolute positions."""
        for (name, index), warning in self._one_lap.items() if positions else ():
            if order.laps_in(positions, index).stop > 1:
                at = _start_of_later_laps(order, positions, index)
                warn(f"{label(name)} {warning.format(at=at)}")

    def warn_of_changes(self) -> None:
        """For what differs from a loaded state, and is allowed to."""
        saved = self._expected
        new = {name: found for name, found in self._found.items() if name not in saved}
        overlaps.warn_of_known_corpora(new, saved, self._own)
        overlaps.warn_of_dropped_rests(self._own, saved)
        for name in (name for name in saved if name in self._own):
            theirs, ours = saved[name], self._own[name]
            if len(theirs) == len(ours):
                for their, our in zip(theirs, ours, strict=True):
                    warn_of_lost_exclusions(name, their.get(EXCLUDED), our.get(EXCLUDED))


def _start_of_later_laps(order: Order, positions: range, index: int) -> int:
    def is_reached(last: int) -> bool:
        return order.laps_in(range(positions.start, last + 1), index).stop > 1

    return positions[bisect_left(positions, True, key=is_reached)]


def _describe(tokens: Tokens) -> dict[str, Any]:
    exclusions = tokens.exclusions()
    return tokens.describe() | ({EXCLUDED: exclusions} if exclusions else {})


def _bare(parts: _Parts) -> _Parts:
    return list(map(without_exclusions, parts))


def _is_among(some: _Parts, others: _Parts) -> bool:
    return set(map(identity_of, _bare(some))) <= set(map(identity_of, _bare(others)))


def label(name: str) -> str:
    return "the dataset" if name == WHOLE else f"source {name!r}"


def warn_of_lost_exclusions(name: str, saved: Any, own: dict[str, Any] | None) -> None:
    was, now = saved.get("count") if isinstance(saved, dict) else 0, own["count"] if own else 0
    if saved != own and isinstance(was, int) and now <= was:
        warn(
            f"the saved run excluded {was:,} documents of {label(name)}, but this one excludes "
            f"{now:,}{' others' * (now == was)}, so some will be trained on: pass the same exclude"
        )


def _refuse(problem: str, name: str, where: str, theirs: _Parts, ours: _Parts) -> NoReturn:
    what = label(name)
    field, their_value, our_value = "number of corpora", len(theirs), len(ours)
    for at, (their, our) in enumerate(zip(_bare(theirs), _bare(ours), strict=False)):
        if their != our:
            field = next(key for key in their | our if their.get(key, ...) != our.get(key, ...))
            their_value, our_value = their.get(field), our.get(field)  # type: ignore[assignment]
            what = f"part {at} of {what}" if len(ours) > 1 else what
            break
    cure = _CURES.get(field, "") if where == "in it" else ""
    if field == "fingerprint":
        cure = ". Its tokens or its loss masks differ"
    if _is_among(theirs, ours):
        cure = ". Its corpora must keep their order"
    raise ValueError(
        f"{problem}: the {field} of {what} is {show(their_value)} {where}, "
        f"but here it is {show(our_value)}{cure}"
    )
