"""A mixture's weights over time: those that it is given, and those that its run has followed."""

import math
from collections.abc import Mapping, Sequence
from decimal import Context
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

from shardeck import _core
from shardeck._base import MAX_ORDER_LENGTH, checks, show
from shardeck._orders.sources import label, match

#: (absolute position, a weight for each source), ascending from position 0.
Schedule: TypeAlias = list[tuple[int, list[float]]]
_Value = TypeVar("_Value")
#: A schedule of anything: each value holds from its start, a position or an update, on.
_Phases: TypeAlias = list[tuple[int, _Value]]
_ZEROS_KEPT = 4


def parse(weights: Any, sizes: Sequence[int], names: Sequence[Any] | None) -> Schedule:
    """Checks one set of weights, or a list of (position, weights)."""
    values = weights.values() if isinstance(weights, Mapping) else ()
    if any(isinstance(value, Mapping | list | tuple) for value in values):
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
    return without_repeats(schedule)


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


def without_repeats(schedule: _Phases[_Value]) -> _Phases[_Value]:
    """A new phase restarts the blend, so weights that do not change must not start one."""
    return [phase for at, phase in enumerate(schedule) if not at or phase[1] != schedule[at - 1][1]]


def splice(past: _Phases[_Value], future: _Phases[_Value], cut: int) -> _Phases[_Value]:
    """`past` before `cut`, and `future` from there on."""
    before = [phase for phase in past if phase[0] < cut]
    return without_repeats(before + from_position(future, cut))


def from_position(schedule: _Phases[_Value], cut: int) -> _Phases[_Value]:
    at_cut = [value for start, value in schedule if start <= cut][-1]
    return [(cut, at_cut), *(phase for phase in schedule if phase[0] > cut)]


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


class History(NamedTuple):
    """Every source that a run has had, by id, and the weights that they have had.

    A source's number in the list that a run began with keys its laps and breaks ties between
    weights. So it keeps that number, its *id*, through any remix. New sources take the next ids.
    """

    sizes: list[int]
    names: list[str] | None
    schedule: Schedule

    @classmethod
    def read(cls, sizes: Any, names: Any, weights: Any) -> "History":
        """From the fields of a saved state."""
        sizes = [checks.integer("a source's size", size) for size in sizes]
        is_named = isinstance(names, list) and all(isinstance(name, str) for name in names)
        if names is not None and not (is_named and len(names) == len(set(names)) == len(sizes)):
            raise ValueError(f"names are {show(names)}")
        return cls(sizes, names, parse(weights, sizes, names))

    def ids_of(self, other: "History") -> list[int]:
        """The id of each of `other`'s sources. Those that are new here get the next ones."""
        if self.names is None or other.names is None:
            return list(range(len(other.sizes)))
        ids = {name: at for at, name in enumerate(self.names)}
        return [ids.setdefault(name, len(ids)) for name in other.names]

    def check_reads_only(self, ids: list[int], cut: int) -> None:
        """Raises if any other source has a weight from the absolute position `cut` on."""
        dropped = set(range(len(self.sizes))).difference(ids)
        for _, weights in from_position(self.schedule, cut):
            for source in (source for source in dropped if weights[source]):
                raise ValueError(
                    f"state stands before the remix that dropped {label(self.names, source)}: "
                    "add that source again, and load with remix=True"
                )

    def remixed(self, future: "History", cut: int) -> "History":
        """This before the absolute position `cut`, and then `future`."""
        if (self.names is None) != (future.names is None):
            raise ValueError(
                f"state belongs to another order: its names are {show(self.names)}, but here they "
                f"are {show(future.names)}. A remix cannot give names to sources, or take them away"
            )
        if self.names is None and len(future.sizes) < len(self.sizes):
            raise ValueError(
                f"state belongs to another order: its sizes are {show(self.sizes)}, but here they "
                f"are {show(future.sizes)}. Sources without names can only be appended: to stop "
                "reading one, give it a weight of 0"
            )
        ids, known = self.ids_of(future), len(self.sizes)
        added = [at for at, source in enumerate(ids) if source >= known]
        sizes = self.sizes + [future.sizes[at] for at in added]
        names = self.names and future.names and self.names + [future.names[at] for at in added]
        for at, source in enumerate(ids):
            if sizes[source] != future.sizes[at]:
                raise ValueError(
                    f"state belongs to another order: its sizes[{source}] is {sizes[source]}, but "
                    f"here {label(future.names, at)} has {future.sizes[at]}. A remix cannot "
                    "resize a source: add more data as a new source, or give Sequences after=state"
                )
        ahead = []
        for start, weights in future.schedule:
            by_id = dict(zip(ids, weights, strict=True))
            ahead.append((start, [by_id.get(source, 0.0) for source in range(len(sizes))]))
        zeros = [0.0] * len(added)
        past = [(start, weights + zeros) for start, weights in self.schedule if start < cut]
        return History(sizes, names, splice(past, ahead, cut))


def without_zeros(phases: Schedule) -> list[Any]:
    """Weights that are mostly 0 are saved by id, since each stage adds a phase and some ids."""
    return [
        (start, {source: weight for source, weight in enumerate(weights) if weight})
        if weights.count(0) > max(len(weights) // 2, _ZEROS_KEPT)
        else (start, weights)
        for start, weights in phases
    ]


def _with_zeros(phases: Any, sources: int) -> Any:
    checks.integer("the number of weights", len(phases) * sources, 0, MAX_ORDER_LENGTH // 2)
    listed = []
    for start, weights in phases:
        if isinstance(weights, dict):
            by_id = {int(source): weight for source, weight in weights.items()}
            weights = [by_id.get(source, 0.0) for source in range(sources)]
        listed.append((start, weights))
    return listed


def read_description(saved: dict[str, Any]) -> tuple[History, History, dict[int, Any]]:
    """A description's own arguments, its history, and its sources' orders by id."""
    try:
        history = fresh = History.read(saved["sizes"], saved["names"], saved["weights"])
        if saved["remixed"] is not None or "history" in saved:
            ever = saved.get("history", saved)
            sizes, names = ever["sizes"], ever["names"]
            history = History.read(sizes, names, _with_zeros(saved["remixed"], len(sizes)))
            if history.remixed(fresh, 0).sizes != history.sizes:
                raise ValueError(f"its history, {show(ever)}, leaves out a source")
        orders = saved.get("orders", [None] * len(history.sizes))
        if not isinstance(orders, list) or len(orders) != len(history.sizes):
            raise ValueError(f"orders are {show(orders)}")
        for order in (order for order in orders if not isinstance(order, dict | None)):
            raise ValueError(f"a source's order is {show(order)}")
    except KeyError as error:
        raise ValueError(f"state's order is missing the field {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"state's order is damaged: {error}") from None
    return fresh, history, {at: order for at, order in enumerate(orders) if order is not None}
