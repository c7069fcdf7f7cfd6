"""A pass: one rank's share of one epoch, from some position on. It is a plan and never moves."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import MAX_SIZE, Indices
from shardeck._orders.base import Order
from shardeck._plans.tokens import TokenBatches
from shardeck._base.codec import Bookmark, Place

Tail: TypeAlias = Literal["pad", "fill", "drop", "uneven"]
Cut: TypeAlias = Literal["runs", "turns", "turns_then_runs"]

# Chunks start small, for a quick first index, and grow to spread the cost of a call.
_FIRST_CHUNK, _LARGEST_CHUNK = 128, 32768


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
        """As frameworks need it, which drop padding by cutting the end off a gathered step."""
        return self._replace(cut="turns_then_runs") if self.cut == "turns" else self


def tail_of(*, drop_last: bool, pad: bool, full_batches: bool = False) -> Tail:
    if not pad and (drop_last or full_batches):
        other = "drop_last" if drop_last else "full_batches"
        raise ValueError(f"pad=False gives each sample exactly once, so {other}=True cannot apply")
    if drop_last:
        return "drop"
    return "fill" if full_batches else "pad" if pad else "uneven"


class Rows(NamedTuple):
    """A pass's real rows, and how many rows it has with its padding."""

    positions: Indices
    indices: Indices
    with_padding: int


class Pass(ABC):
    samples: Order

    def __init__(self, order: Order | TokenBatches, layout: Layout, start: Place) -> None:
        self.order, self.layout, self.start = order, layout, start

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.order, self.layout, self.start)

    @property
    @abstractmethod
    def steps(self) -> int:
        """How many batches this rank takes."""

    @abstractmethod
    def has_step(self, step: int) -> bool:
        """`step < steps`, without counting further than that."""

    @abstractmethod
    def batch(self, step: int) -> list[int]: ...

    @abstractmethod
    def batches(self) -> Iterator[list[int]]: ...

    @abstractmethod
    def real_rows(self, step: int) -> int:
        """How many rows of a batch are not padding. They come first."""

    @abstractmethod
    def rows_before_padding(self) -> int:
        """All ranks' real rows in the last step if it has padding, else 0."""

    @abstractmethod
    def rows(self) -> Rows: ...

    @abstractmethod
    def place_after(self, steps: int) -> Place:
        """Where the job stands once every rank has taken `steps` steps."""

    @abstractmethod
    def steps_for(self, consumed_samples: Any, handed_out: int) -> int:
        """The steps, at most `handed_out`, that hold this many of this rank's samples."""

    @abstractmethod
    def locate(self, index: int) -> list[tuple[int, int]]:
        """Every (step, rank) that is dealt a sample."""


def plan(order: Order | TokenBatches, layout: Layout, start: Place) -> Pass:
    check_unit(order, start)
    if isinstance(order, TokenBatches):
        return TokenPass(order, layout, start)
    return SamplePass(order, layout, start)


def check_unit(order: Order | TokenBatches, place: Place) -> None:
    if place.position and (place.bookmark is None) == isinstance(order, TokenBatches):
        unit = "samples" if place.bookmark is None else "token batches"
        raise ValueError(
            f"this sampler's position, {place.position}, counts {unit}: iterate, save and load "
            "through the same object, either the sampler or its TokenBatchSampler"
        )


class SamplePass(Pass):
    def __init__(self, order: Order, layout: Layout, start: Place) -> None:
        super().__init__(order, layout, start)
        self.samples = order
        self.deal = layout.deal(order.size, start.position)

    @property
    def steps(self) -> int:
        return self.deal.steps

    def has_step(self, step: int) -> bool:
        return step < self.deal.steps

    def indices(self, first: int, count: int) -> Indices:
        """Up to `count` of this rank's samples, from slot `first` on."""
        count = min(count, self.deal.slots - first)
        return self.samples.at(self.start.epoch).dealt(self.deal, first, count)

    def chunk(self, first: int) -> Indices:
        """The next few whole batches from slot `first` on."""
        size = self.layout.batch_size
        wanted = min(_FIRST_CHUNK + 3 * first, _LARGEST_CHUNK)
        return self.indices(first, max(wanted // size, 1) * size)

    def batch(self, step: int) -> list[int]:
        size = self.layout.batch_size
        batch: list[int] = self.indices(step * size, size).tolist()
        return batch

    def batches(self) -> Iterator[list[int]]:
        return chain.from_iterable(self._runs_of_batches())

    def _runs_of_batches(self) -> Iterator[Iterator[list[int]]]:
        size, first = self.layout.batch_size, 0
        while first < self.deal.slots:
            chunk = self.chunk(first)
            first += len(chunk)
            whole = len(chunk) - len(chunk) % size
            # A batch at a time: its ints are then made and freed in memory that is still cached.
            if whole:
                yield map(np.ndarray.tolist, chunk[:whole].reshape(-1, size))
            if whole < len(chunk):
                yield iter([chunk[whole:].tolist()])

    def real_rows(self, step: int) -> int:
        return self.deal.real_rows(step)

    def rows_before_padding(self) -> int:
        return self.deal.left_over if self.deal.padding else 0

    def rows(self) -> Rows:
        real = self.deal.real_slots
        positions = _core.Order.sequential(self.samples.size).dealt(self.deal, 0, real)
        return Rows(positions, self.indices(0, real), self.deal.slots)

    def place_after(self, steps: int) -> Place:
        position = self.deal.position_after(steps)
        return Place(self.start.epoch, position, finished=position == self.samples.size)

    def steps_for(self, consumed_samples: Any, handed_out: int) -> int:
        size = self.layout.batch_size
        most = min(handed_out * size, self.deal.slots)
        consumed = checks.integer("consumed_samples", consumed_samples, 0, most)
        if consumed % size and consumed != self.deal.slots:
            raise ValueError(f"consumed_samples must be whole batches of {size}, got {consumed}")
        return -(-consumed // size)

    def locate(self, index: int) -> list[tuple[int, int]]:
        positions = self.samples.at(self.start.epoch).positions_of(index).tolist()
        return sorted({seen for position in positions for seen in self.deal.locate(position)})


class TokenPass(Pass):
    """Deals whole batches as a sampler deals samples, without first counting them all."""

    def __init__(self, order: TokenBatches, layout: Layout, start: Place) -> None:
        super().__init__(order, layout, start)
        self.samples = order.samples
        self.windows = order.windows(start)
        # A resumed epoch keeps its saved end, whatever the new number of ranks.
        saved_end = start.bookmark.end if start.bookmark else 0
        self._end = saved_end or (order.steps_per_epoch or 0) * layout.replicas
        checks.integer("steps_per_epoch x num_replicas", self._end)
        self._end = self._end and max(self._end, start.position)

    def _size(self, steps: int) -> int:
        """The epoch's batches, or a lower bound that is as good for the first `steps` steps."""
        horizon = self.start.position + steps * self.layout.replicas + 1
        return self._end or self.windows.count(min(horizon, MAX_SIZE))

    def _deal(self, steps: int) -> _core.Deal:
        return self.layout.deal(self._size(steps), self.start.position)

    def _positions(self, deal: _core.Deal, first: int, count: int) -> list[int]:
        positions: list[int] = _core.Order.sequential(MAX_SIZE).dealt(deal, first, count).tolist()
        return positions

    def _number(self, step: int) -> tuple[int, bool]:
        """The number of this rank's batch at a step, and whether it is not a repeat."""
        deal = self._deal(step + 1)
        (position,) = self._positions(deal, step, 1)
        batches = self.windows.count(position + 1)
        return position % batches, position < batches and deal.real_rows(step) > 0

    @property
    def steps(self) -> int:
        return self._deal(MAX_SIZE).steps

    def has_step(self, step: int) -> bool:
        return step < self._deal(step + 1).steps

    def batch(self, step: int) -> list[int]:
        return self.windows.batch(self._number(step)[0])

    def batches(self) -> Iterator[list[int]]:
        return chain.from_iterable(self._runs_of_batches())

    def _runs_of_batches(self) -> Iterator[Iterator[list[int]]]:
        step, whole_steps = 0, self.layout._replace(tail="drop")
        while self.has_step(step):
            number, is_real = self._number(step)
            window, numbers = self.windows.holding(number), [number]
            if is_real:  # Later steps that end inside this window need no more counting.
                inside = whole_steps.deal(
                    min(window.end, self._end or MAX_SIZE), self.start.position
                )
                numbers += self._positions(inside, step + 1, max(inside.steps - step - 1, 0))
            step += len(numbers)
            yield window.batches(numbers)

    def real_rows(self, step: int) -> int:
        number, is_real = self._number(step)
        return len(self.windows.batch(number)) if is_real else 0

    def rows_before_padding(self) -> int:
        size, replicas = self._size(MAX_SIZE), self.layout.replicas
        last_step = self.start.position + (self.steps - 1) * replicas
        real = range(last_step, self.windows.count(size))
        if not self.steps or self.layout.tail != "pad" or len(real) >= replicas:
            return 0
        return sum(len(self.windows.batch(number)) for number in real)

    def rows(self) -> Rows:
        positions, indices, with_padding = [], [], 0
        for step, batch in enumerate(self.batches()):
            number, is_real = self._number(step)
            with_padding += len(batch)
            if is_real:
                positions += [number] * len(batch)
                indices += batch
        return Rows(np.array(positions, np.int64), np.array(indices, np.int64), with_padding)

    def place_after(self, steps: int) -> Place:
        position = self._deal(steps + 1).position_after(steps)
        if not position:
            return Place(self.start.epoch)
        first, window = self.windows.start_of(self.windows.count(position) - 1)
        finished = position == self._size(steps + 1)
        bookmark = Bookmark(window, first, self._end, self.windows.digest(window))
        return Place(self.start.epoch, position, finished, bookmark)

    def steps_for(self, consumed_samples: Any, handed_out: int) -> int:
        raise TypeError(
            "token batches vary in size, so consumed_samples cannot place them: "
            "take the state from a shardeck.DataLoader, which counts for you"
        )

    def locate(self, index: int) -> list[tuple[int, int]]:
        size, deal = self._size(MAX_SIZE), self._deal(MAX_SIZE)
        batches = self.windows.count(size)
        numbers = self.windows.batches_with(index)
        positions = (position for number in numbers for position in range(number, size, batches))
        return sorted({seen for position in positions for seen in deal.locate(position)})
