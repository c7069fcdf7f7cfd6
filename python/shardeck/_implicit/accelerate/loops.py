"""Counts the batches that a loop has received from accelerate's own loader, which reads ahead.

That loader tests `batch_index >= self.skip_batches` just before it yields a batch. An int that
answers the test is the one place where the count can be had exactly, with or without workers.
"""

import inspect
import sys
from functools import cache
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary, finalize, ref

import torch

from shardeck._implicit.accelerate.lookups import kind_of, unexpected
from shardeck._implicit.stack import callers
from shardeck._plans import Plan
from shardeck._run import Consumer, Pass, Run

# By the id of the frame of the loader's `__iter__`.
_LOOPS: "WeakValueDictionary[int, Loop]" = WeakValueDictionary()


class _Counting(int):
    def __le__(self, batch_index: int) -> bool:
        loop = _LOOPS.get(id(sys._getframe(1)))
        return loop is None or not loop.is_running or loop.receive(batch_index)


class _Token:
    """Lives among a generator's locals, and so exactly as long as its loop."""


class Loop:
    """The `received` of a pass's consumer. It keeps no loader alive, and so no workers."""

    def __init__(self, frame: FrameType, run: Run, pass_: Pass, size: int) -> None:
        """`size` is how many of the pass's steps make one of the loop's batches."""
        loader, earlier = frame.f_locals["self"], loop_in(frame)
        token = frame.f_locals.setdefault("shardeck", _Token())
        self._end = finalize(token, self._note_end)
        self._end.atexit = False
        self._loader, self._iteration = ref(loader), loader.iteration
        self._run, self._moves, self._pass, self._size = ref(run), run.moves, pass_, size
        # After a load in mid-loop, the loader still holds batches of the earlier pass.
        self._first: int = earlier.handed_out if earlier else 0
        self._count, self._is_at_end = 0, False
        _LOOPS[id(frame)], loader.skip_batches = self, _Counting()
        pass_.consumer = Consumer(size, self, iterator=ref(token))

    @property
    def is_running(self) -> bool:
        return self._end.alive

    @property
    def handed_out(self) -> int:
        return self._first + -(-self._pass.taken // self._size)

    @property
    def _is_stale(self) -> bool:
        """Whether a load or seek has come, so that what the loader holds will be dropped."""
        run = self._run()
        return run is not None and run.moves != self._moves

    def receive(self, batch_index: int) -> bool:
        """False for a batch that was read before a load or a seek."""
        loader: Any = self._loader()
        if self._is_stale or batch_index < self._first:
            if kind_of(loader) == "DataLoaderDispatcher":  # whose other processes cannot know
                raise ValueError(
                    "dispatch_batches=True cannot follow a load in the middle of a loop: leave "
                    "the loop first"
                )
            return False
        self._count, self._is_at_end = batch_index + 1 - self._first, loader.end_of_dataloader
        # A dispatcher's other processes begin a pass to start their workers, and never read it.
        self._pass.exhausted |= self._is_at_end
        return True

    def latest_step(self) -> tuple[Plan, int] | None:
        return (self._pass.plan, self._count - 1) if self.is_running and self._count else None

    def __call__(self) -> int | None:
        return None if self._is_at_end or self._is_stale else self._count

    def _note_end(self) -> None:
        pass_ = self._pass
        # Only a loop that asks for more than the last batch advances `iteration`.
        has_run_on = getattr(self._loader(), "iteration", None) != self._iteration
        is_whole = self._is_at_end and (self._count > 1 or has_run_on)
        if is_whole or (pass_.exhausted and not self._count):
            pass_.consumer = Consumer()
        else:  # Persistent workers keep the pass open.
            pass_.consumer = pass_.consumer._replace(lingers=True)


def frame_of(loader: Any) -> FrameType:
    """That of its running `__iter__`."""
    _check_counting()
    frames = (f for f in callers("accelerate") if f.f_code.co_flags & inspect.CO_GENERATOR)
    if frame := next((f for f in frames if f.f_locals.get("self") is loader), None):
        return frame
    raise unexpected(f"{kind_of(loader)} is not read by a generator")


def loop_in(frame: FrameType) -> Loop | None:
    return _LOOPS.get(id(frame)) if "shardeck" in frame.f_locals else None


def loop_of(pass_: Pass | None) -> Loop | None:
    received = pass_ and pass_.consumer.received
    return received if isinstance(received, Loop) else None


@cache
def _check_counting() -> None:
    """Without the count, every checkpoint would silently hold the start of an epoch."""

    class Odd(int):
        def __le__(self, batch_index: int) -> bool:
            return bool(batch_index % 2)

    make: Any = sys.modules["accelerate.data_loader"].DataLoaderShard
    # With a generator of its own, it takes none of the program's random numbers.
    with torch.device("cpu"):
        kept = list(map(int, make(range(4), skip_batches=Odd(), generator=torch.Generator())))
    if kept != [1, 3]:
        raise unexpected("DataLoaderShard does not ask skip_batches about each batch")
