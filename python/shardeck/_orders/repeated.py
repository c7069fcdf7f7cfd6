"""Each position of another order, several times in a row."""

from typing import Any

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import MAX_SIZE, show
from shardeck._base.described import Inputs
from shardeck._orders.base import Order, Sources, order_from


class Repeated(Order):
    kind = "repeated"
    covers_dataset = False

    def __init__(self, samples: Order, repeats: int, epoch_size: int | None) -> None:
        self.samples, self.shuffled = samples, samples.shuffled
        self.repeats = checks.integer("repeats", repeats, 1)
        size = samples.size * self.repeats
        if epoch_size is not None:
            size = checks.integer("epoch_size", epoch_size, min(size, 1), min(size, MAX_SIZE))
        elif size > MAX_SIZE:
            raise ValueError(f"{repeats} repeats of {samples.size} samples are over 2**63 - 1")
        super().__init__(size, samples.dataset_size, samples.seed)
        self.is_seeded = samples.is_seeded

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Repeated":
        return cls(order_from(saved["samples"], inputs), saved["repeats"], saved["epoch_size"])

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "repeats": self.repeats,
            "epoch_size": self.size,
            "samples": self.samples.describe(),
        }

    def replace(self, **changes: Any) -> "Repeated":
        if "seed" in changes:
            changes["samples"] = self.samples.replace(seed=changes["seed"])
        return super().replace(**changes)

    def _build(self, epoch: int) -> _core.Order:
        return self.samples.at(epoch).repeated(self.repeats, self.size)

    def _begun(self, position: int) -> int:
        """How many of the inner order's positions have a copy before `position`."""
        return -(-position // self.repeats)

    @property
    def sources(self) -> Sources | None:
        return self.samples.sources

    @property
    def is_remix(self) -> bool:
        return self.samples.is_remix

    def rearranges(self, saved: Any) -> bool:
        return isinstance(saved, dict) and self.samples.rearranges(saved.get("samples"))

    def source_of(self, index: int) -> tuple[str, int] | None:
        return self.samples.source_of(index)

    def lap_at(self, index: int, position: int) -> int:
        epoch, position = divmod(position, max(self.size, 1))
        return self.samples.lap_at(index, epoch * self.samples.size + position // self.repeats)

    def check_epoch(self, epoch: Any) -> int:
        return self.samples.check_epoch(epoch)

    def check_reach(self, epoch: int, stop: int) -> None:
        if stop and self.size:
            later, last = divmod(stop - 1, self.size)
            self.samples.check_reach(epoch + later, self._begun(last + 1))

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> Order:
        self.check_same(saved, but=("samples",))
        if not isinstance(saved["samples"], dict):
            raise ValueError(f"state's order is damaged: samples is {show(saved['samples'])}")
        later, position = divmod(position, max(self.size, 1))
        samples = self.samples.continuing(
            saved["samples"], epoch + later, self._begun(position), remix
        )
        return self if samples is self.samples else self.replace(samples=samples)
