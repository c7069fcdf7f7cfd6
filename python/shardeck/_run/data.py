"""The sources that a run reads, and their descriptions in saved state."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any

from shardeck._base import changed, to_json, without_caches
from shardeck._orders import Order
from shardeck._run import overlaps
from shardeck._sources import Child, Expected, Source, source_of, was_moved, watch
from shardeck._state import (
    WHOLE,
    Data,
    Description,
    RecipeNote,
    SavedRun,
    changes,
    codec,
    label,
    located,
    rests_in,
)


class RunData:
    """It never changes, so that a refused load leaves it as it was."""

    def __init__(self) -> None:
        self._found: dict[str, list[Child]] = {}
        self.own: Data = {}
        #: The indices of each dataset that is only part of its source.
        self._held: frozenset[tuple[int, int]] = frozenset()
        #: The loaded state. A later loader may show its datasets, or a later remix bring a dropped
        #: source back, so those are saved again.
        self._saved: SavedRun | None = None
        #: The own descriptions with what the loaded state adds, and then its dropped sources'.
        self._known: Data = {}
        #: Loaded states whose settings a remix has let differ. A framework loads one again.
        self._remixed: frozenset[str] = frozenset()
        self.may_start_over = False
        self.recipe: RecipeNote | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A sampler that was built from sizes must not take its loader's corpora along.
        return without_caches(self) | {"_found": {}, "_known": self.known}

    def __bool__(self) -> bool:
        return bool(self.own)

    @property
    def shared(self) -> dict[str, Any]:
        """What all ranks must agree on. They may hold the same data in other files."""
        return {name: list(map(_shared, parts)) for name, parts in self.own.items()}

    @property
    def sources(self) -> list[Source]:
        return [leaf.source for found in self._found.values() for leaf in found]

    def unwrapped(self, order: Order) -> list[tuple[range, Source]]:
        """Those that get some of the order's indices as they are, with those, in their order."""
        found = []
        for name, leaves in self._found.items():
            places = located(order, {name: self.own[name]})
            pairs = zip(leaves, places, strict=False)
            found += [(at, leaf.source) for leaf, (_, _, at) in pairs if not leaf.is_wrapped]
        return sorted(found, key=lambda each: each[0].start)

    @cached_property
    def _watched(self) -> list[Source]:
        return [leaf.source for found in self._found.values() for leaf in found if leaf.is_wrapped]

    @property
    def known(self) -> Data:
        """All that a state says, including which wrappers have been seen to change an index."""
        if not (moved := {each.description.identity for each in self._watched if was_moved(each)}):
            return self._known
        return {
            name: [
                Description(part, wrapped=True) if part.identity in moved else part for part in own
            ]
            for name, own in self._known.items()
        }

    @cached_property
    def _texts(self) -> dict[Hashable, str]:
        return {}

    @property
    def json(self) -> str | None:
        if (moved := tuple(map(was_moved, self._watched))) not in self._texts and self._known:
            self._texts[moved] = codec.data_to_json(self.known)
        return self._texts.get(moved)

    @cached_property
    def expected(self) -> Expected:
        """For an order that has laps."""
        parts = [part for parts in self.own.values() for part in parts]
        in_lap_0 = {part.identity for part in parts if part.get("wrapped")}
        varied = {each.description.identity for each in self.sources if each.varies_by_lap}
        return Expected({part.identity for part in parts}, varied - in_lap_0)

    def informed(self, order: Order) -> Order:
        """The order, told which of its datasets are rests and which stay in lap 0."""
        return order.reading(rests_in(order, self._known | self.own), self._held)

    def expecting(self, saved: SavedRun, remix: bool) -> "RunData":
        """Raises if these datasets cannot carry the saved run on."""
        remixed = self._remixed | {_key_of(saved)} if remix else self._remixed
        return RunData._checked(changed(self, _saved=saved, _remixed=remixed))

    def _checked(self) -> "RunData":
        if (saved := self._saved) is None:
            return changed(self, _known=self.own)
        remix = bool(self._remixed) and _key_of(saved) in self._remixed
        known = {name: changes.continued(saved, name, own, remix) for name, own in self.own.items()}
        for name, found in self._found.items():
            if not (self.may_start_over or name in saved.data):
                overlaps.check_is_new(saved, name, [leaf.source for leaf in found], known)
        dropped = sorted(saved.data.keys() - known.keys())
        return changed(self, _known=known | {name: saved.data[name] for name in dropped})

    def adding(self, order: Order, datasets: Iterable[tuple[Any, int]]) -> "RunData":
        """With the sources inside these, which come with their first indices."""
        names, held = order.all_sources, set(self._held)
        found: dict[str, list[Child]] = {}
        starts: dict[tuple[str, int], list[Source]] = {}
        for dataset, first in datasets:
            for leaf in () if type(dataset) is int else source_of(dataset).leaves:
                if (start := first + leaf.first) < order.dataset_size:
                    name = WHOLE if names is None else names.source_of(start)[0]
                    found.setdefault(name, []).append(leaf)
                    starts.setdefault((label(name), start), []).append(leaf.source)
                    held |= {(start, start + leaf.held)} if leaf.held else set()
                    if leaf.is_wrapped:
                        watch(leaf.source)
        if not found:
            return self
        own = dict(self.own)
        for name, leaves in found.items():
            own[name] = changes.shown(name, own.get(name, []), list(map(_describe, leaves)))
        added = changed(self, _found=self._found | found, own=own, _held=frozenset(held))
        if own == self.own:
            return added
        overlaps.check_laps_are_counted(starts, order)
        overlaps.check_rests_are_alone(starts, order)
        return RunData._checked(added)


def _key_of(saved: SavedRun) -> str:
    return to_json({name: [each.get("marks") for each in own] for name, own in saved.data.items()})


def _shared(part: Description) -> dict[str, Any]:
    notes = part.get("marks"), part.get("selection"), part.get("excluded", {}).get("digest")
    return part.bare() | {"notes": notes}


def _describe(leaf: Child) -> Description:
    own = leaf.source.description
    return Description(own, wrapped=True) if leaf.is_subset or leaf.held else own
