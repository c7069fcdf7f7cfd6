"""A blend that is the same in every epoch."""

from typing import Any

from shardeck import _core
from shardeck._orders.base import Order
from shardeck._orders.blend import Blend, SourceUse
from shardeck._orders.shuffle import Shuffle


class UnshuffledMixture(Blend):
    """Every epoch is the stream's first. So it has no history, and nothing to remix."""

    kind = "unshuffled mixture"
    shuffled = False

    def _own_orders(self) -> dict[int, Order]:
        in_order = {at: Shuffle(size, False, 0) for at, size in enumerate(self.sizes) if size}
        return in_order | self.orders

    def _build(self, epoch: int) -> _core.Order:
        return super()._build(0)

    def _draws_by_id(self, position: int) -> list[int]:
        epochs, offset = divmod(position, self.size)
        whole, part = map(self._compiled.draws_before, (self.size, offset))
        return [epochs * each + more for each, more in zip(whole, part, strict=True)]

    def laps_in(self, positions: range, index: int) -> range:
        return super().laps_in(range(min(positions.stop, self.size)), index)

    def check_reach(self, epoch: int, start: int, stop: int) -> None:
        super().check_reach(0, start, stop)  # Laps are counted within one pass.

    def _position_of_draw(self, source: int, draw: int, end: int) -> int:
        epochs, draw = divmod(draw, self._compiled.draws_before(self.size)[source])
        return epochs * self.size + super()._position_of_draw(source, draw, self.size)

    def _check_reach_of_orders(self, first: int, end: int) -> None:
        super()._check_reach_of_orders(0, min(end, self.size))

    def usage_before(self, end: int) -> list[SourceUse]:
        uses = zip(
            super().usage_before(end), super().usage_before(min(end, self.size)), strict=True
        )
        return [use._replace(weight=in_an_epoch.weight) for use, in_an_epoch in uses]

    def unreached_phases(self, end: int) -> list[str]:
        return super().unreached_phases(min(end, self.size))

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> Order:
        hint = ". A mixture with shuffle=False starts anew in each pass: leave its state out"
        given = {name: value for name, value in saved.items() if name != "max_laps"}
        self.replace(_limits={}).check_same(given, hint=hint)
        return self
