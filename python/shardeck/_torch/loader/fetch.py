"""From draws to collated batches, here or inside torch's iterator."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, default_collate, get_worker_info

from shardeck._base import changed
from shardeck._run import LoaderDealer
from shardeck._sources import EXPECTED, Draws, Source, seeding, source_of, source_to_stack
from shardeck._torch.loader.read_ahead import Announced, ReadAhead


class Listed(list[int]):
    """A request as the list of its indices, for a host that records them."""

    def __init__(self, request: Draws | Announced) -> None:
        super().__init__((request if isinstance(request, Draws) else request.draws).as_list())
        self.request = request


class Fetcher:
    """It takes the dataset's place inside torch's iterator, and gives batches already collated."""

    def __init__(self, loader: Any, dealer: LoaderDealer, workers: int) -> None:
        self._dataset, self._collate_fn = loader.dataset, loader.collate_fn
        self._worker_init_fn, self._expected = loader.worker_init_fn, dealer.run.expected
        self._ahead = ReadAhead(dealer.read_stats, workers) if dealer.read_stats else None

    def start(self, worker: int) -> None:
        # A worker's own code expects to find the real dataset there.
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)

    @cached_property
    def _source(self) -> Source:
        """Found late, since `worker_init_fn` may change the dataset."""
        stacks = self._collate_fn is default_collate
        return source_to_stack(self._dataset) if stacks else source_of(self._dataset)

    @cached_property
    def stack(self) -> Callable[[Draws], Any] | None:
        """The whole fetch, if it runs none of the user's code."""
        is_pure = self._collate_fn is default_collate and self._source.is_pure
        return self._source.fetch_stacked if is_pure else None

    def __getitems__(self, request: Any) -> Any:
        request = request.request if type(request) is Listed else request
        fetch = self.stack or self._collated
        return fetch(request) if self._ahead is None else self._ahead(request, self._source, fetch)

    def _collated(self, draws: Draws) -> Any:
        expected = self._expected
        outer = EXPECTED.set(expected._replace(counts=draws.counts) if draws.counts else expected)
        try:
            if draws.seeds is None:
                return self._collate_fn(self._source.fetch(draws))
            with seeding.keeping_generators() if get_worker_info() is None else nullcontext():
                items = self._source.fetch(draws)
                seeding.seed_generators(draws.collation_seed)
                return self._collate_fn(items)
        finally:
            EXPECTED.reset(outer)


def torch_iterator(loader: Any, dealer: LoaderDealer, **settings: Any) -> Any:
    """torch's iterator, over a copy of the loader that has a fetcher and these settings."""
    fetcher = Fetcher(loader, dealer, settings.get("num_workers", loader.num_workers))
    settings |= {"dataset": fetcher, "collate_fn": _unchanged, "worker_init_fn": fetcher.start}
    return stock_iterator(changed(loader, **settings))


def stock_iterator(loader: Any) -> Any:
    return DataLoader._get_iterator(loader)  # noqa: SLF001 (the method that our loader overrides)


def _unchanged(batch: Any) -> Any:
    return batch
