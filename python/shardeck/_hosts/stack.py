"""Looking up the call stack."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType

#: How far up a framework's direct call can be: a few subclasses' overrides may lie between.
NEAR = 5


def callers(*packages: str, depth: int = sys.maxsize) -> Iterator[FrameType]:
    """The frames that run code of these packages, innermost first.

    Only the nearest `depth` frames are searched, not counting shardeck's own.
    """
    if not any(package in sys.modules for package in packages):
        return
    prefixes = tuple(f"{package}." for package in packages)
    frame = inspect.currentframe()
    while frame is not None and depth:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(prefixes):
            yield frame
        frame, depth = frame.f_back, depth - (not module.startswith("shardeck."))
