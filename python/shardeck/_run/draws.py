"""Indices that carry what a dataset needs besides the index: their lap, or a seed."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base.draws import Draw
from shardeck._orders.base import Order
from shardeck._plans.base import Origin


def as_draws(samples: Order, origins: list[Origin], indices: Iterable[int]) -> list[int]:
    laps = [lap for origin in origins for lap in samples.laps(*origin).tolist()]
    return list(map(Draw, indices, laps))


class SeededBatch(list[int]):
    """A batch's indices, with a seed for each sample and one for their collation."""

    seeds: list[int]
    collation_seed: int


def with_seeds(samples: Order, origins: list[Origin], indices: Iterable[int]) -> SeededBatch:
    def seeds(epoch: int, positions: Any, stream: int) -> list[int]:
        found: list[int] = _core.sample_seeds(
            samples.seed_bits, epoch, positions.view(np.uint64), stream
        ).tolist()
        return found

    batch, (epoch, positions) = SeededBatch(indices), origins[0]
    batch.seeds = [seed for origin in origins for seed in seeds(*origin, 0)]
    (batch.collation_seed,) = seeds(epoch, positions[:1], 1)
    return batch
