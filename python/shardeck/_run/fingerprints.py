"""The datasets under a stream that read laps, and their fingerprints in saved state."""

import copy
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
_EXCLUDED = "excluded"
_MORE_FILES = (
    ". Its files or its split have changed. If it has gained files, keep the old files as they "
    "were, and add only the new ones as a new source: a new name for them all would repeat data, "
    "and move the corpus's splits"
)


def without_exclusions(description: dict[str, Any]) -> dict[str, Any]:
    """Exclusions move no token, so they may change at a resume."""
    return {field: value for field, value in description.items() if field != _EXCLUDED}


class Fingerprints:
    """It never changes, so that a refused load leaves it as it was."""

    def __init__(self) -> None:
        self._found: dict[str, list[Tokens]] = {}
        self._own: Data = {}
        #: What a loaded state says. A later loader may show those datasets, or a later remix bring
        #: a dropped source back, so it is saved again.
        self._expected: Data = {}
        self.json: str | None = None
        #: An index of each source that shuffles its tokens, and reads only some of its sequences.
        self._partial: dict[str, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A sampler that was built from sizes must not take its loader's corpora along.
        return vars(self) | {"_found": {}}

    def __bool__(self) -> bool:
        return bool(self._own)

    @property
    def own(self) -> Data:
        return {name: _bare(parts) for name, parts in self._own.items()}

    @property
    def identities(self) -> frozenset[Hashable]:
        return frozenset(identity_of(part) for parts in self.own.values() for part in parts)

    @property
    def tokens(self) -> tuple[Tokens, ...]:
        return tuple(tokens for found in self._found.values() for tokens in found)

    def _with(self, found: dict[str, list[Tokens]], own: Data, expected: Data) -> "Fingerprints":
        for name in (name for name in expected if name in own):
            if not _may_be_the_same(expected[name], own[name]):
                _refuse("state belongs to other data", name, "in it", expected[name], own[name])
        known = own | {name: expected[name] for name in sorted(expected.keys() - own.keys())}
        changed = copy.copy(self)
        json = codec.to_json(known) if known else None
        vars(changed).update(_found=found, _own=own, _expected=expected, json=json)
        return changed

    def expecting(self, saved: Data) -> "Fingerprints":
        """Raises for a source that both know, and know differently."""
        return self._with(self._found, self._own, saved)

    def adding(self, order: Order, *datasets: tuple[Any, int]) -> "Fingerprints":
        """With the datasets that read laps inside these, which come with their first indices."""
        search, sources = Search(), order.all_sources
        found: dict[str, list[Tokens]] = {}
        places: dict[tuple[str, int], list[Tokens]] = {}
        partial = dict(self._partial)
        for dataset, first in datasets:
            for offset, tokens in search.inside(dataset):
                if (start := first + offset) < order.dataset_size:
                    name = WHOLE if sources is None else sources.source_of(start)[0]
                    found.setdefault(name, []).append(tokens)
                    places.setdefault((_label(name), start), []).append(tokens)
                    is_cut = tokens in search.cut_short or start + len(tokens) > order.dataset_size
                    if is_cut and tokens.shuffle:
                        partial[name] = start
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
        vars(changed).update(_partial=partial)
        if own != self._own:
            overlaps.warn_of_shared_tokens(places)
            changed.warn_of_changes()
        return changed

    def warn_of_held_out_tokens(self, order: Order, positions: range) -> None:
        """Before a pass over these absolute positions."""
        for name, index in self._partial.items() if positions else ():
            if order.laps_in(positions, index).stop > 1:
                warn(
                    f"{_label(name)} reads only some of its Sequences, and this pass goes beyond "
                    "their first lap, where other tokens have the same numbers. If the rest are "
                    "held out, their tokens will be trained on: divide the corpus with its "
                    "split(), or give Sequences shuffle=False"
                )

    def warn_of_changes(self) -> None:
        """For what differs from a loaded state, and is allowed to."""
        saved = self._expected
        new = {name: found for name, found in self._found.items() if name not in saved}
        overlaps.warn_of_known_corpora(new, saved, self._own)
        for name in (name for name in saved if name in self._own):
            theirs, ours = saved[name], self._own[name]
            if not (_is_among(theirs, ours) and _is_among(ours, theirs)):
                warn(
                    f"the state knows {len(theirs)} corpora in {_label(name)}, but here there are "
                    f"{len(ours)}. Only those that both have were checked: make sure of the rest"
                )
            elif len(theirs) == len(ours):
                for their, our in zip(theirs, ours, strict=True):
                    _warn_of_lost_exclusions(name, their.get(_EXCLUDED), our.get(_EXCLUDED))


def _describe(tokens: Tokens) -> dict[str, Any]:
    exclusions = tokens.exclusions()
    return tokens.describe() | ({_EXCLUDED: exclusions} if exclusions else {})


def _bare(parts: _Parts) -> _Parts:
    return list(map(without_exclusions, parts))


def _is_among(some: _Parts, others: _Parts) -> bool:
    return set(map(identity_of, _bare(some))) <= set(map(identity_of, _bare(others)))


def _may_be_the_same(saved: _Parts, own: _Parts) -> bool:
    """Releases differ in how far they see into wrappers, and in how often they list a dataset."""
    if len(saved) == len(own):
        return _bare(saved) == _bare(own)
    return _is_among(*sorted((saved, own), key=len))


def _label(name: str) -> str:
    return "the dataset" if name == WHOLE else f"source {name!r}"


def _warn_of_lost_exclusions(name: str, saved: Any, own: dict[str, Any] | None) -> None:
    was, now = saved.get("count") if isinstance(saved, dict) else 0, own["count"] if own else 0
    if saved != own and isinstance(was, int) and now <= was:
        warn(
            f"the saved run excluded {was:,} documents of {_label(name)}, but this one excludes "
            f"{now:,}{' others' * (now == was)}, so some will be trained on: pass the same exclude"
        )


def _refuse(problem: str, name: str, where: str, theirs: _Parts, ours: _Parts) -> NoReturn:
    what = _label(name)
    field, their_value, our_value = "number of corpora", len(theirs), len(ours)
    for at, (their, our) in enumerate(zip(_bare(theirs), _bare(ours), strict=False)):
        if their != our:
            field = next(key for key in their | our if their.get(key, ...) != our.get(key, ...))
            their_value, our_value = their.get(field), our.get(field)  # type: ignore[assignment]
            what = f"part {at} of {what}" if len(ours) > 1 else what
            break
    cure = _MORE_FILES if where == "in it" and field in ("documents", "tokens") else ""
    if field == "fingerprint":
        cure = ". Its tokens or its loss masks differ"
    if _is_among(theirs, ours):
        cure = ". Its corpora must keep their order"
    raise ValueError(
        f"{problem}: the {field} of {what} is {show(their_value)} {where}, "
        f"but here it is {show(our_value)}{cure}"
    )
