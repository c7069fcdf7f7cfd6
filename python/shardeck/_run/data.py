"""The datasets under a run that read laps, and their fingerprints in saved state."""

import copy
from collections.abc import Hashable
from functools import cached_property
from typing import Any

from shardeck._base import to_json
from shardeck._corpus import Expected, Tokens
from shardeck._orders import Order
from shardeck._run import overlaps
from shardeck._sources import Place, Search
from shardeck._state import (
    WHOLE,
    Data,
    SavedRun,
    bare,
    changes,
    codec,
    identity_of,
    label,
    rests_in,
)


class RunData:
    """It never changes, so that a refused load leaves it as it was."""

    def __init__(self) -> None:
        self._found: dict[str, list[Place]] = {}
        self._own: Data = {}
        #: The indices of each dataset that is only part of its `Sequences`.
        self._held: frozenset[tuple[int, int]] = frozenset()
        #: The loaded state. A later loader may show its datasets, or a later remix bring a dropped
        #: source back, so those are saved again.
        self._saved: SavedRun | None = None
        #: The own descriptions with what the loaded state adds, and then its dropped sources'.
        self._known: Data = {}
        #: Loaded states whose settings a remix has let differ. A framework loads one again.
        self._remixed: frozenset[str] = frozenset()
        self._may_start_over = False

    def __getstate__(self) -> dict[str, Any]:
        # A sampler that was built from sizes must not take its loader's corpora along.
        kept = {name: value for name, value in vars(self).items() if name not in _CACHES}
        return kept | {"_found": {}, "_known": self.known}

    def __bool__(self) -> bool:
        return bool(self._own)

    def _replace(self, **changes: Any) -> "RunData":
        changed = copy.copy(self)
        vars(changed).update({"_found": self._found, "_known": self._known} | changes)
        return changed

    @property
    def own(self) -> Data:
        return self._own

    @property
    def shared(self) -> Data:
        """What all ranks must agree on. They may hold the same tokens in other files."""
        return {name: list(map(_shared, parts)) for name, parts in self._own.items()}

    @property
    def tokens(self) -> tuple[Tokens, ...]:
        return tuple(place.tokens for found in self._found.values() for place in found)

    @cached_property
    def _watched(self) -> list[Tokens]:
        return [p.tokens for found in self._found.values() for p in found if p.is_wrapped]

    @property
    def known(self) -> Data:
        """All that a state says, including which wrappers have been seen to change an index."""
        moved = {tokens.identity for tokens in self._watched if tokens.was_moved}
        if not moved:
            return self._known
        return {
            name: [part | {"wrapped": True} if identity_of(part) in moved else part for part in own]
            for name, own in self._known.items()
        }

    @cached_property
    def _texts(self) -> dict[Hashable, str]:
        return {}

    @property
    def json(self) -> str | None:
        if not self._known:
            return None
        if (moved := tuple(tokens.was_moved for tokens in self._watched)) not in self._texts:
            self._texts[moved] = codec.data_to_json(self.known)
        return self._texts[moved]

    def expected(self, has_laps: bool) -> Expected:
        return Expected(*self._identities, has_laps)

    @cached_property
    def _identities(self) -> tuple[frozenset[Hashable], frozenset[Hashable]]:
        parts = [part for parts in self._own.values() for part in parts]
        in_lap_0 = (part for part in parts if part.get("wrapped"))
        return frozenset(map(identity_of, parts)), frozenset(map(identity_of, in_lap_0))

    def informed(self, order: Order) -> Order:
        """The order, told which of its datasets are rests and which stay in lap 0."""
        return order.reading(rests_in(order, self._known | self._own), self._held)

    def accepting_repeats(self) -> "RunData":
        return self._replace(_may_start_over=True)

    def expecting(self, saved: SavedRun, remix: bool) -> "RunData":
        """Raises if these datasets cannot carry the saved run on."""
        remixed = self._remixed | {_key_of(saved)} if remix else self._remixed
        return self._replace(_saved=saved, _remixed=remixed)._checked()  # noqa: SLF001 (its own)

    def _checked(self) -> "RunData":
        if (saved := self._saved) is None:
            return self._replace(_known=self._own)
        is_remixed = bool(self._remixed) and _key_of(saved) in self._remixed
        known = {
            name: changes.continued(saved, name, own, is_remixed) for name, own in self._own.items()
        }
        if not self._may_start_over:
            for name in (name for name in self._found if name not in saved.data):
                overlaps.check_is_new(
                    saved, name, [place.tokens for place in self._found[name]], known
                )
        dropped = sorted(saved.data.keys() - known.keys())
        return self._replace(_known=known | {name: saved.data[name] for name in dropped})

    def adding(self, order: Order, *datasets: tuple[Any, int]) -> "RunData":
        """With the datasets that read laps inside these, which come with their first indices."""
        search, sources = Search(), order.all_sources
        found: dict[str, list[Place]] = {}
        starts: dict[tuple[str, int], list[Tokens]] = {}
        held = set(self._held)
        for dataset, first in datasets:
            for place in search.inside(dataset):
                if (start := first + place.first) < order.dataset_size:
                    name = WHOLE if sources is None else sources.source_of(start)[0]
                    found.setdefault(name, []).append(place)
                    starts.setdefault((label(name), start), []).append(place.tokens)
                    held |= {(start, start + place.held)} if place.held else set()
                    if place.is_wrapped:
                        place.tokens.watch()
        if not found:
            return self
        own = dict(self._own)
        for name, places in found.items():
            own[name] = changes.shown(name, own.get(name, []), list(map(_describe, places)))
        changed = self._replace(_found=self._found | found, _own=own, _held=frozenset(held))
        if own == self._own:
            return changed
        overlaps.check_laps_are_counted(starts, order)
        overlaps.check_rests_are_alone(starts, order)
        return changed._checked()  # noqa: SLF001 (its own)


_CACHES = ("_watched", "_texts", "_identities")


def _key_of(saved: SavedRun) -> str:
    marks = {name: [part.get("marks") for part in parts] for name, parts in saved.data.items()}
    return to_json(marks)


def _shared(part: dict[str, Any]) -> dict[str, Any]:
    notes = part["marks"], part.get("selection"), part.get("excluded", {}).get("digest")
    return bare(part) | {"notes": notes}


def _describe(place: Place) -> dict[str, Any]:
    return place.tokens.description | ({"wrapped": True} if place.is_subset or place.held else {})
