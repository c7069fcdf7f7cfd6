"""How often a mixture may read each source."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from shardeck._base import checks, show
from shardeck._orders.rests import Rest
from shardeck._orders.source_names import label, match


class Limit(NamedTuple):
    laps: float
    #: The positions in a lap of the source.
    size: int

    def draws(self, rest: Rest | None) -> int:
        laps = Fraction(repr(self.laps))  # through its digits, so that 0.3 of 10 samples is 3
        return int(laps * self.size) if rest is None else rest.draws_within(laps)


def parse_limits(
    max_laps: Any, sizes: Sequence[int], names: Sequence[Any] | None
) -> dict[int, Limit]:
    """By the source's number, from one value or one for each source. None is no limit."""
    if max_laps is None:
        return {}
    given = match("max_laps", max_laps, names, len(sizes), default=None)
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple):
        given = [given] * len(sizes)
    if len(given) != len(sizes):
        raise ValueError(f"max_laps has {len(given)} entries, for {len(sizes)} sources")
    limits = {}
    for number, (value, size) in enumerate(zip(given, sizes, strict=True)):
        if value is None:
            continue
        name = f"max_laps of {label(names, number)}"
        if isinstance(value, bool | str) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number or None, got {show(value)}")
        laps = float(checks.vector(name, [value], integers=False)[0])
        if not laps >= 0:
            raise ValueError(f"{name} must not be negative, got {show(value)}")
        if laps < math.inf:
            limits[number] = Limit(laps, size)
    return limits
