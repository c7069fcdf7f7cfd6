"""Draws by per-sample weight, with or without replacement."""

import copyreg
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import Indices
from shardeck._base.described import Inputs, not_held
from shardeck._orders.base import Order, digest


class Weighted(Order):
    kind = "weighted"
    arrays = MappingProxyType({"sample_weights": "a WeightedSampler's weights"})
    covers_dataset = False

    def __init__(self, weights: Any, epoch_size: int, replacement: bool, seed: int) -> None:
        given = checks.vector("weights", weights, integers=False)
        super().__init__(checks.integer("epoch_size", epoch_size, 1), len(given), seed)
        self.replacement = checks.flag("replacement", replacement)
        self._table: _core.AliasTable | NDArray[np.float64]
        if self.replacement:
            values = checks.native(given, np.float64)
            self._table = _core.AliasTable(values)
        else:
            # A copy, since each epoch reads the weights again and the caller may change theirs.
            values = self._table = given.astype(np.float64)
            _core.check_race(values, self.size)
        self._digest = digest(values)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Weighted":
        weights = inputs.need("sample_weights", not_held("the samples' weights"))
        return cls(weights, saved["epoch_size"], saved["replacement"], saved["seed"])

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "epoch_size": self.size,
            "samples": self.dataset_size,
            "weights_digest": self._digest,
            "replacement": self.replacement,
            "seed": self.seed,
        }

    def _build(self, epoch: int) -> _core.Order:
        if isinstance(self._table, _core.AliasTable):
            return self._table.draws(self.size, self.seed_bits, epoch)
        return _core.Order.race(self._table, self.size, self.seed_bits, epoch)


def _unpickle_table(columns: Indices, capacity: int) -> _core.AliasTable:
    return _core.AliasTable.from_parts(columns, capacity)


# The table travels instead of the weights, which would double the memory held.
copyreg.pickle(_core.AliasTable, lambda table: (_unpickle_table, table.parts()))
