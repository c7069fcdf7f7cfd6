"""Which of a rank's rows stand for which samples of its pass."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardeck._base import Indices, checks
from shardeck._run import Pass
from shardeck._torch.collectives import columns
from shardeck._torch.collectives.columns import Column

NAME_THE_ROWS = "If samples were dropped or reordered, pass each row's sample as indices="
_NONE = np.empty(0, np.int64)
_PIECE = 2**16


class Share:
    """One rank's results, without their padding."""

    def __init__(self, pass_: Pass, values: Any, indices: Any) -> None:
        self._plan = pass_.plan
        #: The pass's real rows, which `indices` may make more than `count`.
        self.real = 0
        #: If the padding seems left out: the samples of the last real row and of the last padding.
        self.doubt: tuple[int, int] | None = None
        self._padding: list[Indices] = []
        self._rows, self._last_real, self._last_padding = 0, 0, 0
        self._count_rows()
        found = dict(columns.find_columns(values))
        #: Which of the pass's real rows are there, unless all must be.
        self._is_present: NDArray[np.bool_] | None = None
        if indices is None:
            self.count = self.real
            self.columns = {
                name: self._by_count(name, column, pass_) for name, column in found.items()
            }
        else:
            rows = self._match(indices, found)
            self._is_present = rows >= 0
            rows = rows[self._is_present].astype(np.int64)
            self.count = len(rows)
            self.columns = {name: columns.take(column, rows) for name, column in found.items()}
        if self.count and not found:
            raise ValueError(f"values holds nothing, but this rank's pass had {self.real} samples")

    def _count_rows(self) -> None:
        for _, indices, padding in self._plan.row_runs():
            self.real += len(indices)
            self._rows += len(indices) + len(padding)
            if len(indices):
                self._last_real = int(indices[-1])
            if len(padding):
                self._last_padding = int(padding[-1])
                self._padding.append(np.arange(self._rows - len(padding), self._rows))

    def _by_count(self, name: str, column: Column, pass_: Pass) -> Column:
        real, rows = self.real, self._rows
        if len(column) == real == rows:
            return column
        if len(column) == rows:
            if self._padding[0][0] == real:  # a view will do
                return column[:real]
            return columns.take(column, np.delete(np.arange(rows), np.concatenate(self._padding)))
        if len(column) != real:
            padded = f", or {rows} with padding" if rows > real else ""
            raise ValueError(
                f"{name} has {len(column)} rows, but this rank's pass had {real} samples{padded}. "
                + NAME_THE_ROWS
            )
        # A collation may also pack a batch into one row, or put time first.
        most, size = pass_.most_collated, self._plan.batching.batch_size
        counts_samples = most > 1 if size is None else most == size
        if real and pass_.collated == real and counts_samples:
            raise ValueError(
                f"the loader's batches held {real} rows of the {rows} that it asked for, so a lost "
                f"row cannot be told from padding that was left out. {NAME_THE_ROWS}"
            )
        self.doubt = (self._last_real, self._last_padding) if real else None
        return column

    def _match(self, indices: Any, found: dict[str, Column]) -> NDArray[Any]:
        """For each real row of the pass, the row of the values that names it, or -1."""
        indices = indices.cpu() if isinstance(indices, torch.Tensor) else indices
        named = checks.vector("indices", indices, integers=True).astype(np.int64, copy=False)
        for name, column in found.items():
            if len(column) != len(named):
                raise ValueError(f"{name} has {len(column)} rows, but indices has {len(named)}")
        dealt, filled = np.empty(self.real, np.int64), 0
        for run in self.runs("indices"):
            dealt[filled : filled + len(run)] = run
            filled += len(run)
        row_at, spare = _pair(dealt, named)
        padding = np.concatenate([_NONE, *(run.padding for run in self._plan.row_runs())])
        for stray, count in zip(*np.unique(spare, return_counts=True), strict=True):
            if count > np.count_nonzero(padding == stray):
                often = " that often" if stray in dealt or stray in padding else ""
                raise ValueError(f"indices names sample {stray}, not in this rank's pass{often}")
        return row_at

    def runs(self, field: str) -> Iterator[Indices]:
        """A field of the pass's `Rows`, in runs, for the rows of `columns`."""
        first = 0
        for rows in self._plan.row_runs():
            run = getattr(rows, field)
            yield run if self._is_present is None else run[self._is_present[first:][: len(run)]]
            first += len(run)


def _pair(dealt: Indices, named: Indices) -> tuple[NDArray[Any], Indices]:
    """Each dealt sample's row in `named`, or -1; and the samples left over. It sorts `dealt`."""
    # Narrow numbers and short pieces, since results may take only a few bytes a row.
    narrow = np.min_scalar_type(-1 - max(len(dealt), len(named)))
    slots, rows = (np.argsort(each, kind="stable").astype(narrow) for each in (dealt, named))
    dealt.sort()
    row_at, spare = np.full(len(dealt), -1, narrow), [_NONE]
    latest, its_rows = -1, 0
    for first in range(0, len(named), _PIECE):
        own = rows[first : first + _PIECE]
        samples = named[own]
        # A sample's k-th row is its k-th draw.
        earlier = np.arange(len(own)) - np.searchsorted(samples, samples)
        earlier[samples == latest] += its_rows
        latest, its_rows = samples[-1], earlier[-1] + 1
        at = np.searchsorted(dealt, samples) + earlier
        is_real = at < np.searchsorted(dealt, samples, "right")
        row_at[slots[at[is_real]]] = own[is_real]
        spare.append(samples[~is_real])
    return row_at, np.concatenate(spare)
