"""A weighted blend of sources, and its reweighting in the middle of a run."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import MAX_SIZE, show
from shardeck._base.codec import Position
from shardeck._base.described import Inputs
from shardeck._orders import schedule
from shardeck._orders.base import Order, order_from
from shardeck._orders.history import History
from shardeck._orders.limits import Limit, parse_limits
from shardeck._orders.source_names import label
from shardeck._orders.sources import Sources

_REMIX_HINT = (
    ". To change weights or sources, call load_state_dict with remix=True; "
    "under a framework, do so before it loads the checkpoint"
)


class SourceUse(NamedTuple):
    source: str
    size: int
    weight: float
    draws: int
    laps: float


class Mixture(Order):
    """A source has a *number* in the dataset, which a remix may change, and a lasting *id*."""

    kind = "mixture"
    covers_dataset = False
    _caches = ("json", "_latest", "_blend", "_ids", "sources", "all_sources")
    #: Whether a load with `remix` made this order.
    _is_remix = False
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
        self.sizes, self.names, self.orders = list(sizes), names, dict(orders or {})
        lap_sizes = self._lap_sizes()
        self.schedule = schedule.parse(weights, lap_sizes, names or labels)
        self._limits: list[Limit] = parse_limits(max_laps, lap_sizes, names or labels)
        epoch_size = sum(lap_sizes) if epoch_size is None else epoch_size
        super().__init__(checks.integer("epoch_size", epoch_size, 1), sum(sizes), seed)
        #: What is really followed. After a remix, the saved run's past and then `schedule`.
        self.history = self._fresh
        #: The descriptions of dropped sources' own orders, by id.
        self._dropped: dict[int, Any] = {}

    def _lap_sizes(self) -> list[int]:
        sizes = list(self.sizes)
        for number, order in self.orders.items():
            sizes[number] = order.size
        return sizes

    @property
    def _fresh(self) -> History:
        return History(self.sizes, self.names, self.schedule)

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
            "remixed": None if history == self._fresh else history.schedule,
        }
        if history.names != self.names:
            fields["history"] = {"sizes": history.sizes, "names": history.names}
        own = {self._ids[number]: order.describe() for number, order in self.orders.items()}
        if orders := self._dropped | own:
            fields["orders"] = [orders.get(source) for source in range(len(history.sizes))]
        return fields

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Mixture":
        fresh, history, described = _read(saved)
        name_of = Sources(history.sizes, history.names).name
        by_id = {
            source: order_from(order, inputs.of_source(name_of(source)))
            for source, order in described.items()
        }
        ids = history.ids_of(fresh)
        orders = {number: by_id.pop(source) for number, source in enumerate(ids) if source in by_id}
        mixture = cls(*fresh, saved["epoch_size"], saved["seed"], orders)
        dropped = {source: described[source] for source in by_id}
        return mixture.replace(history=history, _dropped=dropped, _past_orders=by_id)

    def restore(
        self, saved: dict[str, Any], position: Position, remix: bool
    ) -> tuple[Order, Position]:
        if saved.get("kind") != self.kind or saved.get("epoch_size", self.size) == self.size:
            return super().restore(saved, position, remix)
        # Epochs only cut one stream.
        size = checks.integer("state's epoch_size", saved["epoch_size"], 1)
        cut = position.epoch * size + checks.integer("state's position", position.offset, 0, size)
        epoch, offset = divmod(cut, self.size)
        if position.offset and not offset:
            epoch, offset = epoch - 1, self.size
        moved = position._replace(epoch=epoch, offset=offset)
        order, moved = super().restore(saved | {"epoch_size": self.size}, moved, remix)
        return order.replace(renumbered=True), moved

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> Order:
        if epoch == 0 and "epoch_size" in saved:  # then the position is absolute already
            saved = saved | {"epoch_size": self.size}
        self._check_fields(saved, but=("sizes", "names", "weights", "remixed"))
        cut = self.check_epoch(epoch) * self.size + position
        checks.integer("state's position", cut)
        saved_fresh, past, described = _read(saved)
        history = past
        if self._fresh != saved_fresh and (self._fresh != past or self.names != saved_fresh.names):
            if not (remix or self.is_remix):
                self._check_fields(saved, but=("remixed",), hint=_REMIX_HINT)
            history = past.remixed(self._fresh, cut)
            # Frameworks load without `remix`, so a state that this order has remixed loads again.
            if not remix and history != self.history:
                self._check_fields(saved, but=("remixed",), hint=_REMIX_HINT)
        ids = history.ids_of(self._fresh)
        if self._past_orders is None:
            history.check_reads_only(ids, cut)
        changes = {
            "history": history,
            "orders": self._continuing_orders(past, described, ids, cut, remix),
            "_dropped": {source: described[source] for source in described.keys() - set(ids)},
            "_is_remix": self._is_remix or remix,
        }
        is_same = all(getattr(self, name) == value for name, value in changes.items())
        return self if is_same else self.replace(**changes)

    @property
    def is_remix(self) -> bool:
        return self._is_remix or self.history != self._fresh

    def rearranges(self, saved: Any) -> bool:
        names = saved.get("names") if isinstance(saved, dict) else None
        return isinstance(names, list) and names != (self.names or [])[: len(names)]

    def _check_fields(self, saved: dict[str, Any], but: Sequence[str], hint: str = "") -> None:
        optional = ("history", "orders")
        given = {name: value for name, value in saved.items() if name not in optional}
        self.replace(history=self._fresh, orders={}, _dropped={}).check_same(given, but, hint)

    def _continuing_orders(
        self, past: History, described: dict[int, Any], ids: list[int], cut: int, remix: bool
    ) -> dict[int, Order]:
        """The sources' own orders, each carried on from its draws before `cut`."""
        if not self.orders and not described:
            return {}
        draws = _core.Mixture(past.sizes, past.schedule, self.seed_bits).draws_before(cut)
        orders = dict(self.orders)
        for number, source in enumerate(ids):
            order, saved = orders.get(number), described.get(source)
            if source >= len(past.sizes) or order is saved is None:
                continue
            with self._blaming(number):
                if order is None or saved is None:
                    was = "a sampler" if order is None else "not a sampler"
                    raise ValueError(f"state belongs to another order, in which it is {was}")
                may_remix = remix and order.sources is not None
                orders[number] = order.continuing(saved, 0, draws[source], may_remix)
        return orders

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

    def _orders_by_id(self) -> dict[int, Order]:
        own = {self._ids[number]: order for number, order in self.orders.items()}
        return {**(self._past_orders or {}), **own}

    @cached_property
    def _blend(self) -> _core.Mixture:
        (sizes, names, followed), starts = self.history, None
        laps: dict[int, Any] = {
            source: (order.size, order.shuffled, order.at)
            for source, order in self._orders_by_id().items()
        }
        if names != self.names and names is not None:
            by_id = sorted(zip(self._ids, self.all_sources.table.starts, strict=False))
            starts = [start for _, start in by_id]
            if self._past_orders is None:
                laps |= {source: repr(names[source]) for source in self._ids[len(self.sizes) :]}
        return _core.Mixture(sizes, followed, self.seed_bits, starts, laps)

    def _build(self, epoch: int) -> _core.Order:
        return self._blend.epoch(epoch, self.size)

    def in_few_epochs(self, end: int) -> Order:
        return self.replace(size=end) if self.size < end < MAX_SIZE else self

    def check_epoch(self, epoch: Any) -> int:
        return checks.integer("epoch", epoch, 0, MAX_SIZE // self.size - 1)

    def check_reach(self, epoch: int, stop: int) -> None:
        if not self._limits and not self.orders:
            return
        end = min(epoch * self.size + stop, MAX_SIZE)
        draws = self._blend.draws_before(end)
        excesses = [
            (self._blend.position_of_draw(self._ids[limit.number], limit.draws, end), limit)
            for limit in self._limits
            if draws[self._ids[limit.number]] > limit.draws
        ]
        if excesses:
            at, limit = min(excesses)
            raise ValueError(
                f"{label(self.names, limit.number)} would pass its max_laps of {limit.laps:g} at "
                f"position {at % self.size:,} of epoch {at // self.size:,}, sample {at:,} of the "
                "run: lower its weight, end the run sooner, or raise max_laps"
            )
        for number, order in self.orders.items():
            if drawn := draws[self._ids[number]]:
                with self._blaming(number):
                    order.check_reach(0, drawn)

    # Its sources

    @cached_property
    def sources(self) -> Sources:
        return Sources(self.sizes, self.names)

    @cached_property
    def all_sources(self) -> Sources:
        (sizes, names, _), ids = self.history, self._ids
        return Sources([sizes[source] for source in ids], names and [names[at] for at in ids])

    def lap_at(self, index: int, position: int) -> int:
        number, row = self.all_sources.table.locate(index)
        source, orders = self._ids[number], self._orders_by_id()
        drawn = self._blend.draws_before(min(position, MAX_SIZE))[source]
        if source in orders:
            return orders[source].lap_at(row, drawn)
        return drawn // self.history.sizes[source]

    def draws_before(self, position: int) -> dict[str, int]:
        """Each source's draws before an absolute position, dropped ones included."""
        draws = self._blend.draws_before(min(position, MAX_SIZE))
        return {self.all_sources.name(at): draws[source] for at, source in enumerate(self._ids)}

    @property
    def phases(self) -> list[tuple[int, dict[str, float]]]:
        named = [(self.all_sources.name(at), source) for at, source in enumerate(self._ids)]
        shares = ((at, schedule.mean_shares([(0, w)], 1)) for at, w in self.history.schedule)
        return [(at, {name: share[source] for name, source in named}) for at, share in shares]

    def usage(self, epochs: Any) -> list[SourceUse]:
        """What the first `epochs` epochs take from each source."""
        return self.usage_before(
            checks.integer("epochs", epochs, 1, MAX_SIZE // self.size) * self.size
        )

    def usage_before(self, end: int) -> list[SourceUse]:
        """What the positions before an absolute one take from each source."""
        shares, orders = schedule.mean_shares(self.history.schedule, end), self._orders_by_id()
        uses = []
        for source, (name, drawn) in zip(self._ids, self.draws_before(end).items(), strict=True):
            size = self.history.sizes[source]
            lap_size = orders[source].size if source in orders else size
            uses.append(SourceUse(name, size, shares[source], drawn, drawn / max(lap_size, 1)))
        return uses


def _read(saved: dict[str, Any]) -> tuple[History, History, dict[int, Any]]:
    """A description's own arguments, its history, and its sources' orders by id."""
    try:
        history = fresh = History.read(saved["sizes"], saved["names"], saved["weights"])
        if saved["remixed"] is not None or "history" in saved:
            ever = saved.get("history", saved)
            history = History.read(ever["sizes"], ever["names"], saved["remixed"])
            if history.remixed(fresh, 0).sizes != history.sizes:
                raise ValueError(f"its history, {show(ever)}, leaves out a source")
        orders = saved.get("orders", [None] * len(history.sizes))
        if not isinstance(orders, list) or len(orders) != len(history.sizes):
            raise ValueError(f"orders are {show(orders)}")
        for order in (order for order in orders if not isinstance(order, dict | None)):
            raise ValueError(f"a source's order is {show(order)}")
    except KeyError as error:
        raise ValueError(f"state's order is missing the field {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"state's order is damaged: {error}") from None
    return (
        fresh,
        history,
        {source: order for source, order in enumerate(orders) if order is not None},
    )
