"""The datasets that a stream's indices point into, as far as it has been shown them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardeck._base import checks, mapped


class Part(NamedTuple):
    """A dataset, or only its size, and the indices that the order has for it."""

    name: str
    dataset: Any
    first: int
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self.name, mapped.by_reference(self.dataset), self.first, self.size)

    def check_unchanged(self) -> None:
        if (size := checks.size_of(self.name, self.dataset)) != self.size:
            raise ValueError(
                f"the length of {self.name} has changed from {self.size} to {size}: "
                "build a new sampler"
            )


class Datasets(NamedTuple):
    #: All indices' dataset.
    whole: Part
    #: The datasets of an order's sources.
    parts: Sequence[Part] = ()

    @classmethod
    def of(cls, dataset: Any, size: int, parts: Sequence[Part] = ()) -> "Datasets":
        return cls(Part("dataset", dataset, 0, size), parts)

    def check_unchanged(self) -> None:
        """Raises if the data no longer has the size that the order was built for."""
        self.whole.check_unchanged()

    def check_parts_unchanged(self) -> None:
        """The same for each source. That is too slow for every `len`, so a pass does it."""
        for part in self.parts:
            part.check_unchanged()
