"""Looking up the call stack, and naming the frameworks that are found there."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from shardeck._run import Site

#: How far up a framework's direct call can be: a few subclasses' overrides may lie between.
NEAR = 5
# torch's loaders reach a sampler by other lines in their first pass than in later ones.
_LIBRARIES = ("shardeck.", "torch.", "torchdata.")


def callers(*packages: str, depth: int = sys.maxsize) -> Iterator[FrameType]:
    """The frames that run code of these packages, innermost first.

    Only the nearest `depth` frames are searched, not counting shardeck's own.
    """
    if sys.modules.keys().isdisjoint(packages):
        return
    prefixes = tuple([f"{package}." for package in packages])
    frame = inspect.currentframe()
    while frame is not None and depth:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(prefixes):
            yield frame
        frame, depth = frame.f_back, depth - (not module.startswith("shardeck."))


def caller(function: str, *packages: str, depth: int = sys.maxsize) -> FrameType | None:
    """The innermost of those frames that runs a function of this name."""
    return next((f for f in callers(*packages, depth=depth) if f.f_code.co_name == function), None)


def calling_instance(cls: type) -> Any:
    """The `self` of the innermost method that runs on an instance of this class, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(found := frame.f_locals.get("self"), cls):
            return found
        frame = frame.f_back
    return None


def call_site() -> Site:
    lines, frame = [], inspect.currentframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
            lines.append((frame.f_code.co_filename.rpartition("/")[2], frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


def version_of(package: str) -> str:
    """As in "lightning 2.6.0"."""
    root = package.partition(".")[0]
    return f"{root} {getattr(sys.modules[root], '__version__', 'of unknown version')}"
