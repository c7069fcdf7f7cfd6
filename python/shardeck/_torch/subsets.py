"""torch's `Subset`, made to hand the lap on to the `Sequences` inside it."""

from typing import Any

from torch.utils.data import Subset

from shardeck._base.draws import Draw
from shardeck._run.wrappers import pass_laps_through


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
        row = int(self.indices[index])
        # A ConcatDataset would add its length to a negative row, and so lose the lap.
        size = len(self.dataset) if row < 0 else 0  # type: ignore[arg-type]
        return Draw(row + size if row >= -size else row, index.lap)


@pass_laps_through.register(Subset)
def _(subset: Subset[Any]) -> None:
    # In place, since the loader may be torch's, and the Subset may lie deep in other wrappers.
    if type(subset) is Subset:
        subset.__class__ = LapSubset
