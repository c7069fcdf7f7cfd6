"""A batching turns an order into plans: one rank's batches in a pass. Neither ever changes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from shardeck import _core
from shardeck._base import Described, EpochPositions, Indices, Inputs, Position, Shard, checks
from shardeck._orders import Order

_Self = TypeVar("_Self", bound="Batching")
Tail: TypeAlias = Literal["pad", "fill", "drop", "uneven", "whole"]
Cut: TypeAlias = Literal["runs", "turns", "turns_then_runs"]
Restored: TypeAlias = tuple["Batching", Position]

#: Dealt from this order, a rank's positions come out as they are.
POSITIONS = _core.Order.sequential(checks.MAX_SIZE)


class Layout(NamedTuple):
    """The shape of a job, as one rank sees it. `rust/core/src/deal.rs` defines tails and cuts."""

    replicas: int
    rank: int
    batch_size: int = 1
    tail: Tail = "pad"
    cut: Cut = "runs"

    def deal(self, size: int, start: int = 0) -> _core.Deal:
        return _core.Deal(size, start, *self)

    def with_padding_last(self) -> "Layout":
        """For a consumer that drops padding by cutting the end off a gathered step."""
        return self._replace(cut="turns_then_runs") if self.cut == "turns" else self

    def without_padding(self) -> "Layout":
        return self if self.tail in ("drop", "whole") else self._replace(tail="uneven")


def tail_of(*, drop_last: bool, pad: bool, full_batches: bool = False) -> Tail:
    if not pad and (drop_last or full_batches):
        other = "drop_last" if drop_last else "full_batches"
        raise ValueError(f"pad=False gives each sample exactly once, so {other}=True cannot apply")
    if drop_last:
        return "drop"
    return "fill" if full_batches else "pad" if pad else "uneven"


class Rows(NamedTuple):
    """Consecutive rows of a pass: real ones, and then padding."""

    #: A stable sort by these puts all ranks' real rows in the order of the pass.
    keys: Indices
    indices: Indices
    padding: Indices


class Batching(Described):
    """A way to cut an order into batches. Hosts ask it what it can do."""

    #: What the batches are called in messages.
    noun: ClassVar[str] = "batches"
    #: What its positions count.
    unit: ClassVar[str] = "samples"
    #: Whether its passes yield batches, and not single samples.
    yields_batches: ClassVar[bool] = True
    #: One rank's rows in every step but the last, if a host may rely on that.
    batch_size: int | None = None
    #: Whether it drops an incomplete last step, whatever its sampler does.
    drop_last = False
    #: Whether every epoch has as many steps, whatever its order.
    has_fixed_length = True

    def __init__(self, order: Order) -> None:
        self.order = order

    def over(self: _Self, order: Order) -> _Self:
        return self if order is self.order else self.replace(order=order)

    def tells_apart(self, indices: range) -> str | None:
        """As `Order.tells_apart`."""
        return self.order.tells_apart(indices)

    def share(self, processes: int, option: str) -> int:
        """One process's rows, when a host's `option` cuts each batch among so many."""
        raise ValueError(f"{option}=True cannot cut {self.noun}: turn it off")

    def with_padding_last(self: _Self) -> _Self:
        """For a consumer that drops padding by cutting the end off a gathered step."""
        return self

    def layout(self, shard: Shard, *, drop_last: bool, pad: bool) -> Layout:
        """The layout for a sampler with these flags."""
        return Layout(*shard, tail=tail_of(drop_last=drop_last, pad=pad))

    @abstractmethod
    def plan(self, layout: Layout, start: Position) -> "Plan": ...

    def as_saved(self, position: Position) -> Position:
        self.check_unit(position)
        return position

    @abstractmethod
    def restore(self, saved: dict[str, Any], position: Position, remix: bool) -> Restored:
        """The batching, with its order, and the position with which to continue a saved run."""

    def check_unit(self, position: Position) -> None:
        if position.offset and position.unit != self.unit:
            raise ValueError(
                f"this sampler's position, {position.offset}, counts {position.unit}: iterate, "
                "save and load through the same object, either the sampler or its batch sampler"
            )

    def agreed_on(self, *, thorough: bool) -> dict[str, object]:
        """What ranks must agree on besides the description. A thorough answer may read data."""
        return {}

    def check_job(self, layout: Layout, saved: Position | None, inputs: Inputs) -> None:
        """Raises unless the job that the command's flags describe could have run this batching."""


class Plan(ABC):
    #: Whether one pass is all of a run, and not an epoch of it.
    is_whole_run = False
    #: How many batches this rank takes.
    steps: int
    #: The rows in all of those, if the batching has a `batch_size`.
    _slots: int

    def __init__(self, batching: Batching, layout: Layout, start: Position) -> None:
        batching.order.check_epoch(start.epoch)
        batching.check_unit(start)
        self.batching, self.order = batching, batching.order
        self.layout, self.start = layout, start

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.batching, self.layout, self.start)

    def check(self) -> None:
        """Raises if the pass, which can always be counted, must not be run."""
        layout, size = self.layout, self.order.size
        if layout.tail == "drop" and size and not self.start.offset and not self.has_step(0):
            raise ValueError(
                f"the epoch is empty: with drop_last=True, {size} samples do not fill one step on "
                f"{layout.replicas} ranks. Use a smaller batch, or leave out drop_last"
            )
        first = 0 if self.start.bookmark else self.start.offset  # or else it counts batches
        self.order.check_reach(self.start.epoch, first, size)

    def has_step(self, step: int) -> bool:
        """`step < steps`, which a plan may answer without counting further than that."""
        return step < self.steps

    @abstractmethod
    def array(self, step: int) -> Indices:
        """This rank's indices at a step."""

    def batch(self, step: int) -> list[int]:
        batch: list[int] = self.array(step).tolist()
        return batch

    @abstractmethod
    def chunk(self, step: int) -> list[Indices]:
        """One or more batches from an existing step on, as many as spread the cost of a call."""

    def arrays(self, first: int = 0) -> Iterator[Indices]:
        return chain.from_iterable(self._chunks(first))

    def draws(self, first: int = 0) -> Iterator[tuple[Indices, Indices]]:
        """The batches again, each with its rows' laps."""
        for chunk in self._chunks(first):
            yield from zip(chunk, self._laps_of(first, chunk), strict=True)
            first += len(chunk)

    def _laps_of(self, step: int, chunk: list[Indices]) -> Iterable[Indices]:
        return (self.order.laps(self.positions(at)) for at in range(step, step + len(chunk)))

    def _chunks(self, step: int) -> Iterator[list[Indices]]:
        while self.has_step(step):
            chunk = self.chunk(step)
            step += len(chunk)
            yield chunk

    @abstractmethod
    def positions(self, step: int) -> list[EpochPositions]:
        """Where each of a batch's rows stands in the order."""

    @abstractmethod
    def real_rows(self, step: int) -> int:
        """How many rows of a batch are not padding. They come first."""

    def rows_before_padding(self) -> int:
        """All ranks' real rows in the last step if it has padding, else 0."""
        return 0

    def row_runs(self) -> Iterator[Rows]:
        """All of this rank's rows."""
        for step, batch in enumerate(self.arrays()):
            real, key = self.real_rows(step), step * self.layout.replicas + self.layout.rank
            yield Rows(np.full(real, key), batch[:real], batch[real:])

    @abstractmethod
    def position_after(self, steps: int) -> Position:
        """Where the job stands once every rank has taken `steps` steps."""

    def steps_for(self, consumed_samples: Any, handed_out: int) -> int:
        """The steps, at most `handed_out`, that hold this many of this rank's samples."""
        if self.batching.batch_size is None:
            raise TypeError(
                f"{self.batching.noun} vary in size, so consumed_samples cannot place them: "
                "take the state from a shardeck.DataLoader, which counts for you"
            )
        size, slots = self.layout.batch_size, self._slots
        most = min(handed_out * size, slots)
        rows = checks.integer("consumed_samples", consumed_samples, 0, most)
        if rows % size and rows != slots:  # The last batch may be short.
            raise ValueError(f"consumed_samples must be whole batches of {size}, got {rows}")
        return -(-rows // size)

    @abstractmethod
    def locate(self, index: int) -> list[tuple[int, int]]:
        """Every (step, rank) that is dealt a sample."""

    def summary(self) -> dict[str, int]:
        """Facts about a whole epoch's batches, for `shardeck plan`."""
        return {}


def chunk_len(slot: int, batch_size: int) -> int:
    """Whole batches' rows: few at first, for a quick first index, and more from `slot` 0 on."""
    return max(min(128 + 3 * slot, 32768) // batch_size, 1) * batch_size
