"""How many rows a collated batch seems to have, by which `gather` notices a dropped sample."""

from collections.abc import Mapping
from typing import Any


def rows_in(batch: Any) -> int:
    while isinstance(batch, Mapping | tuple | list) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if isinstance(batch, list) and not getattr(first, "ndim", 0):
            return len(batch)
        if isinstance(batch, tuple) and isinstance(first, str | int | float):
            return len(batch)
        batch = first
    shape = getattr(batch, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape and isinstance(shape[0], int) else 0
