"""What attention costs in each row, if it keeps to the row's documents."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from shardeck import _core
from shardeck._base import Indices, without_caches
from shardeck._corpus.contents import Contents
from shardeck._corpus.cutting import Cutting, Isolation


def why_not_balanced(contents: Contents, isolation: Isolation) -> str | None:
    """Why the documents' lengths in the index do not tell what its rows cost."""
    if not contents.indexed:
        return "has no document index: make one with `shardeck index`"
    if not isolation:
        return (
            "does not keep its documents apart, so all its rows cost the same: let attention keep "
            "to each document, or leave balance out"
        )
    return None


class AttentionCosts:
    """Of sequences that lie end to end. It reads their indexes, and no token."""

    agreed_on = "by attention"

    def __init__(self, parts: Sequence[Cutting]) -> None:
        self._parts, self._table = parts, _core.SourceTable(list(map(len, parts)))

    __getstate__ = without_caches

    @cached_property
    def _costs(self) -> _core.AttentionCosts:
        return _core.AttentionCosts([part.core for part in self._parts])

    def of(self, indices: Indices, laps: Indices) -> Any:
        return self._costs.of(self._table.route(indices, laps))
