"""Every sample once an epoch, a few blocks at a time."""

from types import MappingProxyType
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import Inputs, checks, not_held
from shardeck._orders.base import Order
from shardeck._orders.table import Table, own_copy

# The window table grows with the lanes, and no job has this many readers.
_MAX_LANES = 2**24


class Blocks(Order):
    kind = "blocks"
    arrays = MappingProxyType({"block_sizes": "a BlockShuffleSampler's block sizes"})
    by_turns = True

    def __init__(self, block_sizes: Any, open_blocks: int, lanes: int, seed: int) -> None:
        sizes = checks.vector("block_sizes", block_sizes, integers=True)
        if sizes.size and sizes.min() < 0:
            at = int(np.argmax(sizes < 0))
            raise ValueError(f"block_sizes[{at}] must not be negative, got {sizes[at]}")
        self._sizes = Table("block_sizes", sizes, np.uint64, own_copy)
        self.open_blocks = checks.integer("open_blocks", open_blocks, 1)
        self.lanes = checks.integer("lanes", lanes, 1, _MAX_LANES)
        total = _core.block_total(self._sizes.made)
        super().__init__(total, total, seed)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Blocks":
        sizes = inputs.need("block_sizes", not_held("the blocks' sizes"))
        return cls(sizes, saved["open_blocks"], saved["lanes"], saved["seed"])

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "size": self.size,
            "blocks": len(self._sizes.made),
            "block_sizes_digest": self._sizes.digest,
            "open_blocks": self.open_blocks,
            "lanes": self.lanes,
            "seed": self.seed,
        }

    def _build(self, epoch: int) -> _core.Order:
        return _core.Order.blocks(
            self._sizes.made, self.open_blocks, self.lanes, self.seed_bits, epoch
        )
