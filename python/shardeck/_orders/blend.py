"""A weighted blend of sources: its stream, its counts and its description."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple

from shardeck import _core
from shardeck._base import MAX_SIZE, Inputs, checks
from shardeck._orders.base import Order, Rest, order_from, whole_rest
from shardeck._orders.schedule import History, mean_shares, parse, read_description, without_zeros
from shardeck._orders.sources import Sources, label, parse_limits


class SourceUse(NamedTuple):
    source: str
    size: int
    weight: float
    draws: int
    laps: float


class Blend(Order):
    """A source has a *number* in the dataset, which a remix may change, and a lasting *id*."""

    covers_dataset = False
    #: The orders of dropped sources by id, if their part of the past can be read.
    _past_orders: Mapping[int, Order] | None = None

    def __init__(
        self,
        sizes: Sequence[int],
        names: list[str] | None,
        weights: Any,
        epoch_size: int | None,
        seed: int,
        orders: Mapping[int, Order] | None = None,
        max_laps: Any = None,
        labels: Sequence[Any] | None = None,
        chunk: int = 1,
    ) -> None:
        """`orders` are of the sources that have their own. `labels` stand in for `names`."""
        if not sizes:
            raise ValueError("sources is empty")
        for source, total in enumerate(itertools.accumulate(sizes)):
            if total > MAX_SIZE:
                raise ValueError(
                    f"{label(names, source)}, of size {sizes[source]}, "
                    "takes the sources' total past 2**63 - 1"
                )
        self.chunk = checks.integer("chunk", chunk, 1)
        self.sizes, self.names, self.orders = list(sizes), names, dict(orders or {})
        #: As no load has touched them, for a source that a loaded state does not know.
        self._given_orders = self.orders
        lap_sizes = [self.orders[n].size if n in self.orders else s for n, s in enumerate(sizes)]
        self.schedule = parse(weights, lap_sizes, names or labels)
        self._limits = parse_limits(max_laps, len(sizes), names or labels)
        epoch_size = sum(lap_sizes) if epoch_size is None else epoch_size
        super().__init__(checks.integer("epoch_size", epoch_size, 1), sum(sizes), seed)
        #: What is really followed. After a remix, the saved run's past and then `schedule`.
        self.history = self._fresh = History(self.sizes, names, self.schedule)
        #: The descriptions of dropped sources' own orders, by id.
        self._dropped: dict[int, Any] = {}

    def following(self, seed: int) -> Order:
        if self.is_seeded:
            return self
        orders = {n: o.following(seed) if o.shuffled else o for n, o in self.orders.items()}
        return self.replace(seed=seed, orders=orders, _given_orders=orders)

    # In saved state

    def describe(self) -> dict[str, Any]:
        history = self.history
        fields = {
            "kind": self.kind,
            "epoch_size": self.size,
            "seed": self.seed,
            "sizes": self.sizes,
            "names": self.names,
            "weights": [list(phase) for phase in self.schedule],
            "remixed": None if history == self._fresh else without_zeros(history.schedule),
        }
        if history.names != self.names:
            fields["history"] = {"sizes": history.sizes, "names": history.names}
        own = {self._ids[number]: order.describe() for number, order in self.orders.items()}
        if orders := self._dropped | own:
            fields["orders"] = [orders.get(source) for source in range(len(history.sizes))]
        if self._limits:  # for the command, since a load lets it change
            fields["max_laps"] = list(map(self._limits.get, range(len(self.sizes))))
        return fields | self._chunk_field()

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Blend":
        fresh, history, described = read_description(saved)
        name_of = Sources(history.sizes, history.names).name
        by_id = {
            source: order_from(order, inputs.of_source(name_of(source)))
            for source, order in described.items()
        }
        ids = history.ids_of(fresh)
        orders = {number: by_id.pop(source) for number, source in enumerate(ids) if source in by_id}
        limits, chunk = saved.get("max_laps"), saved.get("chunk", 1)
        mixture = cls(*fresh, saved["epoch_size"], saved["seed"], orders, limits, chunk=chunk)
        dropped = {source: described[source] for source in by_id}
        return mixture.replace(history=history, _dropped=dropped, _past_orders=by_id)

    def with_past(self) -> Order:
        past = {source: order_from(order, Inputs()) for source, order in self._dropped.items()}
        return self if self.history.names == self.names else self.replace(_past_orders=past)

    @contextmanager
    def _blaming(self, number: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"in {label(self.names, number)}: {error}") from None

    # The stream

    @cached_property
    def _ids(self) -> list[int]:
        """By number. Dropped sources come last, past the dataset's end."""
        ids = self.history.ids_of(self._fresh)
        return ids + sorted(set(range(len(self.history.sizes))).difference(ids))

    @cached_property
    def _rests_by_id(self) -> dict[int, tuple[Rest, ...]]:
        """Each counts its indices within its source."""
        found: dict[int, list[Rest]] = {}
        for rest in self.rests:
            number, first = self.all_sources.table.locate(rest.first)
            found.setdefault(self._ids[number], []).append(rest._replace(first=first))
        return {source: tuple(rests) for source, rests in found.items()}

    def _rest_that_is(self, source: int) -> Rest | None:
        """The one that a source is, draw for draw."""
        order = self._orders_by_id.get(source)
        is_plain = order is None or order.covers_dataset
        rests = self._rests_by_id.get(source, ()) if is_plain else ()
        return whole_rest(rests, self.history.sizes[source])

    def _own_orders(self) -> dict[int, Order]:
        own = {self._ids[number]: order for number, order in self.orders.items()}
        return {**(self._past_orders or {}), **own}

    @cached_property
    def _orders_by_id(self) -> dict[int, Order]:
        rests = self._rests_by_id
        return {at: order.reading(rests.get(at, ())) for at, order in self._own_orders().items()}

    @cached_property
    def _compiled(self) -> _core.Mixture:
        (sizes, names, followed), starts = self.history, None
        laps: dict[int, Any] = {
            source: (order.size, order.shuffled, order.at)
            for source, order in self._orders_by_id.items()
        }
        for source in self._rests_by_id.keys() - laps.keys():
            if rest := self._rest_that_is(source):
                lap = partial(rest.lap_of_source, self.seed_bits, source, self.chunk)
                laps[source] = rest.size, True, lap
        if names != self.names and names is not None:
            by_id = sorted(zip(self._ids, self.all_sources.table.starts, strict=False))
            starts = [start for _, start in by_id]
            if self._past_orders is None:
                laps |= {source: repr(names[source]) for source in self._ids[len(self.sizes) :]}
        return _core.Mixture(sizes, followed, self.seed_bits, starts, laps, self.chunk)

    def _build(self, epoch: int) -> _core.Order:
        return self._compiled.epoch(epoch if self.shuffled else 0, self.size)

    def _stretch(self, start: int, stop: int) -> tuple[int, int]:
        """The ends of the part of the stream that is read between two absolute positions."""
        return min(start, MAX_SIZE), min(stop, MAX_SIZE)

    def check_epoch(self, epoch: Any) -> int:
        return checks.integer("epoch", epoch, 0, MAX_SIZE // self.size - 1)

    def check_reach(self, epoch: int, start: int, stop: int) -> None:
        before = epoch * self.size if self.shuffled else 0  # or else laps are counted in one pass
        first, end = (min(before + at, MAX_SIZE) for at in (start, stop))
        draws = self._draws_by_id(end) if self._limits else []
        excesses = [
            (self._position_of_draw(self._ids[number], most, end), number)
            for number in self._limits
            if draws[self._ids[number]] > (most := self._most_draws(number))
        ]
        if excesses:
            at, number = min(excesses)
            cure = "lower its weight, end the run sooner, or raise max_laps"
            if at < first:
                cure = "that is already past, so raise max_laps, or set this source's to None"
            raise ValueError(
                f"{label(self.names, number)} would pass its max_laps of "
                f"{self._limits[number]:g} at position {at % self.size:,} of epoch "
                f"{at // self.size:,}, sample {at:,} of the run: {cure}"
            )
        if self.orders:
            earlier, draws = map(self._compiled.draws_before, self._stretch(first, end))
            for number in self.orders:
                if drawn := draws[source := self._ids[number]]:
                    with self._blaming(number):
                        self._orders_by_id[source].check_reach(0, earlier[source], drawn)

    def _most_draws(self, number: int) -> int:
        rest = self._rest_that_is(source := self._ids[number])
        if rest is None and source in self._rests_by_id:
            raise ValueError(
                f"max_laps cannot count the earlier stages of {label(self.names, number)}, since "
                "the rest lies inside it: limit a source that is just those Sequences"
            )
        laps = Fraction(repr(self._limits[number]))  # through its digits: 0.3 of 10 samples is 3
        return rest.draws_within(laps) if rest else int(laps * self._lap_size(source))

    def _lap_size(self, source: int) -> int:
        order = self._orders_by_id.get(source)
        return self.history.sizes[source] if order is None else order.size

    def is_limited(self, index: int) -> bool:
        number, row = self.sources.table.locate(index)
        is_inner = number in self.orders and self.orders[number].is_limited(row)
        return number in self._limits or is_inner

    def locality(self) -> str | None:
        inner = (order.locality() for order in self.orders.values())
        return super().locality() or next(filter(None, inner), None)

    def could_chunk(self, index: int) -> bool:
        number, row = self.sources.table.locate(index)
        if number in self.orders:
            return self.orders[number].could_chunk(row)
        return self.shuffled and self.chunk == 1

    def tells_apart(self, indices: range) -> str | None:
        number, row = self.sources.table.locate(indices.start)
        if (rows := range(row, row + len(indices))).stop > self.sizes[number]:
            return "another source in the mixture"
        return self.orders[number].tells_apart(rows) if number in self.orders else None

    def has_weight(self, index: int) -> bool:
        number, row = self.sources.table.locate(index)
        is_own = any(weights[number] for _, weights in self.schedule)
        return is_own and (number not in self.orders or self.orders[number].has_weight(row))

    def _position_of_draw(self, source: int, draw: int, end: int) -> int:
        return self._compiled.position_of_draw(source, draw, end)

    def unreached_phases(self, end: int) -> list[str]:
        _, end = self._stretch(0, end)
        late = [f"position {start:,}" for start, _ in self.schedule if start and start >= end]
        draws = self._compiled.draws_before(end) if self.orders else []
        for number, order in self.orders.items():
            inner = order.unreached_phases(draws[self._ids[number]])
            late += [f"{phase} of {label(self.names, number)}" for phase in inner]
        return late

    # Its sources

    @cached_property
    def sources(self) -> Sources:  # type: ignore[override]
        return Sources(self.sizes, self.names)

    @cached_property
    def all_sources(self) -> Sources:  # type: ignore[override]
        (sizes, names, _), ids = self.history, self._ids
        return Sources([sizes[source] for source in ids], names and [names[at] for at in ids])

    def laps_in(self, positions: range, index: int) -> range:
        number, row = self.all_sources.table.locate(index)
        source, ends = self._ids[number], self._stretch(positions.start, positions.stop)
        draws = range(*(self._compiled.draws_before(end)[source] for end in ends))
        if not draws:
            return range(0)
        if (order := self._orders_by_id.get(source)) is not None:
            return order.laps_in(draws, row)
        size = self.history.sizes[source]
        return range(draws[0] // size, draws[-1] // size + 1)

    def _draws_by_id(self, position: int) -> list[int]:
        return self._compiled.draws_before(min(position, MAX_SIZE))

    def draws_before(self, position: int) -> dict[str, int]:
        """Each source's draws before an absolute position, dropped ones included."""
        draws = self._draws_by_id(position)
        return {self.all_sources.name(at): draws[source] for at, source in enumerate(self._ids)}

    @property
    def phases(self) -> list[tuple[int, dict[str, float]]]:  # type: ignore[override]
        named = [(self.all_sources.name(at), source) for at, source in enumerate(self._ids)]
        shares = ((at, mean_shares([(0, w)], 1)) for at, w in self.history.schedule)
        return [(at, {name: share[source] for name, source in named}) for at, share in shares]

    def usage_before(self, end: int) -> list[SourceUse]:
        shares, uses = mean_shares(self.history.schedule, self._stretch(0, end)[1]), []
        for source, (name, drawn) in zip(self._ids, self.draws_before(end).items(), strict=True):
            rest = self._rest_that_is(source)
            laps = rest.laps_after(drawn) if rest else drawn / max(self._lap_size(source), 1)
            uses.append(SourceUse(name, self.history.sizes[source], shares[source], drawn, laps))
        return uses
