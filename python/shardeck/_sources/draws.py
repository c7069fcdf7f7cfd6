"""What a source is asked for: indices, each with the lap in which it was drawn.

`dataset.set_epoch` cannot carry the lap: it misses persistent workers, and one batch of a mixture
holds several laps. So the lap travels with the index.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import Indices, checks

_INDEX = np.dtype(np.int64)


class Draw(int):
    """An index with its lap, as a user's dataset or another make of loader carries it."""

    lap: int

    def __new__(cls, index: int, lap: int) -> "Draw":
        draw = super().__new__(cls, index)
        draw.lap = lap
        return draw

    def __sub__(self, start: int) -> "Draw":
        # This is how a ConcatDataset turns an index into a row of one of its parts.
        row = super().__sub__(start)
        return row if row is NotImplemented else type(self)(row, self.lap)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (int(self), self.lap)


class Moved(Draw):
    """One that a wrapper has computed, so that saved state cannot tell which items were read."""


def lap_of(index: object) -> int:
    return index.lap if isinstance(index, Draw) else 0


def with_lap(row: int, of: int) -> int:
    """`row` as an index that reads `Sequences` in the lap in which the index `of` was drawn.

    It is for a dataset that wraps `Sequences` and computes an index of its own. If `of` is a plain
    int, the lap is 0.
    """
    is_same = checks.whole("of", of) == (row := checks.whole("row", row)) and type(of) is Draw
    return of if is_same else Moved(row, lap_of(of))


class Draws:
    """One batch. It has no laps if no source needs them, and then all are 0."""

    #: Under `seed_samples`: one for each draw, and one for their collation.
    seeds: list[int] | None = None
    collation_seed = 0
    #: Where its reads are counted.
    counts: _core.ReadCounts | None = None
    #: If the indices came through other code than ours: whether each was Draw, Moved or int.
    kinds: Sequence[type] = ()
    #: Whether it is one `dataset[index]`.
    is_alone = False
    _table: _core.SourceTable | None = None
    _shares: list[tuple[int, list[int], "Draws"]]

    def __init__(self, indices: Indices, laps: Indices | None = None) -> None:
        self.indices, self.laps = indices, laps

    @classmethod
    def of(cls, indices: Sequence[int], size: int) -> "Draws":
        rows = [checks.subscript("index", index, size) for index in indices]
        draws = cls(np.fromiter(rows, _INDEX, len(rows)))
        draws.kinds = [type(index) if isinstance(index, Draw) else int for index in indices]
        if draws.kinds.count(int) < len(rows):
            draws.laps = np.fromiter(map(lap_of, indices), np.uint64).view(np.int64)
        return draws

    def as_list(self) -> list[int]:
        indices: list[int] = self.indices.tolist()
        if self.laps is None:
            return indices
        drawn = zip(self.kinds or repeat(Draw), indices, self.laps.tolist(), strict=False)
        return [index if kind is int else kind(index, lap) for kind, index, lap in drawn]

    def only(self, slot: int, index: int | None = None) -> "Draws":
        """One of them, perhaps with another index."""
        own = slice(slot, slot + 1)
        indices = self.indices[own] if index is None else np.array([index], _INDEX)
        draw = Draws(indices, None if self.laps is None else self.laps[own])
        draw.counts, draw.kinds, draw.is_alone = self.counts, self.kinds[own], self.is_alone
        draw.seeds = self.seeds and self.seeds[own]
        return draw

    def is_same(self, other: "Draws") -> bool:
        fields = ("indices", "laps", "seeds")
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in fields)

    def routed(self, table: _core.SourceTable) -> _core.Routed:
        """Each index's source and its row there. Reading ahead finds them, and a fetch has them."""
        if self._table is not table:
            self._routed = table.route(self.indices, self.laps)
            self._table, self._shares = table, []
        return self._routed

    def shares(self, table: _core.SourceTable) -> list[tuple[int, list[int], "Draws"]]:
        """Each source's number, its slots in the batch, and its own draws."""
        routed = self.routed(table)
        for number, slots, rows, laps in () if self._shares else routed.shares():
            own = Draws(rows, None if self.laps is None else laps)
            own.counts, own.is_alone = self.counts, self.is_alone
            own.kinds = self.kinds and [self.kinds[slot] for slot in slots]
            own.seeds = self.seeds and [self.seeds[slot] for slot in slots]
            self._shares.append((number, slots, own))
        return self._shares
