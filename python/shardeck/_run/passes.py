"""One loop over a sampler or loader."""

from collections.abc import Callable, Iterator, MutableSequence, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from shardeck._base import MAX_SIZE, Position
from shardeck._plans import Plan

_Item = TypeVar("_Item")
#: The file's name and the line of each caller. It is equal on all ranks that run the same code.
Site: TypeAlias = tuple[tuple[str, int], ...]


class Consumer(NamedTuple):
    """What lies between a pass and the loop, such as torch's own loader."""

    #: How many of the pass's steps make one of the loop's batches, if that is known.
    steps_a_batch: int | None = 1
    #: While it holds batches that it has read ahead: how many the loop has received. Else None.
    received: Callable[[], int | None] | None = None
    #: Whether it drops an incomplete last batch.
    drop_last: bool = False
    #: Whether it keeps a pass open after the loop has left it.
    lingers: bool = False
    #: A weak reference to its iterator, which goes on after it has read ahead to the pass's end.
    iterator: Callable[[], object] | None = None


DIRECT = Consumer()


class Pass:
    """A plan, and how much of it has been handed out."""

    def __init__(
        self, plan: Plan, site: Site, start_token: object, interrupted: "Pass | None"
    ) -> None:
        self.plan, self.site, self.start_token = plan, site, start_token
        self.consumer = DIRECT
        #: The pass that was under way when this one began. This one may be a peek in its middle.
        self.interrupted = interrupted
        #: Steps handed out, in chunks of several. `taken` counts those that the loop has read.
        self.steps = 0
        #: Whether the consumer has asked for more than there is.
        self.exhausted = False
        #: Whether the step after those has failed, and is to be tried again.
        self.must_retry = False
        #: Whether that step has failed, even if it has since been skipped.
        self.has_failed = False
        #: Whether its iterator is gone, or can no longer go on.
        self.is_closed = False
        #: Whether it began outside `torch.no_grad`.
        self.may_train = torch.is_grad_enabled()
        #: Whether it is only an evaluation if it ends under `torch.no_grad`, as it began.
        self.may_evaluate = False
        #: Whether the latest pass that was more than a peek may have been for training.
        self.follows_training = False
        #: Whether a map may put a stand-in in a sample's place.
        self.may_replace = False
        #: The rows that a loader's own `collate_fn` returned: in all, and the most in one batch.
        self.collated = self.most_collated = 0
        self._chunk: Iterator[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a snapshot, since the iterator stays behind."""
        stopped = {"steps": self.used, "exhausted": self.is_spent, "is_closed": True}
        consumer = self.consumer._replace(received=None, iterator=None)
        alone = {"interrupted": None, "consumer": consumer, "_chunk": None}
        return vars(self) | stopped | alone | {"may_evaluate": self.is_evaluation}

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
        self.may_evaluate &= self.is_closed or not torch.is_grad_enabled()
        outer, self.interrupted, self.is_closed = self.interrupted, None, True
        if outer is None or not outer.is_open or (self.is_spent and not self.is_evaluation):
            return self
        # An open pass that is behind this one is itself an old peek, which someone has kept.
        is_peek = (self.is_peek and not outer.is_peek) or outer.position[:2] >= self.position[:2]
        return outer if is_peek else self

    @property
    def is_open(self) -> bool:
        """Whether its loop can still go on."""
        iterator = self.consumer.iterator
        return not self.is_closed or (bool(iterator and iterator() is not None) and self.is_ahead)

    @property
    def is_evaluation(self) -> bool:
        """A whole pass is one only after training. Otherwise it is what the loader is for."""
        return self.may_evaluate and self.is_closed and (self.follows_training or not self.finished)

    @property
    def taken(self) -> int:
        return self.steps - self._unread()[1]

    @property
    def _received(self) -> int | None:
        return self.consumer.received() if self.consumer.received else None

    @property
    def is_ahead(self) -> bool:
        """Whether the consumer holds steps that the loop has not received."""
        return self._received is not None

    @property
    def is_uncounted(self) -> bool:
        """Whether it is ahead by a number of steps that is not known."""
        return self.is_ahead and self.consumer.steps_a_batch is None

    @property
    def used(self) -> int:
        """The steps that the loop has received; or, if that is not known, those taken."""
        received, size = self._received, self.consumer.steps_a_batch
        return self.taken if received is None or size is None else received * size

    @property
    def is_spent(self) -> bool:
        """Whether the loop itself has come to the end."""
        size = self.consumer.steps_a_batch or 1
        # What batches or prefetches finds the end even if the loop only looks at the last batch.
        may_only_look = 0 < self.taken < size + (self.consumer.received is not None)
        return self.exhausted and not (self.is_ahead or may_only_look)

    @property
    def finished(self) -> bool:
        size = self.consumer.steps_a_batch or 1
        next_needed = self.taken + (size - 1) * self.consumer.drop_last
        return not self.is_ahead and (self.exhausted or not self.plan.has_step(next_needed))

    @property
    def is_peek(self) -> bool:
        """Whether the loop may only have looked: at one batch, at some indices, or to evaluate."""
        if self.is_evaluation:
            return True
        if self.has_failed or self.is_spent:
            return False
        size = self.consumer.steps_a_batch
        return not self.finished if size is None else self.used <= size

    @property
    def is_under_way(self) -> bool:
        return self.is_open and not self.finished

    @property
    def position(self) -> Position:
        """After what the loop has received."""
        # With pad=False, a rank can run out a step before the others.
        return self.plan.position_after(MAX_SIZE if self.is_spent else self.used)

    @property
    def position_handed_out(self) -> Position:
        return self.plan.position_after(MAX_SIZE if self.exhausted else self.taken)


def last_whole(passes: Sequence[Pass]) -> Pass | None:
    return next((pass_ for pass_ in reversed(passes) if pass_.finished), None)


def worth_keeping(passes: Sequence[Pass]) -> list[Pass]:
    """The passes that are, or may yet become, the last whole one."""
    whole = last_whole(passes)
    return [pass_ for pass_ in passes if pass_.is_open or pass_ is whole]
