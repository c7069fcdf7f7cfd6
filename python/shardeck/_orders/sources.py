"""A mixture's sources: where they lie, their names, and values that are given for each."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import checks, show

#: For `match`: every source must be given a value.
_REQUIRED = object()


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


def label(names: Sequence[Any] | None, source: int) -> str:
    """A source, as messages name it."""
    return f"source {source if names is None else repr(names[source])}"


def labelled(values: Any) -> list[tuple[Any, Any]] | None:
    """A container's (label, value) pairs, unless it has no labels or they only count its rows."""
    if hasattr(values, "coords") and getattr(values, "ndim", 0) == 1:  # xarray
        values = values.to_series()
    if isinstance(values, tuple) and hasattr(values, "_fields"):
        return list(zip(values._fields, values, strict=True))
    if isinstance(values, np.void) and values.dtype.names:
        return list(zip(values.dtype.names, values.tolist(), strict=True))
    if not (hasattr(values, "keys") and hasattr(values, "items")):
        return None
    pairs = list(values.items())
    counts_rows = [key for key, _ in pairs] == list(range(len(pairs)))
    return None if counts_rows and not isinstance(values, Mapping) else pairs


def match(
    name: str, values: Any, labels: Sequence[Any] | None, count: int, default: Any = _REQUIRED
) -> Any:
    """`values` in the order of `count` sources. Ones without labels are returned as they are."""
    if (pairs := labelled(values)) is None:
        return values
    keys, in_order = [key for key, _ in pairs], [value for _, value in pairs]
    if labels is not None and keys == list(labels):
        return in_order
    if isinstance(values, Mapping):
        if labels is None and not all(isinstance(key, int | np.integer) for key in keys):
            raise ValueError(f"{name} have names, {show(keys)}, but the sources have none")
    elif labels is None or set(labels).isdisjoint(keys):
        # Row numbers that a filter has left still stand in the table's order.
        is_rows = all(isinstance(key, int | np.integer) for key in keys)
        if not (is_rows and all(a < b for a, b in pairwise(keys))):
            raise ValueError(
                f"{name} have the labels {show(keys)}, which name no source: pass the sources as "
                "a dict with those names, or the values as a list"
            )
        return in_order
    sources = range(count) if labels is None else labels
    for repeated, times in (*Counter(keys).most_common(1), *Counter(sources).most_common(1)):
        if times > 1:
            raise ValueError(f"{name} cannot be matched: {times} have the label {show(repeated)}")
    given = dict(pairs)
    for missing in (source for source in sources if source not in given and default is _REQUIRED):
        raise ValueError(f"{name} leave out source {missing!r}; they name {show(keys)}")
    for unknown in given.keys() - set(sources):
        raise ValueError(f"{name} name {show(unknown)}, which is not a source")
    return [given.get(source, default) for source in sources]


def parse_limits(max_laps: Any, count: int, names: Sequence[Any] | None) -> dict[int, float]:
    """By the source's number, from one value or one for each source. None is no limit."""
    if max_laps is None:
        return {}
    given = match("max_laps", max_laps, names, count, default=None)
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple):
        given = [given] * count
    if len(given) != count:
        raise ValueError(f"max_laps has {len(given)} entries, for {count} sources")
    limits = {}
    for number, value in enumerate(given):
        if value is None:
            continue
        name = f"max_laps of {label(names, number)}"
        if isinstance(value, bool | str) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number or None, got {show(value)}")
        laps = float(checks.vector(name, [value], integers=False)[0])
        if not laps >= 0:
            raise ValueError(f"{name} must not be negative, got {show(value)}")
        if laps < math.inf:
            limits[number] = laps
    return limits
