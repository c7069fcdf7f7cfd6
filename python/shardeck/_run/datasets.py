"""The datasets that a run's indices point into, and the checks that they fit its order."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardeck._base import checks, mapped, show
from shardeck._sources import Child, Source, source_of

_ADVICE = "build the loader on the sampler's concat()"


class DatasetRange(NamedTuple):
    """A dataset, or only its size, and the indices that the order has for it."""

    name: str
    dataset: Any
    first: int
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetRange, (self.name, mapped.by_reference(self.dataset), self.first, self.size)

    def check_unchanged(self) -> None:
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

    def check_in_order(self, dataset: Any, expected: list[int]) -> None:
        """Raises if a concatenation has sources of these sizes in another order."""
        parts = list(_parts_of(whole := source_of(dataset)))
        firsts: dict[int, set[int]] = {}
        for part in parts:
            firsts.setdefault(_id_of(part.source), set()).add(part.first)
        for name, own, first, size in self.of_sources:
            if size and first not in (found := firsts.get(_id_of(source_of(own)), {first})):
                raise ValueError(
                    f"{name} starts at index {first} in the sampler, but at {min(found)} in the "
                    f"ConcatDataset: {_ADVICE}"
                )
        expected = list(filter(None, expected))
        innermost = (part for part in parts if not any(_parts_of(part.source)))
        for level in (whole.children(), innermost) if parts else ():
            if (sizes := [size for part in level if (size := len(part.source))]) == expected:
                return
            if sorted(sizes) == sorted(expected):
                raise ValueError(
                    f"the ConcatDataset's parts have the sizes {show(sizes)}, but the sampler's "
                    f"sources are in another order, {show(expected)}: {_ADVICE}"
                )


def _parts_of(source: Source, first: int = 0) -> Iterator[Child]:
    """Those that lie end to end in it, at every depth."""
    for child in source.children():
        if not child.is_wrapped:
            yield child._replace(first=first + child.first)
            yield from _parts_of(child.source, first + child.first)


def _id_of(source: Source) -> int:
    return id(getattr(source, "dataset", source))  # A dataset may have several adapters.
