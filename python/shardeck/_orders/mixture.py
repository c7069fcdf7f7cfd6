"""The two kinds of blend, and how each carries on a saved run."""

from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import MAX_SIZE, EpochPositions, Position, checks
from shardeck._orders.base import Order
from shardeck._orders.blend import Blend
from shardeck._orders.plain import Shuffle
from shardeck._orders.schedule import History, read_description
from shardeck._orders.sources import label

REMIX_HINT = (
    ". To change weights or sources, give remix=True to the Megatron or torchtitan adapter, or "
    "else call load_state_dict with remix=True, before any framework loads the checkpoint"
)


class Mixture(Blend):
    """One endless stream, which a resume may reweight or cut into other epochs."""

    kind = "mixture"
    _optional = ("history", "orders", "first_epoch_size", "max_laps")
    #: Whether a load with `remix` made this order.
    _is_remix = False
    #: The epoch size that the run began with, once a resume has changed it.
    _first_size: int | None = None
    _seeds_samples = False

    def describe(self) -> dict[str, Any]:
        is_needed = self._seeds_samples and self._first_size is not None
        return super().describe() | ({"first_epoch_size": self._first_size} if is_needed else {})

    def in_few_epochs(self, end: int) -> Order:
        return self.replace(size=end) if self.size < end < MAX_SIZE else self

    def seeding(self) -> Order:
        return self if self._seeds_samples else self.replace(_seeds_samples=True)

    def for_seeds(self, positions: list[EpochPositions]) -> list[EpochPositions]:
        if self._first_size is None:
            return positions
        absolute = [epoch * self.size + offsets for epoch, offsets in positions]
        return EpochPositions.of(np.concatenate(absolute), self._first_size)

    def restore(
        self, saved: dict[str, Any], position: Position, remix: bool
    ) -> tuple[Order, Position]:
        if saved.get("kind") != self.kind or saved.get("epoch_size", self.size) == self.size:
            order, position = super().restore(saved, position, remix)
            return order.replace(renumbered=False) if order.renumbered else order, position
        # Epochs only cut one stream.
        size = checks.integer("state's epoch_size", saved["epoch_size"], 1)
        cut = position.epoch * size + checks.integer("state's position", position.offset, 0, size)
        epoch, offset = divmod(cut, self.size)
        if position.offset and not offset:
            epoch, offset = epoch - 1, self.size
        moved = position._replace(epoch=epoch, offset=offset)
        order, moved = super().restore(self._with_own_epochs(saved, cut), moved, remix)
        return order.replace(renumbered=True), moved

    def _with_own_epochs(self, saved: dict[str, Any], cut: int) -> dict[str, Any]:
        """A description, cut into this order's epochs at an absolute position."""
        first = {"first_epoch_size": saved["epoch_size"]} if cut else {}
        return first | saved | {"epoch_size": self.size}

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> Order:
        if epoch == 0 and "epoch_size" in saved:  # then the position is absolute already
            saved = self._with_own_epochs(saved, position)
        self.check_same(saved, but=("sizes", "names", "weights", "remixed"))
        cut = self.check_epoch(epoch) * self.size + position
        checks.integer("state's position", cut)
        saved_fresh, past, described = read_description(saved)
        history = past
        if self._fresh != saved_fresh and (self._fresh != past or self.names != saved_fresh.names):
            if not (remix or self.is_remix):
                self.check_same(saved, but=("remixed",), hint=REMIX_HINT)
            self._check_nests_keep_their_size(past)
            history = past.remixed(self._fresh, cut)
            # Frameworks load without `remix`, so a state that this order has remixed loads again.
            if not remix and history != self.history:
                self.check_same(saved, but=("remixed",), hint=REMIX_HINT)
        ids = history.ids_of(self._fresh)
        if self._past_orders is None:
            history.check_reads_only(ids, cut)
        orders = self._continuing_orders(past, described, ids, cut, remix)
        if (first := saved.get("first_epoch_size")) is not None:
            first = checks.integer("state's first_epoch_size", first, 1)
        changes = {
            "history": history,
            "orders": orders,
            "_dropped": {source: described[source] for source in described.keys() - set(ids)},
            "_is_remix": self._is_remix or remix,
            "_first_size": None if first == self.size else first,
        }
        is_same = all(getattr(self, name) == value for name, value in changes.items())
        return self if is_same else self.replace(**changes)

    def _check_nests_keep_their_size(self, past: History) -> None:
        for number, source in enumerate(past.ids_of(self._fresh)):
            is_nest = number in self.orders and self.orders[number].sources is not None
            if is_nest and source < len(past.sizes) and past.sizes[source] != self.sizes[number]:
                raise ValueError(
                    f"state belongs to another order: {label(self.names, number)} had "
                    f"{past.sizes[source]} samples, and has {self.sizes[number]}. An inner mixture "
                    "keeps its sources: add a new one to the outermost mixture, and to stop "
                    "reading one, give it a weight of 0"
                )

    @property
    def is_remix(self) -> bool:  # type: ignore[override]
        return self._is_remix or self.history != self._fresh

    def _continuing_orders(
        self, past: History, described: dict[int, Any], ids: list[int], cut: int, remix: bool
    ) -> dict[int, Order]:
        """The sources' own orders, each carried on from its draws before `cut`."""
        if not self.orders and not described:
            return {}
        draws = _core.Mixture(past.sizes, past.schedule, self.seed_bits).draws_before(cut)
        orders = dict(self._given_orders)
        for number, source in enumerate(ids):
            # The loaded one, which knows whether a remix has been allowed.
            order, saved = self.orders.get(number), described.get(source)
            if source >= len(past.sizes) or order is saved is None:
                continue
            with self._blaming(number):
                if order is None or saved is None:
                    was = "a sampler" if order is None else "not a sampler"
                    raise ValueError(f"state belongs to another order, in which it is {was}")
                may_remix = remix and order.sources is not None
                orders[number] = order.with_seed_of(saved).continuing(
                    saved, 0, draws[source], may_remix
                )
            # It has kept its size and its corpora, so this is nearly always a renaming.
            if draws[source] and (new := order.sources_new_to(saved)):
                raise ValueError(
                    f"in {label(self.names, number)}, {new[0]!r} takes another source's place, "
                    "and under a new name it would start over: keep the old name, or add other "
                    "data to the outermost mixture"
                )
        return orders


class UnshuffledMixture(Blend):
    """Every epoch is the stream's first. So it has no history, and nothing to remix."""

    kind = "unshuffled mixture"
    shuffled = False
    _optional = ("max_laps",)

    def _own_orders(self) -> dict[int, Order]:
        in_order = {at: Shuffle(size, False, 0) for at, size in enumerate(self.sizes) if size}
        return in_order | self.orders

    def _stretch(self, start: int, stop: int) -> tuple[int, int]:
        return 0, min(stop, self.size)

    def _draws_by_id(self, position: int) -> list[int]:
        epochs, offset = divmod(position, self.size)
        whole, part = map(self._compiled.draws_before, (self.size, offset))
        return [epochs * each + more for each, more in zip(whole, part, strict=True)]

    def _position_of_draw(self, source: int, draw: int, end: int) -> int:
        epochs, draw = divmod(draw, self._compiled.draws_before(self.size)[source])
        return epochs * self.size + super()._position_of_draw(source, draw, self.size)

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> Order:
        hint = ". A mixture with shuffle=False starts anew in each pass: leave its state out"
        self.check_same(saved, hint=hint)
        return self
