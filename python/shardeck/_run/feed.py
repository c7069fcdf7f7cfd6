"""A stream under one batching."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shardeck._base import checks, codec
from shardeck._base.codec import Place
from shardeck._base.topology import Shard
from shardeck._plans.base import Batching, Pass
from shardeck._plans.layout import Layout
from shardeck._run.progress import Progress, worth_keeping
from shardeck._run.stream import Stream


class Feed:
    """Each sampler and batch sampler has one. A loader reads its batch sampler's."""

    def __init__(self, stream: Stream, batching: Batching, root: "Feed | None" = None) -> None:
        self.stream, self._batching = stream, batching
        #: For a batch sampler, its sampler's feed.
        self.root = root
        #: Recent passes, for `gather`.
        self.recent: Sequence[Progress] = ()
        #: While a loader creates torch's iterator: the batches of the pass that the loader counts.
        self.lent: Iterator[list[int]] | None = None

    @property
    def batching(self) -> Batching:
        """Over the stream's order, which a load or a new seed may have replaced."""
        return self._batching.over(self.stream.order)

    @batching.setter
    def batching(self, batching: Batching) -> None:
        self._batching = batching

    def layout(self, shard: Shard) -> Layout:
        return self.batching.layout(shard, drop_last=self.stream.drop_last, pad=self.stream.pad)

    def plan(self, layout: Layout, start: Place) -> Pass:
        self.stream.datasets.check_unchanged()
        self._batching = self.batching  # so that its caches last
        return self._batching.plan(layout, start)

    def stand_at(self, place: Place) -> None:
        self._batching = self.batching.standing_at(place)

    @contextmanager
    def lending(self, batches: Iterator[list[int]]) -> Iterator[None]:
        self.lent = batches
        try:
            yield
        finally:
            self.lent = None

    def remember(self, progress: Progress) -> None:
        self.recent = [*worth_keeping(self.recent), progress]
        if self.root is not None:
            self.root.remember(progress)

    def write(self, place: Place) -> dict[str, Any]:
        return self.batching.write(place, self.stream.fingerprints.json)

    def load(self, state: object, remix: bool) -> None:
        place, saved = codec.read(state)
        fingerprints = self.stream.fingerprints.expecting(codec.pop_data(saved))
        batching, place = self.batching.restore(saved, place, checks.flag("remix", remix))
        fingerprints.warn_of_renaming()
        self._batching, self.stream.fingerprints = batching, fingerprints
        self.stream.load(self._batching.samples, place)
