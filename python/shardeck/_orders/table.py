"""What an order makes of an array that it reads whole."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks, mapped
from shardeck._orders.base import digest

_Made = TypeVar("_Made")


class Table(Generic[_Made]):
    """If the array is a memory map, this pickles as its file, and is made again from that."""

    def __init__(
        self,
        name: str,
        given: NDArray[Any],
        dtype: type[np.generic],
        make: Callable[[NDArray[Any]], _Made],
    ) -> None:
        """`make` must pickle. It may be given the caller's own array, which it must not keep."""
        values = checks.native(given, dtype)
        self.made, self.digest = make(values), digest(values)
        self._recipe = (name, given, dtype, make) if mapped.is_mapped(given) else None

    def __getstate__(self) -> dict[str, Any]:
        if self._recipe is not None:
            _, given, dtype, _ = self._recipe
            if digest(checks.native(given, dtype)) == self.digest:
                return {"_recipe": self._recipe, "digest": self.digest}
        return vars(self) | {"_recipe": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        recipe = state["_recipe"]
        vars(self).update(state if recipe is None else vars(Table(*recipe)))
        if self.digest != state["digest"]:
            raise ValueError(f"{recipe[0]} has changed in its file since this sampler was pickled")


def own_copy(values: NDArray[Any]) -> NDArray[Any]:
    """For an array that each epoch reads again, while the caller may change theirs."""
    return checks.copied(values, values.dtype.type)
