"""Staying right under plain `accelerator.prepare`, which shards every loader it is given.

Its `BatchSamplerShard` keeps one batch in every P. So it is fed this rank's own batch P times, and
whichever it keeps is right. Its dispatcher reads on one process only, and is fed the global order.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler, IterableDataset

from shardeck._hosts import callers
from shardeck._plans.passes import Layout, Pass
from shardeck._run.progress import Progress
from shardeck._torch.topology import has_peers

if TYPE_CHECKING:
    from shardeck._torch.samplers.base import Sampler
    from shardeck._torch.source import Source

HELPER = "shardeck.integrations.accelerate.prepare(accelerator, loader)"

# Frames between a sampler's method and its caller: ours, and a few subclasses' overrides.
_NEAR = 8


def _refusal(problem: str) -> ValueError:
    return ValueError(f"{problem}. Use {HELPER} instead of accelerator.prepare(loader)")


def _unexpected(detail: str) -> RuntimeError:
    version = sys.modules["accelerate"].__version__
    return RuntimeError(
        f"accelerate {version} does not wrap this sampler as shardeck expects ({detail}), so the "
        f"data could be sharded twice. Use {HELPER}"
    )


def _setting(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise _unexpected(f"{type(owner).__name__} has no {name}")
    return getattr(owner, name)


def _kind(link: object) -> str | None:
    """The name of `link`'s class, if that is accelerate's or derives from one of its."""
    ours = (cls for cls in type(link).__mro__ if cls.__module__.startswith("accelerate."))
    return type(link).__name__ if next(ours, None) else None


def _path(owner: object, sampler: Sampler, depth: int = 8) -> list[Any]:
    """The objects from `owner` down to `sampler`, or nothing if there is no such chain."""
    if owner is sampler:
        return [sampler]
    for name in ("batch_sampler", "sampler") if depth and owner is not None else ():
        if rest := _path(getattr(owner, name, None), sampler, depth - 1):
            return [owner, *rest]
    return []


def is_counting(sampler: Sampler) -> bool:
    """Whether a `set_epoch` comes from a prepared loader's own count of passes, not the user."""
    frames = callers("accelerate", depth=_NEAR)
    if not any(
        frame.f_code.co_name == "__iter__" and _path(frame.f_locals.get("self"), sampler)
        for frame in frames
    ):
        return False
    find_wrapper(sampler, sampler)  # A dispatcher reads on one process, but all should refuse.
    return True


def is_preparing(sampler: Sampler) -> bool:
    """Whether accelerate is reading our loader's attributes, in order to replace it."""
    for frame in callers("accelerate", depth=4):
        if frame.f_code.co_name == "prepare_data_loader":
            # A mesh with one data replica leaves no trace on the loader that comes out.
            if frame.f_locals.get("torch_device_mesh") and frame.f_locals["num_processes"] == 1:
                sampler._topology.adopt(1, 0, is_binding=True)
            return True
    return False


def find_wrapper(sampler: Sampler, source: Source) -> Wrapper | None:
    """What accelerate has put around `sampler`, if that is who is calling."""
    path: list[Any] = []
    for frame in callers("accelerate"):
        owner = frame.f_locals.get("self")
        kind, found = _kind(owner), _path(owner, sampler)
        if found and kind:
            path = max(path, found, key=len)
        elif kind == "BatchSamplerShard":
            raise _foreign(getattr(owner, "batch_sampler", None))
        elif _shards_a_stream(owner) and sampler.num_replicas > 1:
            raise ValueError(
                "accelerate shards this IterableDataset, and so does the shardeck sampler in it: "
                "give the sampler num_replicas=1, or do not prepare the loader"
            )
        elif kind == "DataLoaderDispatcher" and sampler.num_replicas > 1:
            raise _foreign(getattr(owner, "batch_sampler", None))
    return Wrapper(path, source) if path else None


def _shards_a_stream(owner: Any) -> bool:
    shards = _kind(owner) in ("IterableDatasetShard", "DataLoaderDispatcher")
    return shards and isinstance(owner.dataset, IterableDataset)


def _foreign(batch_sampler: object) -> ValueError:
    return ValueError(
        f"accelerate would shard the batches of {type(batch_sampler).__name__} a second time: "
        "batch with batch_size= or a shardeck batch sampler, or do not prepare the loader"
    )


@cache
def _check_slicing(shard_class: Any) -> None:
    """Tries the class on a known input, since everything here rests on how it slices."""
    batches = BatchSampler(range(9), 2, False)
    try:
        kept = [list(shard_class(batches, 2, 0, split, False)) for split in (False, True)]
    except Exception as error:
        raise _unexpected(f"BatchSamplerShard raised {error!r}") from error
    if kept != [[[0, 1], [4, 5], [8]], [[0], [2], [4], [6], [8]]]:
        raise _unexpected(f"BatchSamplerShard kept {kept}")


def _has_mesh(loader: object) -> bool:
    state = getattr(sys.modules["accelerate"].state.AcceleratorState, "_shared_state", {})
    meshes = (state.get("device_mesh"), state.get("ds_device_mesh"))
    return any(mesh is not None for mesh in (*meshes, getattr(loader, "torch_device_mesh", None)))


class Wrapper:
    """accelerate's objects around one sampler, and the stream that they need."""

    def __init__(self, path: list[Any], source: Source) -> None:
        self._source, self._sampler = source, source._root
        links: dict[str, Any] = {}
        for link in path:
            if kind := _kind(link):
                if kind in links and kind != "SkipBatchSampler":
                    raise _refusal("this loader was prepared twice")
                links[kind] = link
        self._skipped = getattr(links.pop("SkipBatchSampler", None), "skip_batches", 0)
        self._shard = links.pop("BatchSamplerShard", None)
        self._dispatcher = links.pop("DataLoaderDispatcher", None)
        self._loader = links.pop("DataLoaderShard", self._dispatcher)
        if links:
            raise _unexpected(f"found {', '.join(links)}")
        if getattr(self._loader, "use_stateful_dataloader", False):
            raise _refusal(
                "use_stateful_dataloader=True saves no epoch, and reads ahead before one is set"
            )
        self.reshards = self._shard is not None or self._dispatcher is not None
        if self.reshards:
            self._batcher = self._find_batcher([link for link in path[:-1] if not _kind(link)])
            self._agree_on_topology()
        elif self._loader is not None and _has_mesh(self._loader):
            self._sampler._topology.adopt(1, 0, is_binding=True)

    def _find_batcher(self, links: list[Any]) -> Any:
        batcher: Any = links[0] if links else None
        is_ours = getattr(batcher, "_root", None) is self._sampler
        if len(links) != 1 or not (is_ours or type(batcher).__iter__ is BatchSampler.__iter__):
            raise _foreign(batcher)
        if not self._sampler.pad:
            raise ValueError(
                "pad=False would leave accelerate's processes with different batch counts: "
                "leave it out, since gather_for_metrics drops the padding"
            )
        return batcher

    def _agree_on_topology(self) -> None:
        if self._shard is not None:
            _check_slicing(self._shard.__class__)
        counts = self._shard if self._shard is not None else _setting(self._dispatcher, "state")
        self._processes: int = _setting(counts, "num_processes")
        self._process: int = _setting(counts, "process_index")
        cutter = self._shard if self._shard is not None else self._dispatcher
        self._split: bool = _setting(cutter, "split_batches")
        self._even: bool = self._shard is None or _setting(self._shard, "even_batches")
        has_mesh, topology = _has_mesh(self._loader), self._sampler._topology
        topology.adopt(self._processes, self._process, is_binding=has_mesh)
        option = "dispatch_batches" if self._shard is None else "split_batches"
        self._cuts_batches = self._shard is None or self._split
        self._batch_size: int | None = getattr(self._batcher, "batch_size", None)
        if self._cuts_batches:
            if topology.resolve() != (self._processes, self._process):
                raise ValueError(
                    f"{option}=True shares batches among {self._processes} processes, but the "
                    f"sampler has num_replicas={self._sampler.num_replicas}, "
                    f"rank={self._sampler.rank}: leave those out, or turn {option} off"
                )
            self._batch_size = share_of(
                self._batcher, self._processes if self._split else 1, option
            )
        if self._shard is None and has_mesh:
            raise ValueError("dispatch_batches=True is not supported on a device mesh: turn it off")

    def layout(self) -> Layout:
        size = self._batch_size
        if size is None:
            return self._source._layout()
        layout = self._sampler._batch_layout(size, self._batcher.drop_last, full_batches=True)
        if self._shard is None:  # The dispatcher pads by itself, and trims only its own padding.
            return Layout(1, 0, size * self._processes, "drop" if layout.tail == "drop" else "pad")
        return layout.with_padding_last()

    def length(self, plan: Pass) -> int:
        """How many items `_runs` gives for a pass."""
        if not plan.steps:
            return 0
        first, last = (self._items(plan, step) for step in (0, plan.steps - 1))
        return first * (plan.steps - 1) + last

    def _items(self, plan: Pass, step: int) -> int:
        if self._source is not self._sampler and self._even and not self._cuts_batches:
            return self._processes  # without packing a token batch
        batches = self._step(plan, step, plan.batch(step))
        return sum(map(len, batches)) if self._source is self._sampler else len(batches)

    def open(self) -> tuple[Progress, Iterator[Iterable[Any]]]:
        cursor = self._sampler._cursors.own
        if self._loader is not None:
            # Read here, because after skip_first_batches its set_epoch no longer reaches us.
            cursor.follow(id(self._loader), _setting(self._loader, "iteration"))
        if self._skipped and (position := cursor.upcoming().position):
            raise ValueError(
                f"the loaded state already resumes at position {position}, so "
                f"skip_first_batches({self._skipped}) would skip unseen data: leave it out"
            )
        layout = self.layout() if self.reshards else self._source._layout()
        progress = self._source._begin(layout, cursor)
        runs = self._runs(progress) if self.reshards else self._source._runs(progress)
        return progress, chain(runs, self._finish(progress.plan))

    def _runs(self, progress: Progress) -> Iterator[Iterable[Any]]:
        plan = progress.plan
        for step, batch in enumerate(plan.batches()):
            progress.steps += 1
            batches = self._step(plan, step, batch)
            yield chain.from_iterable(batches) if self._source is self._sampler else batches

    def _step(self, plan: Pass, step: int, batch: list[int]) -> list[list[int]]:
        """The batches to give accelerate for one of this rank's."""
        if self._shard is None:
            if step == 0 and 2 * len(batch) < self._processes:
                raise _refusal(f"dispatch_batches=True cannot pad {len(batch)} samples that far")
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

    def _finish(self, plan: Pass) -> Iterator[Iterable[Any]]:
        """Tells `gather_for_metrics` where the padding starts: it guesses from `len(dataset)`."""
        if self._loader is not None and self._dispatcher is None:
            is_padded = not self.reshards or self._even
            self._loader.remainder = rows_to_keep(plan) if is_padded else 0
        yield from ()


def share_of(batcher: Any, processes: int, option: str) -> int:
    """One process's rows, when `option` cuts each batch among so many."""
    if not hasattr(batcher, "batch_size"):
        raise ValueError(f"{option}=True cannot cut token batches: turn it off")
    size: int = batcher.batch_size
    if size % processes:
        raise ValueError(
            f"split_batches=True cannot split batch_size={size} among {processes} processes"
        )
    return size // processes


def rows_to_keep(plan: Pass) -> int:
    """How many gathered rows of the last step accelerate should keep, or 0 for all of them."""
    # accelerate gathers from model-parallel peers too, and a cut would then lose real rows.
    return 0 if has_peers(plan.layout.replicas) else plan.rows_before_padding()
