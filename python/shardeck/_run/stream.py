"""The one owner of a run's state."""

import copy
from typing import Any

from shardeck._base.checks import warn
from shardeck._base.codec import Place
from shardeck._base.topology import Topology
from shardeck._orders.base import Order
from shardeck._plans.base import Pass
from shardeck._run.cursor import Cursor
from shardeck._run.datasets import Datasets
from shardeck._run.epochs import Automatic, Counted, Manual, Request
from shardeck._run.fingerprints import Fingerprints
from shardeck._run.progress import Progress
from shardeck._run.watcher import Watcher


class Stream:
    """An order, a topology and a place, shared by a sampler and all that is built on it.

    There are two cursors: the sampler's, and its loaders'. Commands go to both, and the first
    follows a loader's pass. But a pass over the sampler alone, such as `list(loader.sampler)` on
    one rank, must not move the loader.
    """

    def __init__(
        self, order: Order, topology: Topology, datasets: Datasets, *, drop_last: bool, pad: bool
    ) -> None:
        self.order, self.topology, self.datasets = order, topology, datasets
        self.drop_last, self.pad = drop_last, pad
        parts = ((part.dataset, part.first) for part in datasets.parts or [datasets.whole])
        self.fingerprints = Fingerprints().adding(order, *parts)
        #: Counts loads and seeks, so that a running loop can tell that it must follow one.
        self.jumps = 0
        self._cursors = (Cursor(Manual()), Cursor(Automatic()))
        self._watchers = (Watcher(), Watcher())

    def snapshot(self) -> "Stream":
        twin = copy.copy(self)
        vars(twin).update(
            _cursors=tuple(map(Cursor.snapshot, self._cursors)),
            _watchers=tuple(map(copy.copy, self._watchers)),
        )
        return twin

    def cursor(self, *, of_loaders: bool = False) -> Cursor:
        """To ask where a reader stands. Only the stream moves it."""
        return self._cursors[of_loaders]

    def set_epoch(self, epoch: int, *, on_loader: bool = False) -> None:
        for cursor in self._cursors:
            cursor.request = Request(epoch, on_loader)

    def follow(self, owner: int, count: int) -> None:
        """Notes a host's own count of passes over the sampler."""
        cursor = self.cursor()
        if isinstance(cursor.policy, Counted):
            cursor.policy.counter = (owner, count)
        else:
            cursor.policy = Counted(owner, count)

    def load(self, order: Order, place: Place) -> None:
        self.order, self.jumps = order, self.jumps + 1
        for cursor in self._cursors:
            cursor.load(place)

    def seek(self, place: Place) -> None:
        self.jumps += 1
        for cursor in self._cursors:
            cursor.seek(place)

    def change_order(self, **changes: Any) -> None:
        if all(getattr(self.order, name) == value for name, value in changes.items()):
            return
        if position := self.cursor().upcoming().position:
            raise ValueError(f"cannot set {changes}: position {position} belongs to the old order")
        if any(cursor.current and cursor.current.is_under_way for cursor in self._cursors):
            warn(
                f"setting {changes} in mid-pass: that pass goes on in the old order, and saved "
                "state no longer follows it"
            )
        for cursor in self._cursors:
            cursor.forget_order()
        self.order = self.order.replace(**changes)

    def begin(self, plan: Pass, *, by_loader: bool, leads: bool) -> Progress:
        """Starts a pass. If a loader's `leads`, the sampler's cursor follows it."""
        self.datasets.check_parts_unchanged()
        plan.check()
        cursor = self._cursors[by_loader]
        self._watchers[by_loader].before_pass(cursor, plan)
        progress = cursor.begin(plan)
        if leads:
            self.cursor().catch_up_with(cursor)
        return progress

    def is_at(self, progress: Progress) -> bool:
        """Whether a loader's pass speaks for the whole stream."""
        own, loaders = self._cursors
        return own.current is loaders.current is progress

    def reclaim(self, progress: Progress, *, by_loader: bool) -> None:
        """Lets a pass speak for the stream again, after a peek in its middle."""
        for cursor in self._cursors[: 1 + by_loader]:
            cursor.reclaim(progress)

    def close(self, progress: Progress) -> Progress:
        """Notes that a pass's iterator is gone, and returns the pass that speaks for it."""
        speaker = progress.close()
        for cursor in self._cursors:
            if cursor.current is progress:
                cursor.reclaim(speaker)
        return speaker
