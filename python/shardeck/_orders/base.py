"""What every order provides to plans, samplers and saved state."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import Described, EpochPositions, Indices, Inputs, Position, checks, kinds_of
from shardeck._orders.sources import Sources


class Rest(NamedTuple):
    """A dataset that is the rest of an earlier run's lap, and then the corpus's own shuffled laps.

    An order reads those in sequence. A shuffle would mix the end of one lap with the next.
    """

    first: int
    size: int
    #: The sequences in the rest, which may be none, and those in a lap of the corpus.
    rows: int
    lap_rows: int
    #: The corpus's laps over all stages, once the rest has been read.
    laps: int

    def is_shuffled(self, lap: int) -> bool:
        return lap == 0 < self.rows

    def lap_of_source(self, seed: int, source: int, chunk: int, lap: int) -> _core.Order:
        if self.is_shuffled(lap):
            return _core.Order.lap(self.size, seed, source, chunk, lap)
        return _core.Order.sequential(self.size)

    def laps_after(self, draws: int) -> float:
        return self.laps + (draws - self.rows) / self.lap_rows

    def draws_within(self, laps: Fraction) -> int:
        return max(self.rows + math.floor((laps - self.laps) * self.lap_rows), 0)


def whole_rest(rests: tuple[Rest, ...], size: int) -> Rest | None:
    """The one that is all of a dataset of this size, if there is one."""
    return rests[0] if rests and (rests[0].first, rests[0].size) == (0, size) else None


class Order(Described):
    """A family of orders of samples, one for each epoch."""

    _implied = MappingProxyType({"chunk": 1})
    shuffled = True
    #: How many neighbours its shuffle keeps together.
    chunk = 1
    #: Whether an epoch is every index once.
    covers_dataset = True
    #: Whether ranks must take turns within a step, instead of a run each.
    by_turns = False
    #: Whether a load has cut the saved run into epochs of another size.
    renumbered = False
    #: Whether the user passed a seed.
    is_seeded = True
    #: What it has been told of its datasets. Saved state has that in their descriptions.
    rests: tuple[Rest, ...] = ()
    sources: Sources | None = None
    #: `sources`, and past the dataset's end those that a remix has dropped.
    all_sources: Sources | None = None
    #: The absolute position at which each set of weights starts, and its sources' shares.
    phases: Sequence[tuple[int, dict[str, float]]] = ()
    #: Whether it carries on a run whose weights or sources may have been others.
    is_remix = False
    _held: frozenset[tuple[int, int]] = frozenset()
    _latest: tuple[int, _core.Order] | None = None

    def __init__(self, size: int, dataset_size: int, seed: int) -> None:
        self.size = size
        self.dataset_size = dataset_size
        self.seed, self.is_seeded = checks.seed(seed), seed is not checks.DEFAULT_SEED

    def _chunk_field(self) -> dict[str, int]:
        return {"chunk": self.chunk} if self.shuffled and self.chunk > 1 else {}

    @property
    def seed_bits(self) -> int:
        return self.seed % 2**64

    def following(self, seed: int) -> "Order":
        """With a seed that is not the user's own for it, unless it has one."""
        return self if self.is_seeded or seed == self.seed else self.replace(seed=seed)

    def with_seed_of(self, saved: Any) -> "Order":
        """With the seed in an order's or a batching's description, unless it has its own."""
        seed = innermost(saved).get("seed")
        if self.is_seeded or type(seed) is not int or seed == self.seed:
            return self
        return self.replace(seed=checks.integer("state's seed", seed, -(2**63), 2**64 - 1))

    def reading(
        self, rests: tuple[Rest, ...], held: frozenset[tuple[int, int]] = frozenset()
    ) -> "Order":
        """Over datasets of which these are rests, and whose `held` ranges stay in lap 0."""
        is_same = (rests, held) == (self.rests, self._held)
        return self if is_same else self.replace(rests=rests, _held=held)

    @abstractmethod
    def _build(self, epoch: int) -> _core.Order: ...

    def at(self, epoch: int) -> _core.Order:
        latest = self._latest
        if latest is None or latest[0] != epoch:
            latest = self._latest = (epoch, self._build(epoch))
        return latest[1]

    def laps(self, positions: list[EpochPositions]) -> Indices:
        """The lap over its source in which the sample at each position is drawn."""
        laps = []
        for epoch, offsets in positions:
            own = self.at(epoch).laps(offsets.view(np.uint64))
            own = np.full(len(offsets), epoch * self.shuffled, np.int64) if own is None else own
            laps.append(np.where(self._is_held(epoch, offsets), 0, own) if self._held else own)
        return laps[0] if len(laps) == 1 else np.concatenate(laps)

    def _is_held(self, epoch: int, offsets: Indices) -> NDArray[np.bool_]:
        indices = self.at(epoch).take(offsets.view(np.uint64))
        starts, stops = np.sort(list(self._held), axis=0).T
        return np.searchsorted(starts, indices, "right") > np.searchsorted(stops, indices, "right")

    def laps_in(self, positions: range, index: int) -> range:
        """The laps that an index's dataset may be in at some absolute positions, one or more."""
        if not self.shuffled:
            return range(1)
        size = max(self.size, 1)
        return range(positions[0] // size, positions[-1] // size + 1)

    def with_past(self) -> "Order":
        """The same order, in which the sources that a remix has dropped can be read too."""
        return self

    def rearranges(self, saved: dict[str, Any]) -> bool:
        """Whether a saved run's indices meant other samples, so that arrays will differ."""
        names, own = innermost(saved).get("names"), self.sources and self.sources.names
        return isinstance(names, list) and names != (own or [])[: len(names)]

    def sources_new_to(self, saved: dict[str, Any]) -> list[str]:
        """The names that a description, which this order continues, has never had."""
        saved, own = innermost(saved), self.sources and self.sources.names
        known = set(saved.get("history", saved).get("names") or ())
        return [name for name in own or () if name not in known]

    def usage_before(self, end: int) -> Sequence[Any]:
        """For each source, a named tuple of what the positions before an absolute one take."""
        return ()

    def in_few_epochs(self, end: int) -> "Order":
        """The same stream at every absolute position; if it can be, in epochs of about `end`."""
        return self

    def check_epoch(self, epoch: Any) -> int:
        return checks.integer("epoch", epoch)

    def check_reach(self, epoch: int, start: int, stop: int) -> None:
        """Raises if a pass may not go from `start` to `stop`, which may be past the epoch's end."""

    def is_limited(self, index: int) -> bool:
        """Whether `max_laps` counts the laps of an index's dataset."""
        return False

    def locality(self) -> str | None:
        """The setting by which one rank reads neighbours on disk, if there is one."""
        return f"chunk={self.chunk}" if self._chunk_field() else None

    def could_chunk(self, index: int) -> bool:
        """Whether an index's dataset is read in a full shuffle, which `chunk` would change."""
        return False

    def has_weight(self, index: int) -> bool:
        """Whether an index's dataset is ever drawn from."""
        return True

    def tells_apart(self, indices: range) -> str | None:
        """In words, what one of these indices may have that unfits it to stand in for another."""
        return None

    def unreached_phases(self, end: int) -> list[str]:
        """In words, each change of weights that comes at or after the absolute position `end`."""
        return []

    def seeding(self) -> "Order":
        """The order for a run that seeds each sample, whose state must say how it counts."""
        return self

    def for_seeds(self, positions: list[EpochPositions]) -> list[EpochPositions]:
        """The positions as a sample's seed counts them, which no resume may change."""
        return positions

    def restore(
        self, saved: dict[str, Any], position: Position, remix: bool
    ) -> tuple["Order", Position]:
        """The order and position with which to continue a saved run. `self` is left as it is."""
        order = self.continuing(saved, position.epoch, min(position.offset, self.size), remix)
        if position.bookmark is not None:
            raise ValueError("state's order has a bookmark, which only token batches use")
        checks.integer("state's position", position.offset, 0, self.size)
        return order, position._replace(finished=0 < position.offset == self.size)

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> "Order":
        """The order that carries on the saved one from a position, which may span epochs."""
        if remix:
            raise ValueError("remix=True is only for a MixtureSampler")
        self.check_same(saved)
        return self


def order_from(saved: Any, inputs: Inputs) -> Order:
    """The order of any kind that a description stands for."""
    kind, kinds = saved["kind"] if isinstance(saved, dict) else saved, kinds_of(Order)  # type: ignore[type-abstract]
    if not (isinstance(saved, dict) and isinstance(kind, str) and kind in kinds):
        raise ValueError(f"state's order is of the unknown kind {checks.show(kind)}")
    return kinds[kind].from_description(saved, inputs)


def inner_description(saved: dict[str, Any]) -> dict[str, Any]:
    """The description of the order that a batching or another order is built on."""
    if not isinstance(inner := saved.get("samples"), dict):
        raise ValueError(f"state's order is damaged: samples is {checks.show(inner)}")
    return inner


def innermost(saved: Any) -> dict[str, Any]:
    """The description at the bottom of all those, or an empty one if they are damaged."""
    while isinstance(saved, dict) and "seed" not in saved:
        saved = saved.get("samples")
    return saved if isinstance(saved, dict) else {}
