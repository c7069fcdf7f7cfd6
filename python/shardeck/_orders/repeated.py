"""Each position of another order, several times in a row."""

from typing import Any

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import MAX_SIZE
from shardeck._base.described import Inputs
from shardeck._orders.base import Order, inner_description, order_from
from shardeck._orders.sources import Sources


class Repeated(Order):
    kind = "repeated"
    covers_dataset = False

    def __init__(self, inner: Order, repeats: int, epoch_size: int | None) -> None:
        self.inner, self.shuffled = inner, inner.shuffled
        self.repeats = checks.integer("repeats", repeats, 1)
        size = inner.size * self.repeats
        if epoch_size is not None:
            size = checks.integer("epoch_size", epoch_size, min(size, 1), min(size, MAX_SIZE))
        elif size > MAX_SIZE:
            raise ValueError(f"{repeats} repeats of {inner.size} samples are over 2**63 - 1")
        super().__init__(size, inner.dataset_size, inner.seed)
        self.is_seeded = inner.is_seeded

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Repeated":
        return cls(order_from(saved["samples"], inputs), saved["repeats"], saved["epoch_size"])

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "repeats": self.repeats,
            "epoch_size": self.size,
            "samples": self.inner.describe(),
        }

    def replace(self, **changes: Any) -> "Repeated":
        if "seed" in changes:
            changes["inner"] = self.inner.replace(seed=changes["seed"])
        return super().replace(**changes)

    def _build(self, epoch: int) -> _core.Order:
        return self.inner.at(epoch).repeated(self.repeats, self.size)

    def _begun(self, position: int) -> int:
        """How many of the inner order's positions have a copy before `position`."""
        return -(-position // self.repeats)

    @property
    def sources(self) -> Sources | None:
        return self.inner.sources

    @property
    def all_sources(self) -> Sources | None:
        return self.inner.all_sources

    @property
    def is_remix(self) -> bool:
        return self.inner.is_remix

    def rearranges(self, saved: Any) -> bool:
        return isinstance(saved, dict) and self.inner.rearranges(saved.get("samples"))

    def lap_at(self, index: int, position: int) -> int:
        epoch, position = divmod(position, max(self.size, 1))
        return self.inner.lap_at(index, epoch * self.inner.size + position // self.repeats)

    def check_epoch(self, epoch: Any) -> int:
        return self.inner.check_epoch(epoch)

    def check_reach(self, epoch: int, stop: int) -> None:
        if stop and self.size:
            later, last = divmod(stop - 1, self.size)
            self.inner.check_reach(epoch + later, self._begun(last + 1))

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> Order:
        self.check_same(saved, but=("samples",))
        later, position = divmod(position, max(self.size, 1))
        inner = self.inner.continuing(
            inner_description(saved), epoch + later, self._begun(position), remix
        )
        return self if inner is self.inner else self.replace(inner=inner)
