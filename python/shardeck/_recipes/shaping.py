"""Lowers sources' weights until a whole run fits their `max_laps`.

It decides orders, so it uses only arithmetic that every CPU rounds alike.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

#: It stands for 0. A source that is alone in a stage then still has all of that stage.
LEAST = 1e-30
_MOST_STEPS = 20_000
# Each step aims this far below a limit, so that the steps end.
_CLEARANCE = 1e-7
_STALLED = 1e-12


class Demand(NamedTuple):
    """The tables have a row for each stage, and a column for each source."""

    #: The weights of draws, as asked.
    weights: Floats
    #: The laps that a source would go through if it had all of a stage.
    laps_if_alone: Floats
    #: The laps that rounding may add.
    margins: Floats
    #: Where a packed source begins a new lap.
    restarts: NDArray[np.bool_]
    #: For each source: its laps so far, and its limit, which may be infinite.
    laps: Floats
    limits: Floats


def factors(demand: Demand) -> Floats:
    """For each source, what multiplies its weights in all stages.

    No step lowers a source further than it must go, as others' falls only add to its laps.
    """
    found = np.ones(len(demand.limits))
    before: Any = 0.0
    for _ in range(_MOST_STEPS):
        weights = demand.weights * found
        uses = weights / weights.cumsum(1)[:, -1:] * demand.laps_if_alone  # `sum` has no set order
        if np.allclose(uses, before, _STALLED, _STALLED):
            break
        found, before = np.maximum(found * _step(demand, uses), LEAST), uses
    return found


def _step(demand: Demand, uses: Floats) -> Floats:
    """The least fall that fits each source, or else that spares it one of its unfinished laps."""
    laps, since, step = demand.laps, np.zeros_like(demand.laps), np.zeros_like(demand.laps)

    def to_shed(excess: Floats) -> Any:
        return 1 - _CLEARANCE - np.minimum(excess, since) / np.maximum(since, LEAST) - (since == 0)

    for use, margin, restarts in zip(uses, demand.margins, demand.restarts, strict=True):
        if restarts.any():
            step = np.where(restarts, np.maximum(step, to_shed(laps - (np.ceil(laps) - 1))), step)
            laps, since = np.where(restarts, np.ceil(laps), laps), np.where(restarts, 0, since)
        laps, since = laps + use + margin, since + use
    excess = np.maximum(laps - demand.limits, 0)
    return np.where(excess > 0, np.maximum(step, to_shed(excess)), 1)
