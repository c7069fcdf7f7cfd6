"""Noticing the framework that is calling us.

Frameworks offer no way to say "this is already sharded", and tell a sampler neither their topology
nor their progress. These modules look up the call stack for it. They import no framework, and do
nothing unless theirs is loaded.
"""

import sys
from collections.abc import Iterator
from types import FrameType


def callers(*packages: str, depth: int = sys.maxsize) -> Iterator[FrameType]:
    """Among the nearest `depth` frames, those that run code of these packages, innermost first."""
    if not any(package in sys.modules for package in packages):
        return
    prefixes = tuple(f"{package}." for package in packages)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and depth:
        if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
            yield frame
        frame, depth = frame.f_back, depth - 1
