"""Where a mixture's sources lie in its dataset."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from shardeck import _core


@dataclass(frozen=True)
class Sources:
    sizes: list[int]
    names: list[str] | None

    @cached_property
    def table(self) -> _core.SourceTable:
        """The one look-up from an index to its source's number and its row there."""
        return _core.SourceTable(self.sizes)

    def name(self, number: int) -> str:
        return str(number) if self.names is None else self.names[number]

    def source_of(self, index: int) -> tuple[str, int]:
        number, row = self.table.locate(index)
        return self.name(number), row

    def ranges(self) -> dict[str, range]:
        """Each source's indices, by name."""
        return {self.name(at): range(*ends) for at, ends in enumerate(pairwise(self.table.starts))}
