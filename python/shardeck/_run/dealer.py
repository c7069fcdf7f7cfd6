"""What a sampler, batch sampler or loader does with a run: plan passes, begin them, and save."""

from array import array
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import starmap
from typing import Any, cast

import numpy as np
import torch

from shardeck._base import Position, Shard, checks
from shardeck._plans import Batching, FixedPlan, Layout, Plan, Scheduled, ScheduledPlan, Update
from shardeck._run.cursor import Cursor
from shardeck._run.passes import Pass, Site, worth_keeping
from shardeck._run.read_stats import ReadStats
from shardeck._run.run import Run
from shardeck._sources import Draws, source_of
from shardeck._state import codec


@dataclass
class _Shared:
    """What a batch sampler's dealer shares with those of its loaders."""

    run: Run
    batching: Batching
    sampler: "Dealer | None"
    #: The passes that `gather` may be asked about.
    recent: Sequence[Pass] = ()


class Dealer:
    """A sampler's; or a batch sampler's, which lies over its sampler's."""

    in_loader = False
    #: A loader's argument. A batch sampler has that of a loader which a host has replaced.
    read_ahead: int | None = None
    #: Where a loader puts its batches.
    device: torch.device | None = None
    #: While a loader creates torch's iterator: the batches of the loader's own pass.
    loader_batches: Iterator[Any] | None = None

    def __init__(self, run: Run, batching: Batching, sampler: "Dealer | None" = None) -> None:
        self._shared = _Shared(run, batching, sampler)
        self.set_batching(batching)

    @property
    def run(self) -> Run:
        return self._shared.run

    @property
    def batching(self) -> Batching:
        """Over the run's order, which a load or a new seed may have replaced."""
        return self._shared.batching.over(self._shared.run.order)

    @property
    def scheduled(self) -> Scheduled | None:
        """All that only a scheduled run has: its updates, their sizes and their skips."""
        return batching if isinstance(batching := self.batching, Scheduled) else None

    @property
    def recent(self) -> Sequence[Pass]:
        return self._shared.recent

    @property
    def sampler_dealer(self) -> "Dealer":
        return self._shared.sampler or self

    @property
    def cursor(self) -> Cursor:
        return self.run.cursors[0]

    def set_batching(self, batching: Batching) -> None:
        self._shared.batching = batching
        if isinstance(batching, Scheduled):
            self.run.run_length = batching.end

    def set_sampler(self, sampler: "Dealer") -> None:
        self._shared.run, self._shared.sampler = sampler.run, sampler

    def remember(self, pass_: Pass) -> None:
        self._shared.recent = [*worth_keeping(self.recent), pass_]
        if self._shared.sampler is not None:
            self._shared.sampler.remember(pass_)

    # Planning a pass

    def layout(self, shard: Shard) -> Layout:
        return self.run.layout(self.batching, shard)

    def _plan(self, layout: Layout, start: Position) -> Plan:
        self.run.datasets.whole.check_unchanged()
        self.set_batching(batching := self.batching)  # so that its caches last
        return batching.plan(layout, start)

    def _start_for(self, position: Position, requested: int | None) -> Position:
        scheduled = self.scheduled
        return position if scheduled is None else scheduled.start_for(position, requested)

    def next_start(self, cursor: Cursor | None = None, site: Site | None = None) -> Position:
        cursor = cursor or self.cursor
        return self._start_for(cursor.upcoming(site), cursor.requested)

    def upcoming(self, layout: Layout) -> Plan:
        return self._plan(layout, self.next_start())

    def whole_epoch(self, layout: Layout) -> Plan:
        """The plan that `len` counts."""
        return self._plan(layout, Position(self.cursor.epoch))

    def steps_done(self, layout: Layout) -> int:
        """How many of a whole epoch's batches the next pass leaves out."""
        plan = self.upcoming(layout)
        if not plan.start.offset:
            return 0
        return self._plan(layout, Position(plan.start.epoch)).steps - plan.steps

    # Making a pass

    def check_stand_ins(self, pools: Sequence[range]) -> None:
        """Raises unless any item of each pool is as good for this run as any other."""
        size = self.run.order.dataset_size
        for pool in (range(each.start, min(each.stop, size)) for each in pools):
            if len(pool) > 1 and (trait := self.batching.tells_apart(pool)):
                raise ValueError(
                    f'under on_error="replace", a stand-in could have {trait}: leave on_error '
                    "out, and select the items that fn works on. Or select each set of items that "
                    "may stand in for one another, and map each set on its own"
                )

    def begin(self, layout: Layout, site: Site) -> Pass:
        cursor = self.run.cursors[self.in_loader]
        self._stand_at(start := self.next_start(cursor, site))
        plan, moves_sampler = self._plan(layout, start), self.in_loader and cursor is self.cursor
        self.remember(pass_ := self.run.begin(plan, site, self.in_loader, moves_sampler))
        return pass_

    def draws_at(self, plan: Plan, step: int) -> Draws:
        laps = plan.order.laps(plan.positions(step)) if self.run.gives_laps else None
        return Draws(plan.array(step), laps)

    def draws(self, plan: Plan, first: int = 0) -> Iterator[Draws]:
        if self.run.gives_laps:
            return starmap(Draws, plan.draws(first))
        return map(Draws, plan.arrays(first))

    def batch(self, plan: Plan, step: int) -> list[int]:
        return self.draws_at(plan, step).as_list()

    def batches(self, plan: Plan) -> Iterator[list[int]]:
        # A batch at a time: its ints are then made and freed in memory that is still cached.
        return map(Draws.as_list, self.draws(plan))

    def chunks(self, pass_: Pass) -> Iterator[Iterator[Any]]:
        """A pass's samples or batches, a few at a time, counted into the pass as they go."""
        plan = pass_.plan
        while plan.has_step(step := pass_.steps):
            if not plan.batching.yields_batches:
                yield pass_.hand_out(self._samples(cast(FixedPlan, plan), step))
            elif self.run.gives_laps:
                yield pass_.hand_out([self.batch(plan, step)])
            else:
                yield map(np.ndarray.tolist, pass_.hand_out(plan.chunk(step)))

    def _samples(self, plan: FixedPlan, step: int) -> MutableSequence[int]:
        indices, samples = plan.flat_chunk(step), array("q")
        if self.run.gives_laps:
            return Draws(indices, plan.order.laps(plan.positions(step, len(indices)))).as_list()
        samples.frombytes(indices.data.cast("B"))
        return samples

    # Saving and moving the position

    def position(self, consumed_samples: Any = None, consumed_batches: Any = None) -> Position:
        """What a state saved now says, if the loop has used only so much of the current pass."""
        at = self.cursor.to_save()
        if consumed_samples is not None and consumed_batches is not None:
            raise ValueError("pass either consumed_samples or consumed_batches, not both")
        if not isinstance(at, Pass):
            for name, count in (("samples", consumed_samples), ("batches", consumed_batches)):
                if count is not None and checks.whole(f"consumed_{name}", count):
                    raise ValueError(f"consumed_{name} is {count}, but no pass is under way")
            return self._start_for(at, self.cursor.requested)
        if consumed_samples is not None:
            return at.plan.position_after(at.plan.steps_for(consumed_samples, at.taken))
        if consumed_batches is not None:
            steps = checks.integer("consumed_batches", consumed_batches, 0, at.taken)
            return at.plan.position_after(steps)
        if at.is_uncounted:
            raise ValueError(
                "the loader's workers have read ahead of the loop, by a number of samples that is "
                "not known: pass consumed_samples, or use shardeck.DataLoader"
            )
        return at.position

    def state_at(self, position: Position) -> dict[str, Any]:
        batching, data = self.batching, self.run.data
        recipe = data.recipe.json if data.recipe else None
        return codec.write(batching.as_saved(position), batching.json, data.json, recipe)

    def load(self, state: object, remix: bool) -> None:
        self.set_batching(self.run.load(state, self.batching, remix))

    def set_epoch(self, epoch: int) -> None:
        self._start_for(Position(epoch), epoch)  # for a prompt refusal
        self.run.set_epoch(epoch, on_loader=self.in_loader)

    def seek(self, position: Position) -> None:
        self._stand_at(position)
        self.run.seek(position)

    def seek_update(self, update: Any, samples: Any) -> None:
        self.seek(self._scheduled_for("a loader's seek").start_of(update, samples))

    def skip(self, updates: Any) -> None:
        scheduled = self._scheduled_for(f"skip({checks.show(updates)})")
        self.set_batching(scheduled.skipping(updates, position := self.position()))
        if (running := self.cursor.current) is not None and running.is_under_way:
            self.run.seek(position)  # so that the loop plans the rest again

    def _scheduled_for(self, call: str) -> Scheduled:
        if (scheduled := self.scheduled) is None:
            raise TypeError(f"{call} counts optimizer updates, so it needs a ScheduledBatchSampler")
        return scheduled

    def _stand_at(self, position: Position) -> None:
        if (scheduled := self.scheduled) is not None:
            self.set_batching(scheduled.standing_at(position))


class LoaderDealer(Dealer):
    """A loader's. It shares its batch sampler's batching, and moves the loaders' cursor."""

    in_loader = True
    reads_by_ranges = False
    #: None unless some of the loader's data is read by ranges, or may be replaced.
    read_stats: ReadStats | None = None
    _pools: Sequence[range] = ()
    #: The pass whose batch the loop has.
    latest_pass: Pass | None = None
    #: Why the loader's count is void, once a host reads its batch sampler instead of it.
    why_replaced: str | None = None

    def __init__(self, batches: Dealer, *, seeds_samples: bool, read_ahead: int | None) -> None:
        self.batch_dealer, self._shared = batches, batches._shared  # noqa: SLF001 (a Dealer)
        self.seeds_samples, self.read_ahead = seeds_samples, read_ahead

    @property
    def cursor(self) -> Cursor:
        return self.run.cursors[self.why_replaced is None]

    def note_dataset(self, dataset: Any) -> None:
        self.run.note_dataset(dataset)
        self.reads_by_ranges = any(source.reads_by_ranges for source in self.run.data.sources)
        source, order = source_of(dataset), self.run.order
        self._pools = source.pools()
        self.check_stand_ins(self._pools)
        if self.reads_by_ranges or self._pools:
            self.read_stats = ReadStats()
        for leaf in source.leaves if self.reads_by_ranges else ():
            is_scattered = leaf.first < order.dataset_size and order.could_chunk(leaf.first)
            if is_scattered and not leaf.held and (cost := leaf.source.cost_of_shuffle()):
                checks.warn(cost)

    def check_not_replaced(self) -> None:
        if self.why_replaced is not None:
            raise RuntimeError(self.why_replaced)

    def whole_epoch(self, layout: Layout) -> Plan:
        """Lengths can vary by epoch: a loop asks about its own, and then about the next."""
        current = self.cursor.current
        if current is not None and self.cursor.finished and not current.is_open:
            return self._plan(layout, Position(self.cursor.upcoming().epoch))
        return super().whole_epoch(layout)

    def begin(self, layout: Layout, site: Site) -> Pass:
        cursor = self.run.cursors[True]
        other = None if cursor.current in self.recent else cursor.current
        is_evaluation = other is not None and other.may_train and not torch.is_grad_enabled()
        is_harmless = other is None or other.is_peek or is_evaluation
        is_shared = not is_harmless and cursor.requested is None
        if is_shared and self.latest_pass is not None and self.run.order.shuffled:
            raise ValueError(
                "two loaders take turns on one sampler, so each would skip what the other reads: "
                "give each its own"
            )
        self.check_stand_ins(self._pools)  # The batch sampler may have got another sampler.
        self.latest_pass = super().begin(layout, site)
        self.latest_pass.may_replace = bool(self._pools)
        return self.latest_pass

    def skip_failed_batch(self) -> None:
        if self.scheduled is not None:
            raise TypeError(
                "skip() would leave an update short of a batch: call skip(loader.update), with "
                "the same number on every rank"
            )
        if (pass_ := self.latest_pass) is None or not pass_.must_retry:
            raise RuntimeError("skip() leaves out a batch that has just failed, but none has")
        pass_.steps, pass_.must_retry = pass_.steps + 1, False

    @contextmanager
    def yielding(self, batches: Iterator[Any]) -> Iterator[None]:
        """Meanwhile, an iterator of the batch sampler gives these, and begins no pass."""
        self.batch_dealer.loader_batches = batches
        try:
            yield
        finally:
            self.batch_dealer.loader_batches = None

    def close(self, pass_: Pass) -> None:
        resumed = self.run.close(pass_)
        if self.latest_pass is pass_:
            self.latest_pass = resumed

    def next_step(self, layout: Layout) -> tuple[Plan, int]:
        """The plan and step of the batch that the loop gets next, if there is one."""
        running = self.cursor.current
        if running is not None and running.is_under_way and self.cursor.requested is None:
            return running.plan, running.taken
        site = running.site if running is not None and running.is_open else None
        return self._plan(layout, self.next_start(site=site)), 0

    def latest_step(self, name: str) -> tuple[Plan, int]:
        """The plan and step of the batch just yielded, for the loader's attribute `name`."""
        self.check_not_replaced()
        if self.latest_pass is None or not self.latest_pass.steps:
            raise RuntimeError(f"{name} is not known before the first batch")
        return self.latest_pass.plan, self.latest_pass.steps - 1

    def latest_update(self, name: str) -> Update:
        if self.scheduled is None:
            raise AttributeError(f"a loader has {name} only over a ScheduledBatchSampler")
        pass_ = self.latest_pass
        if name == "update" and pass_ and pass_.must_retry:
            return cast(ScheduledPlan, pass_.plan).update_of(pass_.steps)
        plan, step = self.latest_step(name)
        return cast(ScheduledPlan, plan).update_of(step)
