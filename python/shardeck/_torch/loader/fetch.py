"""Fetching a batch otherwise than torch does: in one indexing call, or under each sample's seed."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from shardeck._run.draws import SeededBatch
from shardeck._torch.loader.whole_batches import whole_batches_of


class Fetch:
    """Stands in for a dataset inside torch's iterator, and gives batches already collated."""

    def __init__(self, dataset: Any, fetch: Callable[[Any], Any], worker_init_fn: Any) -> None:
        self._dataset, self._worker_init_fn = dataset, worker_init_fn
        self.__getitems__ = fetch

    def start_worker(self, worker: int) -> None:
        # A worker's own code expects to find the real dataset there.
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)

    def in_place_of_settings(self) -> dict[str, Any]:
        return {"dataset": self, "collate_fn": _unchanged, "worker_init_fn": self.start_worker}


def _unchanged(batch: Any) -> Any:
    return batch


def fetcher(dataset: Any, collate_fn: Any, *, seed_samples: bool) -> Callable[[Any], Any] | None:
    """What makes a collated batch of a list of indices, or None to leave that to torch."""
    # Data that comes in one piece has nothing random in it, and so needs no seeds.
    if collate_fn is default_collate and (whole := whole_batches_of(dataset)) is not None:
        return whole
    return _Seeded(dataset, collate_fn) if seed_samples else None


class _Seeded:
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
