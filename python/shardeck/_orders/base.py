"""What every order provides to passes, samplers and saved state."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks, codec
from shardeck._base.checks import show
from shardeck._base.codec import Place

_Self = TypeVar("_Self", bound="Described")


class Described(ABC):
    """Parameters that never change, which saved state can recognise."""

    #: Attributes that are rebuilt on demand, and so are neither pickled nor copied.
    _caches: tuple[str, ...] = ("json", "_latest")

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that decides the values, as JSON data. It is part of the state format."""

    @cached_property
    def json(self) -> str:
        return codec.to_json(self.describe())

    def replace(self: _Self, **changes: Any) -> _Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._caches}

    def check_same(self, saved: dict[str, Any], but: Collection[str] = (), hint: str = "") -> None:
        """Raises for the first field, other than those in `but`, in which `saved` differs."""
        own = self.describe()
        for field in {**own, **saved}:
            if field not in saved:
                raise ValueError(f"state's order is missing the field {field!r}")
            if field not in own:
                raise ValueError(f"state's order has the unknown field {show(field)}")
            if field not in but and saved[field] != own[field]:
                name, theirs, ours = _first_difference(field, saved[field], own[field])
                raise ValueError(
                    f"state belongs to another order: its {name} is {show(theirs)}, "
                    f"but here it is {show(ours)}{hint}"
                )


def _first_difference(name: str, theirs: Any, ours: Any) -> tuple[str, Any, Any]:
    """Looks inside lists, whose brief forms could otherwise print alike."""
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for at, (their_item, our_item) in enumerate(zip(theirs, ours, strict=True)):
            if their_item != our_item:
                return _first_difference(f"{name}[{at}]", their_item, our_item)
    return name, theirs, ours


class Order(Described):
    """A family of orders of samples, one for each epoch."""

    shuffled = True
    #: Whether an epoch is every index once.
    covers_dataset = True
    #: Whether ranks must take turns within a step, instead of a run each.
    by_turns = False
    _latest: tuple[int, _core.Order] | None = None

    def __init__(self, size: int, dataset_size: int, seed: int) -> None:
        self.size = size
        self.dataset_size = dataset_size
        self.seed = checks.seed(seed)

    @property
    def seed_bits(self) -> int:
        return self.seed % 2**64

    @abstractmethod
    def _build(self, epoch: int) -> _core.Order: ...

    def at(self, epoch: int) -> _core.Order:
        latest = self._latest
        if latest is None or latest[0] != epoch:
            latest = self._latest = (epoch, self._build(epoch))
        return latest[1]

    def check_epoch(self, epoch: Any) -> int:
        return checks.integer("epoch", epoch)

    def restore(self, saved: dict[str, Any], place: Place, remix: bool) -> tuple["Order", Place]:
        """The order and place with which to continue a saved run. `self` is left as it is."""
        order = self.continuing(saved, place.epoch, min(place.position, self.size), remix)
        if place.bookmark is not None:
            raise ValueError("state's order has a bookmark, which only token batches use")
        checks.integer("state's position", place.position, 0, self.size)
        return order, place._replace(finished=0 < place.position == self.size)

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> "Order":
        """The order that carries on the saved one from a position."""
        if remix:
            raise ValueError("remix=True is only for a MixtureSampler")
        self.check_same(saved)
        return self


def digest(numbers: NDArray[Any]) -> str:
    """A fingerprint of 64-bit numbers."""
    return f"{_core.digest(numbers.view(np.uint64)):016x}"
