"""The orders that draw straight from one dataset."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import Inputs, checks, digest, mapped, not_held
from shardeck._orders.base import Order, whole_rest

# The window table grows with the lanes, and no job has this many readers.
_MAX_LANES = 2**24


class Shuffle(Order):
    """Every sample once an epoch, shuffled or in sequence."""

    kind = "shuffle"

    def __init__(self, size: int, shuffle: bool, seed: int, chunk: int = 1) -> None:
        size = checks.integer("size", size)
        super().__init__(size, size, seed)
        self.shuffled = checks.flag("shuffle", shuffle, may_be_none=True)
        self.chunk = checks.integer("chunk", chunk, 1)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Shuffle":
        return cls(saved["size"], saved["shuffle"], saved["seed"], saved.get("chunk", 1))

    def describe(self) -> dict[str, Any]:
        fields = {"kind": self.kind, "size": self.size, "shuffle": self.shuffled, "seed": self.seed}
        return fields | self._chunk_field()

    def could_chunk(self, index: int) -> bool:
        return self.shuffled and self.chunk == 1

    def _build(self, epoch: int) -> _core.Order:
        rest = whole_rest(self.rests, self.size)
        if self.shuffled and (rest is None or rest.is_shuffled(epoch)):
            return _core.Order.lap(self.size, self.seed_bits, None, self.chunk, epoch)
        return _core.Order.sequential(self.size)


class _Table:
    """What is made of an array that is read whole. One from a memory map pickles as the file."""

    def __init__(
        self, name: str, given: NDArray[Any], dtype: type[np.generic], make: Callable[..., Any]
    ) -> None:
        """`make` must pickle. It may be given the caller's own array, which it must not keep."""
        values = checks.native(given, dtype)
        self.made, self.digest = make(values), digest(values)
        self._recipe = (name, given, dtype, make) if mapped.is_mapped(given) else None

    def __getstate__(self) -> dict[str, Any]:
        if self._recipe is not None:
            _, given, dtype, _ = self._recipe
            if digest(checks.native(given, dtype)) == self.digest:
                return {"_recipe": self._recipe, "digest": self.digest}
        return vars(self) | {"_recipe": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        recipe = state["_recipe"]
        vars(self).update(state if recipe is None else vars(_Table(*recipe)))
        if self.digest != state["digest"]:
            raise ValueError(f"{recipe[0]} has changed in its file since this sampler was pickled")


def _own_copy(values: NDArray[Any]) -> NDArray[Any]:
    """For an array that each epoch reads again, while the caller may change theirs."""
    return checks.copied(values, values.dtype.type)


class Weighted(Order):
    """Draws by per-sample weight, with or without replacement."""

    kind = "weighted"
    arrays = MappingProxyType({"sample_weights": "a WeightedSampler's weights"})
    covers_dataset = False

    def __init__(self, weights: Any, epoch_size: int, replacement: bool, seed: int) -> None:
        given = checks.vector("weights", weights, integers=False)
        super().__init__(checks.integer("epoch_size", epoch_size, 1), len(given), seed)
        self.replacement = checks.flag("replacement", replacement)
        make = _core.AliasTable if self.replacement else _own_copy
        self._table = _Table("weights", given, np.float64, make)
        if not self.replacement:
            _core.check_race(self._table.made, self.size)
        self._has_zeros = not given.all()

    def tells_apart(self, indices: range) -> str | None:
        return "a weight of 0" if self._has_zeros else None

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


class Blocks(Order):
    """Every sample once an epoch, a few blocks at a time."""

    kind = "blocks"
    arrays = MappingProxyType({"block_sizes": "a BlockShuffleSampler's block sizes"})
    by_turns = True

    def __init__(self, block_sizes: Any, open_blocks: int, lanes: int, seed: int) -> None:
        sizes = checks.vector("block_sizes", block_sizes, integers=True)
        if sizes.size and sizes.min() < 0:
            at = int(np.argmax(sizes < 0))
            raise ValueError(f"block_sizes[{at}] must not be negative, got {sizes[at]}")
        self._sizes = _Table("block_sizes", sizes, np.uint64, _own_copy)
        self.open_blocks = checks.integer("open_blocks", open_blocks, 1)
        self.lanes = checks.integer("lanes", lanes, 1, _MAX_LANES)
        total = _core.block_total(self._sizes.made)
        super().__init__(total, total, seed)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Blocks":
        sizes = inputs.need("block_sizes", not_held("the blocks' sizes"))
        return cls(sizes, saved["open_blocks"], saved["lanes"], saved["seed"])

    def locality(self) -> str | None:
        return f"lanes={self.lanes}" if self.lanes > 1 else None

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
