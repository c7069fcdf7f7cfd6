"""Arrays with a number for each sample, which may be too long to read whole."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import Indices
from shardeck._orders import Order, digest

# How many evenly spaced values the saved state fingerprints. All of them would take a pass.
_DIGEST_SAMPLES = 256
# `verify` can afford a run of this many at each of those places.
_THOROUGH_RUN = 2**16

#: Turns some of an array's values into numbers that mean the same in every run.
Meaning = Callable[[NDArray[Any]], Indices]


def check_count(name: str, values: NDArray[Any], order: Order) -> None:
    if len(values) != order.dataset_size:
        raise ValueError(f"{name} has {len(values)} entries, for {order.dataset_size} samples")


def as_int64(values: NDArray[Any]) -> Indices:
    return np.asarray(values).astype(np.int64)


def values_at(values: NDArray[Any], indices: Indices) -> Indices:
    found = _core.values_at(values, indices)
    return as_int64(values[indices]) if found is None else found


def fingerprint(numbers: Indices) -> int:
    """63 bits, so that a bookmark can hold it."""
    return _core.digest(numbers.view(np.uint64)) >> 1


def spaced_digest(values: NDArray[Any], meaning: Meaning = as_int64) -> str:
    return digest(meaning(values[:: len(values) // _DIGEST_SAMPLES + 1]))


def thorough_digest(values: NDArray[Any], meaning: Meaning = as_int64) -> str:
    spacing = max(len(values) // _DIGEST_SAMPLES + 1, _THOROUGH_RUN)
    runs = (values[at : at + _THOROUGH_RUN] for at in range(0, len(values), spacing))
    return digest(np.array([fingerprint(meaning(run)) for run in runs], np.int64))
