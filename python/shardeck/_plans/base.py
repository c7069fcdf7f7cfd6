"""A batching turns an order into passes: one rank's share of an epoch, from some place on.

Neither ever moves: progress through a pass is kept elsewhere.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from shardeck import _core
from shardeck._base import checks, codec
from shardeck._base.checks import MAX_SIZE, Indices, show
from shardeck._base.codec import Place
from shardeck._base.described import Described, Inputs
from shardeck._base.topology import Shard
from shardeck._orders.base import Order
from shardeck._plans.layout import Layout, tail_of

_Self = TypeVar("_Self", bound="Batching")

#: Dealt from this order, a rank's positions come out as they are.
POSITIONS = _core.Order.sequential(MAX_SIZE)


class Rows(NamedTuple):
    """Consecutive rows of a pass: real ones, and then padding."""

    #: A stable sort by these puts all ranks' real rows in the order of the pass.
    keys: Indices
    indices: Indices
    padding: Indices


class Origin(NamedTuple):
    """Where in the order some consecutive rows of a batch stand."""

    epoch: int
    positions: Indices


class Update(NamedTuple):
    """A step's place in an optimizer update."""

    number: int
    part: int
    parts: int


class Batching(Described):
    """A way to cut an order into batches. Hosts ask it, and never its type, what it can do."""

    #: What the batches are called in messages.
    noun: ClassVar[str] = "batches"
    #: What a place's position counts.
    unit: ClassVar[str] = "samples"
    #: Whether its passes yield batches, and not single samples.
    yields_batches: ClassVar[bool] = True
    #: Whether one pass is a whole run, whose steps make up optimizer updates.
    counts_updates: ClassVar[bool] = False
    #: If so, how many, skipped ones included.
    num_updates = 0
    #: One rank's rows in every step but the last, if a host may rely on that.
    batch_size: int | None = None
    #: Whether it drops an incomplete last step, whatever its sampler does.
    drop_last = False

    def __init__(self, samples: Order) -> None:
        self.samples = samples

    @classmethod
    @abstractmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "Batching":
        """The batching that `describe` gave `saved` for. A missing field may raise KeyError."""

    def over(self: _Self, samples: Order) -> _Self:
        return self if samples is self.samples else self.replace(samples=samples)

    @property
    def has_fixed_length(self) -> bool:
        """Whether every epoch has as many steps, whatever its order."""
        return True

    def share(self, parts: int, option: str) -> int:
        """One process's rows, when a host's `option` cuts each batch among so many."""
        raise ValueError(f"{option}=True cannot cut {self.noun}: turn it off")

    def with_padding_last(self: _Self) -> _Self:
        """For a consumer that drops padding by cutting the end off a gathered step."""
        return self

    def layout(self, shard: Shard, *, drop_last: bool, pad: bool) -> Layout:
        """The layout for a sampler with these flags."""
        return Layout(*shard, tail=tail_of(drop_last=drop_last, pad=pad))

    def plan(self, layout: Layout, start: Place) -> "Pass":
        self.samples.check_epoch(start.epoch)
        self._check_unit(start)
        return self._plan(layout, start)

    @abstractmethod
    def _plan(self, layout: Layout, start: Place) -> "Pass": ...

    def start_for(self, place: Place, requested: int | None) -> Place:
        """Where a pass starts that a cursor puts at `place`, with some epoch requested or none."""
        return place

    def standing_at(self, place: Place) -> "Batching":
        """The batching once the run is at a place, for one whose description holds its past."""
        return self

    def skipping(self, updates: Any) -> "Batching":
        raise TypeError(
            f"skip({show(updates)}) counts optimizer updates, so it needs a ScheduledBatchSampler"
        )

    def write(self, place: Place, data_json: str | None) -> dict[str, Any]:
        self._check_unit(place)
        return codec.write(place, self.json, data_json)

    @abstractmethod
    def restore(self, saved: dict[str, Any], place: Place, remix: bool) -> tuple["Batching", Place]:
        """The batching, with its order, and the place with which to continue a saved run."""

    def _check_unit(self, place: Place) -> None:
        if place.position and place.unit != self.unit:
            raise ValueError(
                f"this sampler's position, {place.position}, counts {place.unit}: iterate, save "
                "and load through the same object, either the sampler or its batch sampler"
            )

    def agreed_on(self, *, thorough: bool) -> dict[str, object]:
        """What ranks must agree on besides the description. A thorough answer may read data."""
        return {}

    def check_job(self, layout: Layout, saved: Place | None, inputs: Inputs) -> None:
        """Raises unless the job that the inspector was told of could have run this batching."""


class Pass(ABC):
    #: Whether a step other than the last may be short, and so padded.
    pads_any_step = False

    def __init__(self, batching: Batching, layout: Layout, start: Place) -> None:
        self.batching, self.samples = batching, batching.samples
        self.layout, self.start = layout, start

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.batching, self.layout, self.start)

    def check(self) -> None:
        """Raises if the pass, which can always be counted, must not be run."""
        self.samples.check_reach(self.start.epoch, self.samples.size)

    @property
    @abstractmethod
    def steps(self) -> int:
        """How many batches this rank takes."""

    def has_step(self, step: int) -> bool:
        """`step < steps`, which a pass may answer without counting further than that."""
        return step < self.steps

    @abstractmethod
    def batch(self, step: int) -> list[int]: ...

    @abstractmethod
    def chunk(self, step: int) -> list[Indices]:
        """One or more batches from an existing step on, as many as spread the cost of a call."""

    def flat_chunk(self, step: int) -> Indices:
        """The rows of a chunk, end to end."""
        return np.concatenate(self.chunk(step))

    def batches(self) -> Iterator[list[int]]:
        # A batch at a time: its ints are then made and freed in memory that is still cached.
        return map(np.ndarray.tolist, self.arrays())

    def arrays(self) -> Iterator[Indices]:
        return chain.from_iterable(self._chunks())

    def _chunks(self) -> Iterator[list[Indices]]:
        step = 0
        while self.has_step(step):
            chunk = self.chunk(step)
            step += len(chunk)
            yield chunk

    @abstractmethod
    def origins(self, step: int) -> list[Origin]:
        """Where a batch's rows stand in the order, in the rows' sequence."""

    def flat_origins(self, step: int, steps: int) -> list[Origin]:
        """The origins of some steps' rows, end to end."""
        return [origin for at in range(step, step + steps) for origin in self.origins(at)]

    def update_of(self, step: int) -> Update:
        """For a batching that counts updates."""
        raise NotImplementedError

    @abstractmethod
    def real_rows(self, step: int) -> int:
        """How many rows of a batch are not padding. They come first."""

    @abstractmethod
    def rows_before_padding(self) -> int:
        """All ranks' real rows in the last step if it has padding, else 0."""

    def row_runs(self) -> Iterator[Rows]:
        """All of this rank's rows."""
        for step, batch in enumerate(chain.from_iterable(self._chunks())):
            real, key = self.real_rows(step), step * self.layout.replicas + self.layout.rank
            yield Rows(np.full(real, key), batch[:real], batch[real:])

    @abstractmethod
    def place_after(self, steps: int) -> Place:
        """Where the job stands once every rank has taken `steps` steps."""

    def turning_points(self) -> list[Update]:
        """The pass's first update, and each at which the number of parts may change."""
        return []

    def steps_for(self, consumed_samples: Any, handed_out: int) -> int:
        """The steps, at most `handed_out`, that hold this many of this rank's samples."""
        raise TypeError(
            f"{self.batching.noun} vary in size, so consumed_samples cannot place them: "
            "take the state from a shardeck.DataLoader, which counts for you"
        )

    @abstractmethod
    def locate(self, index: int) -> list[tuple[int, int]]:
        """Every (step, rank) that is dealt a sample."""

    @abstractmethod
    def summary(self) -> dict[str, int]:
        """The facts about a whole epoch's batches that the inspector prints."""


def whole_batches(consumed_samples: Any, batch_size: int, handed_out: int, slots: int) -> int:
    """The batches of one size that hold some of a rank's `slots` samples. The last may be short."""
    consumed = checks.integer("consumed_samples", consumed_samples, 0, min(handed_out, slots))
    if consumed % batch_size and consumed != slots:
        raise ValueError(f"consumed_samples must be whole batches of {batch_size}, got {consumed}")
    return -(-consumed // batch_size)


def chunk_len(slot: int, batch_size: int) -> int:
    """Whole batches' rows: few at first, for a quick first index, and more from `slot` 0 on."""
    return max(min(128 + 3 * slot, 32768) // batch_size, 1) * batch_size
