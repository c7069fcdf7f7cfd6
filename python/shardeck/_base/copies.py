"""Copies of an object: with changes, in a pickle, and in the workers that a process starts."""

from functools import cache, cached_property
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any, TypeVar

_Any = TypeVar("_Any")
# Never freed: a child may outlive its parent's use, and would write into another array.
_ARRAYS: list[Any] = []


def changed(original: _Any, /, **changes: Any) -> _Any:
    """A shallow copy. It goes past `__setattr__` and `__getstate__`."""
    copy = object.__new__(type(original))
    vars(copy).update(without_caches(original), **changes)
    return copy


def without_caches(owner: object) -> dict[str, Any]:
    """Its attributes, less those that are rebuilt on demand."""
    caches = _caches_of(type(owner))  # type: ignore[arg-type]
    return {name: value for name, value in vars(owner).items() if name not in caches}


@cache
def _caches_of(cls: type) -> set[str]:
    # `_latest` is what an order or a batching has built for one epoch.
    return {"_latest", *(n for n in dir(cls) if type(getattr(cls, n, None)) is cached_property)}


def shared_words(count: int) -> Any:
    """Zeros of 64 bits. They can be pickled only while a worker is being started."""
    _ARRAYS.append(words := RawArray("Q", count))
    return words


def is_starting_a_worker() -> bool:
    return get_spawning_popen() is not None
