"""From indices to collated batches: as torch does, in one indexing call, or under seeds."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, cast

from torch.utils.data import DataLoader, default_collate, get_worker_info

from shardeck._corpus import EXPECTED, Expected
from shardeck._implicit import dealer_of
from shardeck._plans import Plan
from shardeck._run import AnnouncingBatch, LoaderDealer, ReadStats
from shardeck._torch.fillers import can_fill
from shardeck._torch.loader.fast_path import fast_path_of
from shardeck._torch.loader.read_ahead import ReadAhead
from shardeck._torch.loader.seeding import SeededFetch, keeping_generators


def torch_iterator(loader: Any, **settings: Any) -> Any:
    """torch's iterator, over a loader whose settings are these for its sake."""
    fetch = _fast_fetch(loader) or _seeded_fetch(loader)
    if (stats := _read_stats(loader)) is not None:
        workers = settings.get("num_workers", loader.num_workers)
        fetch = ReadAhead(loader.dataset, fetch or _plain_fetch(loader), stats, workers)
    if fetch is not None:
        stand_in = _StandIn(loader.dataset, fetch, loader.worker_init_fn)
        settings.update(dataset=stand_in, collate_fn=_unchanged, worker_init_fn=stand_in.start)
    if loader.num_workers:
        own_start = settings.get("worker_init_fn", loader.worker_init_fn)
        settings["worker_init_fn"] = partial(_start, dealer_of(loader).run.expected, own_start)
    twin = copy.copy(loader) if settings else loader
    vars(twin).update(settings)
    return _stock_iterator(twin)


def _start(expected: Expected, worker_init_fn: Any, worker: int) -> None:
    if worker_init_fn is not None:
        worker_init_fn(worker)
    EXPECTED.set(expected)  # only now, since that function may look at any item


def fetch_here(loader: Any, batches: Iterator[list[int]], plan: Plan, first: int) -> Iterator[Any]:
    """A pass without workers. The batches are the plan's, from its step `first` on."""
    # torch's iterator takes longer over a batch than indexing does. It is made even where it is
    # not used, since the loop's random numbers depend on the seed that it draws.
    stock: Iterator[Any] = _stock_iterator(loader)
    whole, seeded = _fast_fetch(loader), _seeded_fetch(loader)
    if (stats := _read_stats(loader)) is not None:
        fetch = ReadAhead(loader.dataset, whole or seeded or _plain_fetch(loader), stats, 0)
        return watched(loader, map(fetch, cast(Iterator[AnnouncingBatch], batches)))
    if whole is not None:
        if can_fill(loader.dataset):
            return map(
                loader.dataset._stack,
                (list(zip(a.tolist(), b.tolist())) for a, b in plan.draws(first)),
            )  # noqa: SLF001 (as in fast_path_of)
        return map(whole, plan.arrays(first))
    return watched(loader, stock if seeded is None else map(seeded, batches))


def watched(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Tells the `Sequences` that these batches read in this process what the loader expects."""
    expected = dealer_of(loader).run.expected

    def fetch(_: None) -> Any:
        outer = EXPECTED.set(expected)
        try:
            return next(batches)
        finally:
            EXPECTED.reset(outer)

    return map(fetch, repeat(None))  # Unlike a generator, it goes on after an error.


def fetch_one(loader: Any, batch: list[int]) -> Any:
    # In a worker if the loop's batches are, since the dataset may rely on `worker_init_fn`.
    workers = {"num_workers": min(loader.num_workers, 1), "persistent_workers": False}
    if _read_stats(loader) is not None:
        batch = AnnouncingBatch(batch, later=[], is_first=True)
    with keeping_generators():
        return next(torch_iterator(loader, batch_sampler=[batch], generator=None, **workers))


def _stock_iterator(loader: Any) -> Any:
    return DataLoader._get_iterator(loader)  # noqa: SLF001 (the method that our loader overrides)


def _fast_fetch(loader: Any) -> Callable[[Any], Any] | None:
    """Data that comes in one piece has nothing random in it, and so never needs seeds."""
    return fast_path_of(loader.dataset) if loader.collate_fn is default_collate else None


def _seeded_fetch(loader: Any) -> Callable[[Any], Any] | None:
    return SeededFetch(loader.dataset, loader.collate_fn) if loader.seed_samples else None


def _plain_fetch(loader: Any) -> Callable[[Any], Any]:
    return partial(_collated, loader.dataset, loader.collate_fn)


def _collated(dataset: Any, collate_fn: Any, batch: list[int]) -> Any:
    """What torch does with a batch."""
    fetch = getattr(dataset, "__getitems__", None)
    return collate_fn(fetch(batch) if fetch else [dataset[index] for index in batch])


def _read_stats(loader: Any) -> ReadStats | None:
    return cast(LoaderDealer, dealer_of(loader)).read_stats


class _StandIn:
    """Takes a dataset's place inside torch's iterator, and gives batches already collated."""

    def __init__(self, dataset: Any, fetch: Callable[[Any], Any], worker_init_fn: Any) -> None:
        self._dataset, self._worker_init_fn = dataset, worker_init_fn
        self.__getitems__ = fetch

    def start(self, worker: int) -> None:
        # A worker's own code expects to find the real dataset there.
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)


def _unchanged(batch: Any) -> Any:
    return batch
