"""One loop over a sampler or loader."""

from collections.abc import Iterator, MutableSequence, Sequence
from typing import Any, TypeVar

from shardeck._base.checks import MAX_SIZE
from shardeck._base.codec import Position
from shardeck._plans.base import Plan

_Item = TypeVar("_Item")


class Pass:
    """A plan, and how much of it has been handed out."""

    def __init__(self, plan: Plan, start_token: object, interrupted: "Pass | None") -> None:
        self.plan, self.start_token = plan, start_token
        #: The pass that was under way when this one began. This one may be a peek in its middle.
        self.interrupted = interrupted
        #: Steps handed out, in chunks of several. `taken` counts those that the loop has read.
        self.steps = 0
        #: Whether the consumer has asked for more than there is.
        self.exhausted = False
        #: Whether the step after those has failed, and is to be tried again.
        self.must_retry = False
        #: Whether its iterator can still go on.
        self.is_open = True
        #: The rows that a loader's own `collate_fn` returned: in all, and the most in one batch.
        self.collated = self.most_collated = 0
        self._chunk: Iterator[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a snapshot, since the iterator stays behind."""
        stopped = {"steps": self.taken, "is_open": False, "interrupted": None, "_chunk": None}
        return vars(self) | stopped

    def note_collated(self, rows: int) -> None:
        self.collated += rows
        self.most_collated = max(self.most_collated, rows)

    def hand_out(self, chunk: MutableSequence[_Item]) -> Iterator[_Item]:
        """An iterator over a chunk of steps that runs no Python, yet tells how far it is."""
        self.steps += len(chunk)
        self._chunk = iter(chunk)
        return self._chunk

    def _unread(self) -> tuple[MutableSequence[Any], int]:
        reduced: Any = self._chunk.__reduce__() if self._chunk else ()
        if len(reduced) < 3:  # a spent iterator has let go of its chunk
            return [], 0
        _, (chunk,), read = reduced
        return chunk, len(chunk) - read

    def take_back_chunk(self) -> None:
        """Ends the chunk in hand, so that the iterator's next step runs Python again."""
        chunk, unread = self._unread()
        del chunk[len(chunk) - unread :]
        self.steps -= unread

    def close(self) -> "Pass":
        """Notes that the iterator is gone. Returns the pass that it was a peek in, or itself."""
        outer, self.interrupted, self.is_open = self.interrupted, None, False
        # An open pass that is behind this one is itself an old peek, which someone has kept.
        is_peek = outer and outer.is_open and not self.exhausted and outer.rows >= self.rows
        return outer if outer and is_peek else self

    @property
    def taken(self) -> int:
        return self.steps - self._unread()[1]

    @property
    def rows(self) -> int:
        return self.taken * self.plan.layout.batch_size

    @property
    def finished(self) -> bool:
        return self.exhausted or not self.plan.has_step(self.taken)

    @property
    def is_under_way(self) -> bool:
        return self.is_open and not self.finished

    @property
    def position(self) -> Position:
        # With pad=False, a rank can run out a step before the others.
        return self.plan.position_after(MAX_SIZE if self.exhausted else self.taken)


def last_whole(passes: Sequence[Pass]) -> Pass | None:
    return next((pass_ for pass_ in reversed(passes) if pass_.finished), None)


def worth_keeping(passes: Sequence[Pass]) -> list[Pass]:
    """The passes that are, or may yet become, the last whole one."""
    whole = last_whole(passes)
    return [pass_ for pass_ in passes if pass_.is_open or pass_ is whole]
