"""What accelerate's plain `prepare` puts around a sampler, and the stream that this needs.

Its `BatchSamplerShard` keeps one batch in every P. So it is fed this rank's own batch P times, and
whichever it keeps is right. Its dispatcher reads on one process only, and is fed the global order.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import BatchSampler

from shardeck._base import Position
from shardeck._implicit.accelerate import checkpoints, gathering, lookups, loops, schedulers
from shardeck._implicit.accelerate.lookups import kind_of, meshes, refusal, unexpected
from shardeck._implicit.host import Hosted, dealer_of
from shardeck._implicit.stack import call_site
from shardeck._plans import Fixed, Layout, Plan
from shardeck._run import Dealer, Pass


def foreign(batch_sampler: object) -> ValueError:
    return ValueError(
        f"accelerate would shard the batches of {type(batch_sampler).__name__} a second time: "
        "batch with batch_size= or a shardeck batch sampler, or do not prepare the loader"
    )


class Wrapper:
    """accelerate's objects around one sampler, and the stream that they need."""

    def __init__(self, path: list[Any], dealer: Dealer) -> None:
        self._dealer, self._run = dealer, dealer.run
        self._gives_samples = not dealer.batching.yields_batches
        links: dict[str, Any] = {}
        self._skipped = 0
        for link in path:
            if (kind := kind_of(link)) == "SkipBatchSampler":
                self._skipped += link.skip_batches
            elif kind in links:
                raise refusal("this loader was prepared twice")
            elif kind:
                links[kind] = link
        self._shard = links.pop("BatchSamplerShard", None)
        self._dispatcher = links.pop("DataLoaderDispatcher", None)
        self._loader = links.pop("DataLoaderShard", self._dispatcher)
        if links:
            raise unexpected(f"found {', '.join(links)}")
        if getattr(self._loader, "use_stateful_dataloader", False):
            raise refusal(
                "use_stateful_dataloader=True saves no epoch, and reads ahead before one is set"
            )
        self._reshards = self._shard is not None or self._dispatcher is not None
        others = [link for link in path[:-1] if not kind_of(link)]
        batcher: Any = others[0] if others else None
        self._batcher = batcher
        is_ours = isinstance(batcher, Hosted) and dealer_of(batcher).run is self._run
        is_torchs = getattr(type(batcher), "__iter__", None) is BatchSampler.__iter__
        is_known = len(others) == 1 and (is_ours or is_torchs)
        #: How many of a pass's steps make one of the loop's batches, if that is known.
        self._steps_a_batch: int | None = 1 if is_known or not others else None
        if is_known and not is_ours and not self._reshards:
            self._steps_a_batch = batcher.batch_size
        has_mesh = bool(meshes()) or getattr(self._loader, "torch_device_mesh", None) is not None
        if self._reshards:
            if not is_known:
                raise foreign(batcher)
            if not path[-1].pad:
                raise ValueError(
                    "pad=False would leave accelerate's processes with different batch counts: "
                    "leave it out, since gather_for_metrics drops the padding"
                )
            self._agree_on_topology(is_ours, has_mesh)
        elif self._loader is not None and has_mesh:
            self._run.topology.adopt(1, 0, is_binding=True)

    def _agree_on_topology(self, is_ours: bool, has_mesh: bool) -> None:
        topology, batcher, is_dispatched = self._run.topology, self._batcher, self._shard is None
        if not is_dispatched:
            lookups.check_slicing(self._shard.__class__)
        counts = self._dispatcher.state if is_dispatched else self._shard
        self._processes: int = counts.num_processes
        self._process: int = counts.process_index
        self._split: bool = (self._dispatcher if is_dispatched else self._shard).split_batches
        self._even: bool = is_dispatched or self._shard.even_batches
        self._cuts_batches = is_dispatched or self._split
        topology.adopt(self._processes, self._process, is_binding=has_mesh)
        if is_ours:
            batching = dealer_of(batcher).batching
        else:
            batching = Fixed(self._run.order, batcher.batch_size, batcher.drop_last)
        self._batch_size = batching.batch_size
        if self._cuts_batches:
            option = "dispatch_batches" if is_dispatched else "split_batches"
            if (own := topology.resolve()) != (self._processes, self._process):
                raise ValueError(
                    f"{option}=True shares batches among {self._processes} processes, but the "
                    f"sampler has num_replicas={own.replicas}, "
                    f"rank={own.rank}: leave those out, or turn {option} off"
                )
            self._batch_size = batching.share(self._processes if self._split else 1, option)
        if not self._even and batching.batch_size is None:  # One that needs its padding raises.
            self._dealer.whole_epoch(self._dealer.layout(topology.resolve()).without_padding())
        if is_dispatched and has_mesh:
            raise ValueError("dispatch_batches=True is not supported on a device mesh: turn it off")

    def layout(self) -> Layout:
        run, shard = self._run, self._run.topology.resolve()
        if not self._reshards or (size := self._batch_size) is None:
            return self._dealer.layout(shard)
        full = Fixed(run.order, size, self._batcher.drop_last, full_batches=True)
        layout = run.layout(full, shard)
        if self._shard is None:  # The dispatcher pads by itself, and trims only its own padding.
            return Layout(1, 0, size * self._processes, "drop" if layout.tail == "drop" else "pad")
        return layout.with_padding_last()

    def length(self) -> int:
        """How many items `open` gives for a whole epoch."""
        plan = self._dealer.whole_epoch(self.layout())
        loop = loops.loop_of(self._dealer.cursor.current)
        if at := loop and loop.latest_step():  # At its last batch, the sampler has moved on.
            plan = plan.batching.plan(plan.layout, Position(at[0].start.epoch))
        if not self._reshards or not plan.steps:
            return plan.steps
        first, last = (self._items(plan, step) for step in (0, plan.steps - 1))
        return first * (plan.steps - 1) + last

    def _items(self, plan: Plan, step: int) -> int:
        if not self._gives_samples and self._even and not self._cuts_batches:
            return self._processes  # without packing a token batch
        batches = self._step(plan, step, plan.batch(step))
        return sum(map(len, batches)) if self._gives_samples else len(batches)

    def open(self) -> tuple[Pass, Iterator[Iterable[Any]]]:
        run, layout, size = self._run, self.layout(), self._steps_a_batch
        frame = None if self._loader is None else loops.frame_of(self._loader)
        if frame:
            if loaded := self._dealer.cursor.resuming:  # A loop that a load ended was counted too.
                self._loader.iteration = loaded.epoch + loaded.finished
            # Read here, because after skip_first_batches its set_epoch no longer reaches us.
            run.follow_host(id(self._loader), self._loader.iteration)
        # A load in mid-loop begins another pass, long after the batches were skipped.
        skips = self._skipped and not (frame and loops.loop_in(frame)) and self._skip(layout)
        if self._reshards:
            schedulers.check(self._dealer, layout)
        checkpoints.note_ulysses(run, layout)
        pass_ = self._dealer.begin(layout, call_site())
        if frame and size:
            loop = loops.Loop(frame, run, pass_, size)
            if self._shard is not None and self._even:
                gathering.STEPS[self._loader] = loop.latest_step
        return pass_, self._chunks(pass_, bool(skips))

    def _skip(self, layout: Layout) -> bool:
        """Moves past the first batches of the epoch, unless it already is. False: it cannot."""
        dealer, loaded, size = self._dealer, self._dealer.cursor.resuming, self._steps_a_batch
        steps = self._skipped * (size or 1)
        if loaded and loaded.finished and dealer.cursor.requested is None:
            dealer.set_epoch(loaded.epoch)  # All of that epoch is being skipped, and not the next.
            least = size if size and getattr(self._batcher, "drop_last", False) else 1
            if dealer.whole_epoch(layout).steps - steps >= least:
                dealer.set_epoch(loaded.epoch + 1)
        done = dealer.steps_done(layout)
        is_past = size is not None and -(-done // size) >= self._skipped
        if not is_past and (loaded or (done and size is None)):
            raise ValueError(
                f"the loader already resumes at its place, so skip_first_batches({self._skipped}) "
                "would skip unseen data: leave it out"
            )
        if size and not is_past:
            dealer.seek(dealer.upcoming(layout).position_after(steps - done))
        return size is not None

    def _chunks(self, pass_: Pass, skips: bool) -> Iterator[Iterable[Any]]:
        plan = pass_.plan
        if skips and plan.has_step(0):  # Stand-ins, for `skip_first_batches` to throw away
            copies = self._processes if self._shard is not None and not self._split else 1
            rows = getattr(self._batcher, "batch_size", None) or 1
            stand_ins = ([0] * rows for _ in range(self._skipped * copies))
            yield chain.from_iterable(stand_ins) if self._gives_samples else stand_ins
        if self._reshards:
            for step, batch in enumerate(self._dealer.batches(plan)):
                pass_.steps += 1
                batches = self._step(plan, step, batch)
                yield chain.from_iterable(batches) if self._gives_samples else batches
        else:
            yield from self._dealer.chunks(pass_)
        if self._loader is not None and self._dispatcher is None:
            # `gather_for_metrics` would guess where the padding starts, from `len(dataset)`.
            keep = gathering.rows_to_keep(plan, self._run.topology)
            self._loader.remainder = keep if not self._reshards or self._even else 0

    def _step(self, plan: Plan, step: int, batch: list[int]) -> list[list[int]]:
        """The batches to give accelerate for one of this rank's."""
        if self._shard is None:
            if step == 0 and 2 * len(batch) < self._processes:
                raise refusal(f"dispatch_batches=True cannot pad {len(batch)} samples that far")
            rows, size = batch, self._batcher.batch_size
        else:
            real = len(batch) if self._even else plan.real_rows(step)
            copies = [batch] * self._processes
            if real < len(batch):  # even_batches=False: the stream ends inside this rank's slot
                copies = [*copies[: self._process], batch[:real]] if real else []
            if not self._split:
                return copies
            rows, size = list(chain.from_iterable(copies)), self._batcher.batch_size
        return [rows[start : start + size] for start in range(0, len(rows), size)]
