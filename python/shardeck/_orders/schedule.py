"""A mixture's weights over time."""

import math
from collections.abc import Mapping, Sequence
from decimal import Context
from fractions import Fraction
from functools import cache
from typing import Any, TypeAlias

from shardeck import _core
from shardeck._base import checks, show
from shardeck._orders.source_names import label, match

#: (absolute position, a weight for each source), ascending from position 0.
Schedule: TypeAlias = list[tuple[int, list[float]]]


def parse(weights: Any, sizes: Sequence[int], names: Sequence[Any] | None) -> Schedule:
    """Checks one set of weights, or a list of (position, weights)."""
    if isinstance(weights, Mapping) and any(map(_is_several, weights.values())):
        raise TypeError(
            f"a schedule must be a list of (position, weights), got {show(weights)}: "
            "pass sorted(weights.items())"
        )
    if not (isinstance(weights, list | tuple) and weights and isinstance(weights[0], list | tuple)):
        return [(0, _parse_phase("weights", weights, sizes, names))]
    schedule: Schedule = []
    for at, phase in enumerate(weights):
        if not isinstance(phase, list | tuple) or len(phase) != 2:
            raise ValueError(f"schedule entry {at} must be (position, weights), got {show(phase)}")
        start = checks.integer(f"schedule entry {at}'s position", phase[0])
        if not schedule and start != 0:
            raise ValueError(f"a schedule must start at position 0, but entry 0 is at {start}")
        if schedule and start <= schedule[-1][0]:
            raise ValueError(
                f"a schedule must be sorted by position, but entry {at} at {start} "
                f"follows {schedule[-1][0]}"
            )
        name = f"schedule entry {at}'s weights"
        schedule.append((start, _parse_phase(name, phase[1], sizes, names)))
    return _without_repeats(schedule)


def _is_several(weights: object) -> bool:
    return isinstance(weights, Mapping | list | tuple)


def _parse_phase(
    name: str, weights: Any, sizes: Sequence[int], names: Sequence[Any] | None
) -> list[float]:
    weights = match(name, weights, names, len(sizes))
    values: list[float] = checks.vector(name, weights, integers=False).astype(float).tolist()
    if len(values) != len(sizes):
        raise ValueError(f"{name} have {len(values)} entries, for {len(sizes)} sources")
    for source, (weight, size) in enumerate(zip(values, sizes, strict=True)):
        if not 0 <= weight < math.inf:
            raise ValueError(
                f"{name} must be finite and not negative, but {label(names, source)} has {weight}"
            )
        if weight and not size:
            raise ValueError(f"{label(names, source)} is empty, but {name} give it {weight}")
    if not any(values):
        raise ValueError(f"{name} are all zero: {show(values)}")
    return values


def _without_repeats(schedule: Schedule) -> Schedule:
    """A new phase restarts the blend, so weights that do not change must not start one."""
    return [phase for at, phase in enumerate(schedule) if not at or phase[1] != schedule[at - 1][1]]


def splice(past: Schedule, future: Schedule, cut: int) -> Schedule:
    """`past` before the absolute position `cut`, then `future`, which may have more sources."""
    appended = [0.0] * (len(future[0][1]) - len(past[0][1]))
    before = [(start, weights + appended) for start, weights in past if start < cut]
    return _without_repeats([*before, *from_position(future, cut)])


def from_position(schedule: Schedule, cut: int) -> Schedule:
    at_cut = [weights for start, weights in schedule if start <= cut][-1]
    return [(cut, at_cut), *((start, weights) for start, weights in schedule if start > cut)]


def mean_shares(schedule: Schedule, end: int) -> list[float]:
    """Each source's intended share of the positions before `end`."""
    shares = [0.0] * len(schedule[0][1])
    stops = [start for start, _ in schedule[1:]] + [end]
    for (start, weights), stop in zip(schedule, stops, strict=True):
        largest = max(weights)  # dividing by it first keeps the sum finite
        span = max(min(stop, end) - start, 0) / end
        scale = span / math.fsum(weight / largest for weight in weights)
        shares = [s + weight / largest * scale for s, weight in zip(shares, weights, strict=True)]
    return shares


def from_sizes(sizes: Sequence[int], temperature: Any) -> list[float]:
    """size ** (1 / temperature), normalised."""
    (heat,) = checks.vector("temperature", [temperature], integers=False).astype(float).tolist()
    if not heat > 0:
        raise ValueError(f"temperature must be positive, got {heat}")
    if not any(sizes):
        raise ValueError(f"sources are all empty: {show(sizes)}")
    # Decimal, because the last bit of a float power differs between platforms, and would reach
    # the order.
    context, largest = Context(prec=20), max(sizes)
    exponent = context.divide(1, context.create_decimal(heat))

    @cache
    def raised(size: int) -> float:
        return float(context.power(context.divide(size, largest), exponent))

    # The core finds nearly all of the same floats 200 times faster.
    quick = _core.relative_powers(sizes, min(int(Fraction(exponent) * 2**96), 2**127))
    powers = [
        raised(size) if power is None else power for size, power in zip(sizes, quick, strict=True)
    ]
    total = math.fsum(powers)
    return [power / total for power in powers]
