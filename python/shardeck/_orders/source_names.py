"""Naming a mixture's sources, and matching values to them by name or by a container's labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shardeck._base import show

#: For `match`: every source must be given a value.
_REQUIRED = object()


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
