"""Assignments that look like a change of a setting, and are not."""

import inspect
from functools import cache

from shardeck._base.checks import warn


def warn_if_ignored(owner: object, name: str) -> None:
    """For an attribute named as an argument of one of our classes. A subclass may keep its own."""
    cls: type = type(owner)
    if cls.__module__.startswith("shardeck.") and name in _arguments_not_kept(cls):
        warn(f"setting {name} has no effect: build a new {cls.__name__}")


@cache
def _arguments_not_kept(cls: type) -> frozenset[str]:
    return frozenset(name for name in inspect.signature(cls).parameters if not hasattr(cls, name))
