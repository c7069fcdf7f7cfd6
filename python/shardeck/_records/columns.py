"""A value for each record, from the files beside its shard."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import show
from shardeck._corpus import Contents, selection
from shardeck._files import side_by_side
from shardeck._formats import img2dataset


def column_of(contents: Contents, name: Any) -> NDArray[Any]:
    if not isinstance(name, str):
        raise TypeError(f"name must be a column's name, got {show(name)}")
    if contents.parts[0].format != "tar":
        raise ValueError(
            f"column reads the .parquet files beside tar shards, but {contents} is MDS: read the "
            f"values with Records(..., fields=[{name!r}])"
        )
    places, windows = contents.places(), contents.core.windows()

    def values_in(at: int) -> NDArray[Any]:
        return img2dataset.column(places, contents.parts[at], name)[slice(*windows[at][:2])]

    shards = [at for at, _, _ in contents.stretches()]
    if not shards:
        return np.empty(0)
    values = np.concatenate(side_by_side(values_in, shards, contents.parts.paths[:1]))
    if not contents.selection:
        return values
    numbers = map(contents.numbering(), selection.origins_of(contents.core))
    return np.concatenate([values[:0], *(values[each] for each in numbers)])
