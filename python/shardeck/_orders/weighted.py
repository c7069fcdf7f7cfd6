"""Draws by per-sample weight, with or without replacement."""

import copyreg
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks, mapped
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
        self._table = _Table(given, self.size, self.replacement)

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
        contents = self._table.contents
        if isinstance(contents, _core.AliasTable):
            return contents.draws(self.size, self.seed_bits, epoch)
        return _core.Order.race(contents, self.size, self.seed_bits, epoch)


class _Table:
    """What the draws are made from. If the weights are a memory map, it pickles as their file."""

    def __init__(self, weights: NDArray[Any], draws: int, replacement: bool) -> None:
        self.contents: _core.AliasTable | NDArray[np.float64]
        if replacement:
            values = checks.native(weights, np.float64)
            self.contents = _core.AliasTable(values)
        else:
            # A copy, since each epoch reads the weights again and the caller may change theirs.
            values = self.contents = checks.copied(weights, np.float64)
            _core.check_race(values, draws)
        self.digest = digest(values)
        self._made_from = (weights, draws, replacement) if mapped.is_mapped(weights) else None

    def __getstate__(self) -> dict[str, Any]:
        if self._made_from and digest(checks.native(self._made_from[0], np.float64)) == self.digest:
            return {"_made_from": self._made_from, "digest": self.digest}
        return vars(self) | {"_made_from": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "contents" in state else vars(_Table(*state["_made_from"])))
        if self.digest != state["digest"]:
            raise ValueError("weights has changed in its file since this sampler was pickled")


def _unpickle_table(columns: Indices, capacity: int) -> _core.AliasTable:
    return _core.AliasTable.from_parts(columns, capacity)


# The table travels instead of the weights, which would double the memory held.
copyreg.pickle(_core.AliasTable, lambda table: (_unpickle_table, table.parts()))
