"""Batches that tell whoever fetches them which batches it will fetch later."""

from collections import deque
from collections.abc import Iterator
from itertools import cycle, islice

from shardeck._base import lap_of
from shardeck._corpus import Draws

# By default a loader may be this far ahead: at 30 ms a read, enough for 8,000 sequences a second.
_SEQUENCES, _BATCHES, _BATCHES_A_WORKER = 256, 8, 2
# However much the user allows, this bounds the memory, and the planning before the first batch.
_MOST, _MOST_AT_ONCE = 1024, 16
#: Batches are planned and started so many at a time. After a training step the CPU's caches are
#: cold and the threads that read are asleep, so four cost little more than one.
BUNCH = 4


class AnnouncingBatch(list[int]):
    """It is a list of the indices too, for a host that records them."""

    def __init__(self, batch: list[int], later: list[Draws], is_first: bool) -> None:
        super().__init__(batch)
        #: As the dataset must get it.
        self.batch = batch
        #: The fetcher's batches after those that it has been told of.
        self.later = later
        #: Whether all that it has been told of is void, because a pass begins.
        self.is_first = is_first


def draws_of(batch: list[int]) -> Draws:
    return [(int(index), lap_of(index)) for index in batch]


def announced(
    batches: Iterator[list[int]], workers: int, read_ahead: int | None
) -> Iterator[list[int]]:
    """The same batches, for workers that take turns, or else for one process."""
    fetchers, coming = max(workers, 1), _Coming(batches)
    told: dict[int, int] = {}  # how many of its coming batches each fetcher knows
    for fetcher in cycle(range(fetchers)):
        if (batch := coming.pop()) is None:
            return
        most = _default(len(batch), workers) if read_ahead is None else min(read_ahead, _MOST)
        known, later = max(told.get(fetcher, 0) - 1, 0), []
        if known < BUNCH or known + BUNCH <= most // fetchers:
            coming.extend(min(most, len(coming.batches) + _MOST_AT_ONCE * fetchers))
            unknown = islice(coming.batches, (known + 1) * fetchers - 1, most, fetchers)
            later = list(map(draws_of, unknown))
        is_first, told[fetcher] = fetcher not in told, known + len(later)
        yield AnnouncingBatch(batch, later, is_first)


def _default(rows: int, workers: int) -> int:
    return max(_SEQUENCES // max(rows, 1), _BATCHES, _BATCHES_A_WORKER * workers)


class _Coming:
    """A look at later batches. A plan's error waits for the step that it belongs to."""

    def __init__(self, batches: Iterator[list[int]]) -> None:
        self._rest = batches
        self._error: Exception | None = None
        self.batches: deque[list[int]] = deque()

    def extend(self, count: int) -> None:
        try:
            self.batches.extend(islice(self._rest, max(count - len(self.batches), 0)))
        except Exception as error:
            self._rest, self._error = iter(()), error

    def pop(self) -> list[int] | None:
        if self.batches:
            return self.batches.popleft()
        if self._error is not None:
            raise self._error
        return next(self._rest, None)
