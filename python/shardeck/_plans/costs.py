"""What each sample costs a rank, by which a scheduled run balances its steps."""

from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck._base import Indices, checks
from shardeck._orders import Order
from shardeck._plans.columns import Column

Floats: TypeAlias = NDArray[np.float64]


class Costs(Protocol):
    """Ranks that differ in one cost would read some samples twice, and others never."""

    def of(self, indices: Indices, laps: Indices) -> Floats: ...

    def agreed_on(self, *, thorough: bool) -> str:
        """What ranks compare, besides their data."""


class GivenCosts(Column):
    """A user's array, such as durations."""

    def __init__(self, name: str, values: Any, order: Order) -> None:
        super().__init__(name, checks.vector(name, values, integers=False), order)

    def of(self, indices: Indices, laps: Indices) -> Floats:
        return np.asarray(self.values[indices], np.float64)

    def agreed_on(self, *, thorough: bool) -> str:
        digest = self.thorough_digest() if thorough else self.describe()[f"{self.name}_digest"]
        return f"costs #{digest}"

    def _meaning(self, values: NDArray[Any]) -> Indices:
        return np.array(values, np.float64).view(np.int64)
