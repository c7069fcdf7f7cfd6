"""Indices that carry what a dataset needs besides the index: their lap, or a seed."""

from collections.abc import Iterable

import numpy as np

from shardeck import _core
from shardeck._base import Draw, Indices
from shardeck._orders import EpochPositions, Order


def with_laps(order: Order, positions: list[EpochPositions], indices: Iterable[int]) -> list[int]:
    return list(map(Draw, indices, order.laps(positions).tolist()))


class SeededBatch(list[int]):
    """A batch's indices, with a seed for each sample and one for their collation."""

    seeds: list[int]
    collation_seed: int


def with_seeds(order: Order, positions: list[EpochPositions], indices: list[int]) -> SeededBatch:
    def seeds(epoch: int, offsets: Indices, purpose: int) -> list[int]:
        found = _core.sample_seeds(order.seed_bits, epoch, offsets.view(np.uint64), purpose)
        return list(found.tolist())

    positions = order.for_seeds(positions)
    batch, (epoch, offsets) = SeededBatch(indices), positions[0]
    batch.seeds = [seed for each in positions for seed in seeds(*each, 0)]
    (batch.collation_seed,) = seeds(epoch, offsets[:1], 1)
    return batch
