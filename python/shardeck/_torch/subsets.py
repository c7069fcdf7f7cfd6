"""torch's `Subset`, made to hand the lap on to the `Sequences` inside it."""

from functools import cached_property
from typing import Any

from torch.utils.data import Subset

from shardeck._base.checks import warn
from shardeck._base.draws import Draw
from shardeck._run.wrappers import Search, pass_laps_through


class LapSubset(Subset[Any]):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            return self.dataset[list(map(self._row, index))]
        return self.dataset[self._row(index)]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        rows = list(map(self._row, indices))
        fetch = getattr(self.dataset, "__getitems__", None)
        return fetch(rows) if callable(fetch) else [self.dataset[row] for row in rows]

    def _row(self, index: int) -> int:
        if not isinstance(index, Draw):
            return self.indices[index]
        if index.lap and self._reads_what_it_left_out:
            warn(
                "a Subset holds out the numbers of sequences, and from the second lap on other "
                "tokens have those numbers, so held-out tokens are now trained on: divide the "
                "corpus with its split(), or give Sequences shuffle=False"
            )
        row = int(self.indices[index])
        # A ConcatDataset would add its length to a negative row, and so lose the lap.
        size = len(self.dataset) if row < 0 else 0  # type: ignore[arg-type]
        return Draw(row + size if row >= -size else row, index.lap)

    @cached_property
    def _reads_what_it_left_out(self) -> bool:
        is_part = len(self.indices) < len(self.dataset)  # type: ignore[arg-type]
        return is_part and any(tokens.shuffle for _, tokens in Search().inside(self.dataset))


@pass_laps_through.register(Subset)
def _(subset: Subset[Any]) -> None:
    # In place, since the loader may be torch's, and the Subset may lie deep in other wrappers.
    if type(subset) is Subset:
        subset.__class__ = LapSubset
