"""How far a saved run had come in its lap over one dataset, from its order's description alone."""

from typing import Any, NamedTuple

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import show
from shardeck._orders.history import History, read_description
from shardeck._orders.mixture import Mixture
from shardeck._orders.shuffle import Shuffle
from shardeck._orders.sources import Sources

_SHARED = (
    "it was read together with other data, through a concatenation or a wrapper, and so had no "
    "laps of its own. Make each corpus a source of a MixtureSampler"
)


class Progress(NamedTuple):
    """Its fields are part of the state format."""

    lap: int
    drawn: int
    #: None if the lap's order is not shuffled.
    order_seed: int | None
    #: The id of a mixture's source, if the mixture shuffles it.
    source: int | None = None

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "Progress":
        def count(name: str) -> int:
            return checks.integer(f"a stage's {name}", saved.get(name))

        def key(name: str) -> int | None:
            value = saved.get(name)
            return (
                None if value is None else checks.integer(f"a stage's {name}", value, 0, 2**64 - 1)
            )

        return cls(count("lap"), count("drawn"), key("order_seed"), key("source"))

    @property
    def has_begun(self) -> bool:
        return bool(self.lap or self.drawn)

    @property
    def dataset_lap(self) -> int:
        return 0 if self.order_seed is None else self.lap

    def order(self, size: int) -> _core.Order:
        if self.order_seed is None:
            return _core.Order.sequential(size)
        if self.source is None:
            return _core.Order.permutation(size, self.order_seed, self.lap)
        return _core.Order.source_lap(size, self.order_seed, self.source, self.lap)


def progress_in(
    saved: dict[str, Any], epoch: int, offset: int, name: str, sizes: list[int], at: int
) -> Progress:
    """For the dataset `at` among those, of these sizes, that make up the source `name`."""
    rows = range(sum(sizes[:at]), sum(sizes[: at + 1]))
    if saved.get("kind") != Mixture.kind:
        return _in_order(saved, epoch, offset, rows)
    _, history, _ = read_description(saved)
    names = list(Sources(history.sizes, history.names).ranges())
    if name not in names or history.sizes[names.index(name)] != sum(sizes):
        raise ValueError(_SHARED)
    position = epoch * checks.integer("state's epoch_size", saved.get("epoch_size")) + offset
    return _in_source(saved, history, position, names.index(name), rows)


def _in_order(saved: dict[str, Any], epoch: int, offset: int, rows: range) -> Progress:
    kind = saved.get("kind")
    if kind == Shuffle.kind:
        order = Shuffle(saved.get("size", 0), saved.get("shuffle", True), saved.get("seed", 0))
        if rows != range(order.size):
            raise ValueError(_SHARED)
        laps, drawn = divmod(offset, order.size)
        return Progress(epoch + laps, drawn, order.seed_bits if order.shuffled else None)
    if kind != Mixture.kind:
        raise ValueError(
            f"its order is of the kind {show(kind)}, which has no laps that a state can tell. A "
            "rest needs a DistributedSampler or a shuffled MixtureSampler, with fixed or scheduled "
            "batches"
        )
    fresh, history, _ = read_description(saved)  # an inner mixture, whose epochs are one stream
    ranges = Sources(fresh.sizes, None).ranges().values()
    for source, own in zip(history.ids_of(fresh), ranges, strict=True):
        if rows.start in own:
            inner = range(rows.start - own.start, rows.stop - own.start)
            return _in_source(saved, history, offset, source, inner)
    raise ValueError(_SHARED)


def _in_source(
    saved: dict[str, Any], history: History, position: int, source: int, rows: range
) -> Progress:
    seed = checks.seed(saved.get("seed")) % 2**64
    mixture = _core.Mixture(history.sizes, history.schedule, seed)
    draws = mixture.draws_before(checks.integer("state's position", position))[source]
    if "orders" in saved and saved["orders"][source] is not None:
        return _in_order(saved["orders"][source], 0, draws, rows)
    if rows != range(history.sizes[source]):
        raise ValueError(_SHARED)
    return Progress(*divmod(draws, len(rows)), seed, source)
