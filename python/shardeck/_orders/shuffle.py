"""Every sample once an epoch, shuffled or in sequence."""

from typing import Any

from shardeck import _core
from shardeck._base import Inputs, checks
from shardeck._orders.base import Order
from shardeck._orders.rests import whole_rest


class Shuffle(Order):
    kind = "shuffle"

    def __init__(self, size: int, shuffle: bool, seed: int) -> None:
        size = checks.integer("size", size)
        super().__init__(size, size, seed)
        self.shuffled = checks.flag("shuffle", shuffle, may_be_none=True)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Shuffle":
        return cls(saved["size"], saved["shuffle"], saved["seed"])

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "size": self.size, "shuffle": self.shuffled, "seed": self.seed}

    def _build(self, epoch: int) -> _core.Order:
        rest = whole_rest(self.rests, self.size)
        if self.shuffled and (rest is None or rest.is_shuffled(epoch)):
            return _core.Order.permutation(self.size, self.seed_bits, epoch)
        return _core.Order.sequential(self.size)
