"""torch's DataLoader, sharded, counting what the training loop has really received."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.utils.data

from shardeck._base import checks
from shardeck._hosts.find import find_host, unwrap_batches
from shardeck._run.host import Host, Hosted, layout_of, reader_of
from shardeck._run.progress import Progress
from shardeck._run.reader import LoaderReader
from shardeck._torch.batch_samplers.base import BatchSource
from shardeck._torch.loader.arguments import Sharding, resolve_batches
from shardeck._torch.loader.iterator import LoaderIterator
from shardeck._torch.samplers.base import Sampler

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(Hosted, torch.utils.data.DataLoader[_Sample]):
    """torch's `DataLoader`, sharded across ranks, reshuffled each epoch and exactly resumable.

    Once it has handed out an epoch's last batch, its next pass is the next epoch. An abandoned pass
    restarts where it began.

    It takes torch's arguments, with `sampler` and `batch_sampler` limited to shardeck's, then
    `DistributedSampler`'s `seed`, `num_replicas`, `rank` and `group`. The order depends on `seed`
    alone: `generator` seeds only the workers.
    """

    _reader: LoaderReader

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler | None = None,
        batch_sampler: BatchSource | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        group: Any = None,
    ) -> None:
        if not checks.flag("in_order", in_order):
            raise ValueError("in_order=False would make the loader's position meaningless")
        given, self._given_host = unwrap_batches(batch_sampler)
        sharding = Sharding(seed, num_replicas, rank, group)
        batches = resolve_batches(dataset, batch_size, shuffle, sampler, given, drop_last, sharding)
        feed = reader_of(batches).feed
        self._sampler, self._reader = batches.sampler, LoaderReader(feed)
        super().__init__(
            dataset,
            batch_sampler=batches if given is batch_sampler else batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        # Beside a batch sampler torch reports placeholders, and then locks these attributes.
        vars(self).update(
            sampler=batches.sampler,
            batch_size=feed.batching.batch_size,
            drop_last=feed.batching.drop_last or batches.sampler.drop_last,
            shuffle=shuffle,
            **Sharding.of(batches.sampler)._asdict(),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shuffle", *Sharding._fields) and name in vars(self):
            raise ValueError(f"setting {name} would have no effect: build a new loader")
        super().__setattr__(name, value)

    @property
    def sampler(self) -> Sampler:
        """The shardeck sampler underneath."""
        self._host().note_inspection(self._reader)
        return self._sampler

    @sampler.setter
    def sampler(self, placeholder: object) -> None:
        """Only torch's constructor gets this far."""

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a load."""
        return self._host().length(self._reader)

    def __bool__(self) -> bool:
        # Python would ask for the length, which can take a pass over the data.
        return self._reader.whole_epoch(layout_of(self)).has_step(0)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return LoaderIterator(self, self._reader, self._begin)

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass; or of the next, after `set_epoch` or a load."""
        return self._reader.cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass."""
        self._reader.set_epoch(self._reader.stream.order.check_epoch(epoch))

    @property
    def remaining(self) -> int:
        """How many batches the next pass yields."""
        return self._reader.upcoming(layout_of(self)).steps

    @property
    def batch_num_real(self) -> int:
        """How many rows of the batch just yielded are not padding. They come first; it may be 0."""
        plan, step = self._reader.latest_step("batch_num_real")
        return plan.real_rows(step)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop received, whatever workers prefetched."""
        reader = self._reader
        reader.check_not_replaced()
        progress = reader.cursor.current
        if progress and progress.steps and (untrained := self._host().untrained_steps(reader)):
            return reader.feed.write(progress.plan.place_after(progress.steps - untrained))
        return reader.feed.write(reader.place())

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Makes the next pass continue a saved one, under any ranks, batch size and workers."""
        self._reader.check_not_replaced()
        with self._host().loading(self._reader):
            self._reader.feed.load(state_dict, remix)

    def _host(self) -> Host:
        return self._given_host or find_host()

    def _begin(self) -> tuple[Progress, Iterator[Any]] | None:
        reader, host = self._reader, self._host()
        if not host.before_pass(reader):
            return None
        if reader.progress is not None and self.persistent_workers:
            reader.progress.is_open = False
        progress = reader.begin(host.layout(reader))
        reader.feed.lent = host.batches(progress.plan, progress.plan.batches())
        try:
            return progress, super().__iter__()
        finally:
            reader.feed.lent = None
