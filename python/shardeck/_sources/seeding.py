"""Seeding the global generators for a sample, and leaving the loop's own alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shardeck import _core
from shardeck._base import Indices
from shardeck._plans import Plan
from shardeck._sources.draws import Draws


def with_seeds(plan: Plan, step: int, draws: Draws) -> Draws:
    def seeds(epoch: int, offsets: Indices, purpose: int) -> list[int]:
        found = _core.sample_seeds(plan.order.seed_bits, epoch, offsets.view(np.uint64), purpose)
        return list(found.tolist())

    positions = plan.order.for_seeds(plan.positions(step))
    draws.seeds = [seed for each in positions for seed in seeds(*each, 0)]
    (draws.collation_seed,) = seeds(positions[0].epoch, positions[0].offsets[:1], 1)
    return draws


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    # torch and numpy run one algorithm from 32 bits, so each gets other bits.
    np.random.seed(seed >> 31)
    random.seed(seed)


@contextmanager
def keeping_generators(own: torch.Generator | None = None) -> Iterator[None]:
    """Leaves numpy's, `random`'s, and `own` or else that of torch's CPU, as they were."""
    own = own or torch.default_generator
    states = own.get_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        own.set_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
