"""The datasets that a run's indices point into, as far as it has been shown them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardeck._base import checks, mapped


class DatasetRange(NamedTuple):
    """A dataset, or only its size, and the indices that the order has for it."""

    name: str
    dataset: Any
    first: int
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetRange, (self.name, mapped.by_reference(self.dataset), self.first, self.size)

    def check_unchanged(self) -> None:
        """Raises if the data no longer has the size that the order was built for."""
        if (size := checks.size_of(self.name, self.dataset)) != self.size:
            raise ValueError(
                f"the length of {self.name} has changed from {self.size} to {size}: "
                "build a new sampler"
            )


class Datasets(NamedTuple):
    whole: DatasetRange
    of_sources: Sequence[DatasetRange]

    def check_sources_unchanged(self) -> None:
        """This is too slow for every `len`, so only a pass does it."""
        for each in self.of_sources:
            each.check_unchanged()
