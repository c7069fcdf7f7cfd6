"""Draws by per-sample weight, with or without replacement."""

from types import MappingProxyType
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import Inputs, checks, not_held
from shardeck._orders.base import Order
from shardeck._orders.table import Table, own_copy


class Weighted(Order):
    kind = "weighted"
    arrays = MappingProxyType({"sample_weights": "a WeightedSampler's weights"})
    covers_dataset = False

    def __init__(self, weights: Any, epoch_size: int, replacement: bool, seed: int) -> None:
        given = checks.vector("weights", weights, integers=False)
        super().__init__(checks.integer("epoch_size", epoch_size, 1), len(given), seed)
        self.replacement = checks.flag("replacement", replacement)
        make = _core.AliasTable if self.replacement else own_copy
        self._table: Table[Any] = Table("weights", given, np.float64, make)
        if not self.replacement:
            _core.check_race(self._table.made, self.size)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Weighted":
        weights = inputs.need("sample_weights", not_held("the samples' weights"))
        return cls(weights, saved["epoch_size"], saved["replacement"], saved["seed"])

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "epoch_size": self.size,
            "samples": self.dataset_size,
            "weights_digest": self._table.digest,
            "replacement": self.replacement,
            "seed": self.seed,
        }

    def _build(self, epoch: int) -> _core.Order:
        made = self._table.made
        if isinstance(made, _core.AliasTable):
            return made.draws(self.size, self.seed_bits, epoch)
        return _core.Order.race(made, self.size, self.seed_bits, epoch)
