"""Each position of another order, several times in a row."""

from typing import Any

from shardeck import _core
from shardeck._base import MAX_SIZE, Inputs, checks
from shardeck._orders.base import Order, inner_description, order_from

_FIXED_EPOCHS = (
    ". A RepeatedSampler's epochs cannot change, and a mixture's default one changes with its "
    "sources: give the mixture the epoch_size that it had"
)
# What it takes from the inner order as it is.
_SHARED = ["shuffled", "is_seeded", "rests", "sources", "all_sources", "is_remix"]
_SHARED += ["is_limited", "has_weight", "locality", "could_chunk", "tells_apart", "check_epoch"]


class Repeated(Order):
    kind = "repeated"
    covers_dataset = False

    def __init__(self, inner: Order, repeats: int, epoch_size: int | None) -> None:
        self.repeats = checks.integer("repeats", repeats, 1)
        size = inner.size * self.repeats
        if epoch_size is not None:
            size = checks.integer("epoch_size", epoch_size, min(size, 1), min(size, MAX_SIZE))
        elif size > MAX_SIZE:
            raise ValueError(f"{repeats} repeats of {inner.size} samples are over 2**63 - 1")
        super().__init__(size, inner.dataset_size, inner.seed)
        self.inner = inner
        vars(self).update({name: getattr(inner, name) for name in _SHARED})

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
        inner = changes.pop("inner", self.inner)
        if seeding := {name: changes[name] for name in ("seed", "is_seeded") if name in changes}:
            inner = inner.replace(**seeding)
        if "rests" in changes:
            inner = inner.reading(changes["rests"])
        changes |= {name: getattr(inner, name) for name in _SHARED}
        return super().replace(inner=inner, **changes)

    def following(self, seed: int) -> Order:
        return self if self.is_seeded else self.replace(seed=seed, inner=self.inner.following(seed))

    def _build(self, epoch: int) -> _core.Order:
        return self.inner.at(epoch).repeated(self.repeats, self.size)

    def _begun(self, position: int) -> int:
        """How many of the inner order's positions have a copy before `position`."""
        return -(-position // self.repeats)

    def laps_in(self, positions: range, index: int) -> range:
        first, stop = self._inner_end(positions.start + 1) - 1, self._inner_end(positions.stop)
        return self.inner.laps_in(range(first, stop), index)

    def in_few_epochs(self, end: int) -> Order:
        is_whole = self.size == self.inner.size * self.repeats and end + self.repeats < MAX_SIZE
        inner = self.inner.in_few_epochs(self._begun(end)) if is_whole else self.inner
        return self if inner is self.inner else Repeated(inner, self.repeats, None)

    def _inner_end(self, stop: int) -> int:
        """How far the inner order has been read before a position, both counted across epochs."""
        later, last = divmod(stop - 1, self.size)
        return later * self.inner.size + self._begun(last + 1) if stop else 0

    def check_reach(self, epoch: int, start: int, stop: int) -> None:
        if stop and self.size:
            self.inner.check_reach(epoch, self._inner_end(start), self._inner_end(stop))

    def unreached_phases(self, end: int) -> list[str]:
        return self.inner.unreached_phases(self._inner_end(end))

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> Order:
        is_mixed = self.sources is not None and saved.get("repeats") == self.repeats
        self.check_same(saved, but=("samples",), hint=_FIXED_EPOCHS if is_mixed else "")
        later, position = divmod(position, max(self.size, 1))
        described = inner_description(saved)
        if is_mixed and epoch + later and "epoch_size" in described:
            size = {"epoch_size": described["epoch_size"]}
            self.inner.check_same(self.inner.describe() | size, hint=_FIXED_EPOCHS)
        inner = self.inner.continuing(described, epoch + later, self._begun(position), remix)
        return self if inner is self.inner else self.replace(inner=inner)
