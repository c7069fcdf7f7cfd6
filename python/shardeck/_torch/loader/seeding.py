"""Fetching each sample under its own seed, and leaving the loop's generators alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from shardeck._run import SeededBatch


class SeededFetch:
    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn

    def __call__(self, batch: SeededBatch) -> Any:
        dataset, samples = self._dataset, []
        inherited = torch.utils.data.Dataset.__getitem__
        has_items = getattr(type(dataset), "__getitem__", inherited) is not inherited
        with keeping_generators() if get_worker_info() is None else nullcontext():
            # One at a time, since a sample must not depend on the others in its batch.
            for index, seed in zip(batch, batch.seeds, strict=True):
                _seed(seed)
                samples.append(dataset[index] if has_items else dataset.__getitems__([index])[0])
            _seed(batch.collation_seed)
            return self._collate_fn(samples)


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    # torch and numpy run one algorithm from 32 bits, so each gets other bits.
    np.random.seed(seed >> 31)
    random.seed(seed)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Leaves the global generators of torch's CPU, numpy and `random` as they were."""
    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


@contextmanager
def keeping(generator: torch.Generator | None) -> Iterator[None]:
    """Leaves one of torch's generators, by default the CPU's global one, as it was."""
    generator = generator or torch.default_generator
    state = generator.get_state()
    try:
        yield
    finally:
        generator.set_state(state)
