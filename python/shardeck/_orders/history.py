"""What a mixture has followed so far, and how a remix carries that on.

A source's number in the list that a run began with keys its laps and breaks ties between weights.
So it keeps that number, its *id*, whatever a remix does to the list. New sources take the next ids.
"""

from typing import Any, NamedTuple

from shardeck._base import MAX_ORDER_LENGTH, checks, show
from shardeck._orders import schedule
from shardeck._orders.schedule import Schedule
from shardeck._orders.source_names import label

_ZEROS_KEPT = 4


class History(NamedTuple):
    """Every source that a run has had, by id, and the weights that they have had."""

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
        return cls(sizes, names, schedule.parse(weights, sizes, names))

    def ids_of(self, other: "History") -> list[int]:
        """The id of each of `other`'s sources. Those that are new here get the next ones."""
        if self.names is None or other.names is None:
            return list(range(len(other.sizes)))
        ids = {name: at for at, name in enumerate(self.names)}
        return [ids.setdefault(name, len(ids)) for name in other.names]

    def check_reads_only(self, ids: list[int], cut: int) -> None:
        """Raises if any other source has a weight from the absolute position `cut` on."""
        dropped = set(range(len(self.sizes))).difference(ids)
        for _, weights in schedule.from_position(self.schedule, cut):
            for source in (source for source in dropped if weights[source]):
                raise ValueError(
                    f"state stands before the remix that dropped {label(self.names, source)}: "
                    "add that source again, and load with remix=True"
                )

    def remixed(self, future: "History", cut: int) -> "History":
        """This before the absolute position `cut`, and then `future`."""
        _check_can_follow(self, future)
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
        return History(sizes, names, schedule.splice(self.schedule, ahead, cut))


def _check_can_follow(past: History, future: History) -> None:
    if (past.names is None) != (future.names is None):
        raise ValueError(
            f"state belongs to another order: its names are {show(past.names)}, but here they are "
            f"{show(future.names)}. A remix cannot give names to sources, or take them away"
        )
    if past.names is None and len(future.sizes) < len(past.sizes):
        raise ValueError(
            f"state belongs to another order: its sizes are {show(past.sizes)}, but here they are "
            f"{show(future.sizes)}. Sources without names can only be appended: to stop reading "
            "one, give it a weight of 0"
        )


def without_zeros(phases: Schedule) -> list[Any]:
    """Weights that are mostly 0 are saved by id, since each stage adds a phase and some ids."""
    return [
        (start, {source: weight for source, weight in enumerate(weights) if weight})
        if weights.count(0) > max(len(weights) // 2, _ZEROS_KEPT)
        else (start, weights)
        for start, weights in phases
    ]


def _with_zeros(phases: Any, sources: int) -> Any:
    def listed(weights: Any) -> Any:
        if not isinstance(weights, dict):
            return weights
        by_id = {int(source): weight for source, weight in weights.items()}
        return [by_id.get(source, 0.0) for source in range(sources)]

    checks.integer("the number of weights", len(phases) * sources, 0, MAX_ORDER_LENGTH // 2)
    return [(start, listed(weights)) for start, weights in phases]


def read_description(saved: dict[str, Any]) -> tuple[History, History, dict[int, Any]]:
    """A description's own arguments, its history, and its sources' orders by id."""
    try:
        history = fresh = History.read(saved["sizes"], saved["names"], saved["weights"])
        if saved["remixed"] is not None or "history" in saved:
            ever = saved.get("history", saved)
            history = History.read(
                ever["sizes"], ever["names"], _with_zeros(saved["remixed"], len(ever["sizes"]))
            )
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
    return (
        fresh,
        history,
        {source: order for source, order in enumerate(orders) if order is not None},
    )
