"""How far a saved run had come in its lap over one dataset, from its order's description alone."""

from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from shardeck import _core
from shardeck._base import MAX_SIZE, checks, show
from shardeck._orders import Mixture, Shuffle, Sources, read_description

Stage: TypeAlias = dict[str, Any]

_KEYS = ("order_seed", "source")
_SHARED = (
    "it was read together with other data, through a concatenation or a wrapper, and so had no "
    "laps of its own, as a source of a MixtureSampler has"
)


class Progress(NamedTuple):
    """Its fields are part of the state format."""

    lap: int
    drawn: int
    #: None if the lap's order is not shuffled.
    order_seed: int | None
    #: The id of a mixture's source, if the mixture shuffles it.
    source: int | None = None
    chunk: int = 1

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "Progress":
        def field(name: str, high: int = MAX_SIZE) -> int:
            return checks.integer(f"a stage's {name}", saved.get(name), 0, high)

        keys = (None if saved.get(name) is None else field(name, 2**64 - 1) for name in _KEYS)
        seed, source = keys
        chunk = checks.integer("a stage's chunk", saved.get("chunk", 1), 1)
        return cls(field("lap"), field("drawn"), seed, source, chunk)

    def as_stage(self) -> Stage:
        return {
            name: value for name, value in self._asdict().items() if (name, value) != ("chunk", 1)
        }

    @property
    def has_begun(self) -> bool:
        return bool(self.lap or self.drawn)

    def order(self, size: int) -> _core.Order:
        if self.order_seed is None:
            return _core.Order.sequential(size)
        return _core.Order.lap(size, self.order_seed, self.source, self.chunk, self.lap)


def stages_of_the_lap(stages: list[Stage]) -> list[Stage]:
    """Those that have read some of the current lap. A "whole" one had left its rest behind."""
    first = max((at for at, stage in enumerate(stages) if stage.get("whole")), default=0)
    return [stage for stage in stages[first:] if Progress.read(stage).has_begun]


def next_lap(stages: list[Stage], seed: Any) -> Progress | None:
    """The start of the lap that follows the rest after these stages, unless none drew anything."""
    if not (begun := stages_of_the_lap(stages)):
        return None
    lap, _, order_seed, source, chunk = Progress.read(begun[0])
    order_seed = checks.whole("state's seed", seed) % 2**64 if order_seed is None else order_seed
    return Progress(lap + 1, 0, order_seed, source, chunk)


class Standing:
    """Where a described order stands. A mixture's draws are counted once, for all its sources."""

    def __init__(self, saved: dict[str, Any], epoch: int, offset: int) -> None:
        self._saved, self._epoch, self._offset = saved, epoch, offset
        self._chunk = checks.integer("state's chunk", saved.get("chunk", 1), 1)
        self._inner: dict[int, Standing] = {}
        self._is_mixture = saved.get("kind") == Mixture.kind
        if self._is_mixture:
            self._fresh, self._history, self._orders = read_description(saved)
            self._seed = checks.whole("state's seed", saved.get("seed")) % 2**64

    @cached_property
    def _draws(self) -> list[int]:
        size = checks.integer("state's epoch_size", self._saved.get("epoch_size"))
        position = checks.integer("state's position", self._epoch * size + self._offset)
        sizes, _, schedule = self._history
        return _core.Mixture(sizes, schedule, self._seed).draws_before(position)

    @cached_property
    def _ids_by_name(self) -> dict[str, int]:
        sources = Sources(self._history.sizes, self._history.names)
        return {name: source for source, name in enumerate(sources.ranges())}

    @cached_property
    def _by_number(self) -> tuple[Sources, list[int]]:
        return Sources(self._fresh.sizes, None), self._history.ids_of(self._fresh)

    def in_source(self, name: str, sizes: list[int], at: int) -> Progress:
        """For the dataset `at` among those, of these sizes, that make up the source `name`."""
        rows = range(sum(sizes[:at]), sum(sizes[: at + 1]))
        if not self._is_mixture:
            return self._in_rows(rows)
        source = self._ids_by_name.get(name)
        if source is None or self._history.sizes[source] != sum(sizes):
            raise ValueError(_SHARED)
        return self._in_source(source, rows)

    def _in_rows(self, rows: range) -> Progress:
        saved = self._saved
        if self._is_mixture:
            sources, ids = self._by_number
            if rows.start >= sum(sources.sizes):
                raise ValueError(_SHARED)
            number, first = sources.table.locate(rows.start)
            return self._in_source(ids[number], range(first, first + rows.stop - rows.start))
        if (kind := saved.get("kind")) != Shuffle.kind:
            raise ValueError(
                f"its order is of the kind {show(kind)}, which has no laps that a state can tell. "
                "A rest needs a DistributedSampler or a shuffled MixtureSampler, with fixed or "
                "scheduled batches"
            )
        order = Shuffle(saved.get("size", 0), saved.get("shuffle", True), saved.get("seed", 0))
        if not rows or rows != range(order.size):
            raise ValueError(_SHARED)
        laps, drawn = divmod(self._offset, order.size)
        seed = order.seed_bits if order.shuffled else None
        return Progress(self._epoch + laps, drawn, seed, None, self._chunk)

    def _in_source(self, source: int, rows: range) -> Progress:
        if source in self._orders:
            if source not in self._inner:
                self._inner[source] = Standing(self._orders[source], 0, self._draws[source])
            return Standing._in_rows(self._inner[source], rows)
        if not rows or rows != range(self._history.sizes[source]):
            raise ValueError(_SHARED)
        return Progress(*divmod(self._draws[source], len(rows)), self._seed, source, self._chunk)
