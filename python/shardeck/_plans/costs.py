"""What each sample costs a rank, by which a scheduled run balances its steps."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck._base import Indices, checks, mapped
from shardeck._orders import Order
from shardeck._plans.columns import Column

Floats: TypeAlias = NDArray[np.float64]


class Costs(Protocol):
    """Ranks that differ in one cost would read some samples twice, and others never."""

    def of(self, indices: Indices, laps: Indices) -> Floats: ...

    @property
    def agreed_on(self) -> str:
        """What ranks compare, besides their data."""


class GivenCosts(Column):
    """A user's array, such as durations. It is copied, unless it is a file that is only read."""

    def __init__(self, name: str, values: Any, order: Order) -> None:
        if isinstance(values, Mapping):
            raise TypeError(
                f"{name} must be one array, got a dict: concatenate the sources' costs, in the "
                "order of the mixture's names"
            )
        values = checks.vector(name, values, integers=False)
        self._is_file = mapped.is_mapped(values) and not values.flags.writeable
        super().__init__(
            name, values if self._is_file else checks.copied(values, values.dtype), order
        )

    def of(self, indices: Indices, laps: Indices) -> Floats:
        return np.asarray(self.values[indices], np.float64)

    @cached_property
    def agreed_on(self) -> str:
        """A file may be too long to read whole on every rank."""
        return f"costs #{self.thorough_digest(is_whole=not self._is_file)}"

    def _meaning(self, values: NDArray[Any]) -> Indices:
        return np.array(values, np.float64).view(np.int64)
