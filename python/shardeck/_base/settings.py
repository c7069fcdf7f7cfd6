"""Assignments that look like a change of a setting, and are not."""

import inspect
from functools import cache

from shardeck._base.checks import show


def refuse_if_ignored(owner: object, name: str, value: object) -> None:
    """For an attribute named as an argument of one of our classes. A subclass may keep its own."""
    cls: type = type(owner)
    if cls.__module__.startswith("shardeck.") and name in _arguments_not_kept(cls):
        raise AttributeError(
            f"setting {name} to {show(value)} would have no effect: build a new {cls.__name__}"
        )


@cache
def _arguments_not_kept(cls: type) -> frozenset[str]:
    names = inspect.signature(cls).parameters
    return frozenset(name for name in names if not isinstance(getattr(cls, name, None), property))
