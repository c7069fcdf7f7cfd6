"""Our loader, doing for an Accelerator what its own wrapper would. Two adapters build on it."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.utils.data
from accelerate import Accelerator
from accelerate.utils import send_to_device

from shardeck._base.checks import show
from shardeck._hosts.accelerate import is_skipping_batches
from shardeck._hosts.accelerate_wrapper import rows_to_keep
from shardeck._plans.base import Pass
from shardeck._plans.layout import Layout
from shardeck._run.host import Host, reader_of
from shardeck._run.reader import LoaderReader, Reader
from shardeck._torch.batch_samplers.base import BatchSource
from shardeck._torch.batch_samplers.fixed import DistributedBatchSampler
from shardeck._torch.loader.iterator import LoaderIterator
from shardeck._torch.loader.loader import DataLoader
from shardeck._torch.samplers.base import Sampler

_WORKER_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order"),
)

_Loader = TypeVar("_Loader", bound="PreparedLoader")


class Prepared(Host):
    """An Accelerator that was handed our loader."""

    def __init__(self, accelerator: Accelerator, dataset: Any) -> None:
        self.accelerator, self._dataset = accelerator, dataset
        self._keeps_padding = accelerator.even_batches

    def layout(self, reader: Reader) -> Layout:
        layout = super().layout(reader)
        return layout if self._keeps_padding else layout.without_padding()

    def note_inspection(self, reader: LoaderReader) -> None:
        if is_skipping_batches():
            raise ValueError(
                "leave out skip_first_batches: load_state already puts this loader in its "
                "place, and loader.batch_sampler.seek(step) moves it without reading"
            )

    def batches(self, plan: Pass, batches: Iterator[list[int]]) -> Iterator[list[int]]:
        if hasattr(self._dataset, "set_epoch"):  # as accelerate's own loader does
            self._dataset.set_epoch(plan.start.epoch)
        return batches


class PreparedLoader(DataLoader[Any]):
    """Places batches on the device, and tells the Accelerator which is last and what is padding."""

    _is_accelerate_prepared = True
    _given_host: Prepared

    @property
    def total_batch_size(self) -> int | None:
        """The global batch size, or None for token batches."""
        return self.batch_size and self.batch_size * self.sampler.num_replicas

    @property
    def total_dataset_length(self) -> int:
        """The samples in an epoch."""
        return self._reader.stream.order.size

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return _PreparedIterator(self, self._reader, self._begin, self._given_host.accelerator)


def build(cls: type[_Loader], host: Prepared, template: Any, batches: BatchSource) -> _Loader:
    """A loader with `template`'s dataset and workers, over `batches`."""
    accelerator, feed = host.accelerator, reader_of(batches).feed
    if accelerator.dispatch_batches:
        raise ValueError("dispatch_batches=True is not supported: each process reads its share")
    feed.stream.topology.adopt(*_data_parallel(accelerator), is_binding=True)
    batching = feed.batching
    if (adapted := batching.with_padding_last()) is not batching:
        batches = copy.copy(batches)
        reader_of(batches).feed.batching = adapted
    if accelerator.split_batches:
        share = batching.share(batches.sampler.num_replicas, "split_batches")
        batches.batch_size = share
    settings = {name: getattr(template, name) for name in _WORKER_SETTINGS}
    loader = cls(template.dataset, batch_sampler=batches, **settings)
    vars(loader).update(_given_host=host)
    return loader


def forget(accelerator: Accelerator, loader: object) -> None:
    """Takes a loader that was prepared only to look at out of the Accelerator's checkpoints."""
    prepared = accelerator._dataloaders  # noqa: SLF001 (it has no public way out)
    prepared[:] = [other for other in prepared if other is not loader]


def batches_of(loader: Any) -> BatchSource:
    """The shardeck batch sampler that a loader has, or that its arguments amount to."""
    if isinstance(loader, torch.utils.data.DataLoader):
        if isinstance(loader.batch_sampler, BatchSource):
            return loader.batch_sampler
        if isinstance(loader.sampler, Sampler) and loader.batch_size is not None:
            return DistributedBatchSampler(loader.sampler, loader.batch_size, loader.drop_last)
        if isinstance(loader.sampler, Sampler | BatchSource):
            raise ValueError("batch_size=None is not supported: pass batches as batch_sampler=")
    raise TypeError(
        "loader must be a shardeck.DataLoader, or a torch DataLoader over a shardeck sampler, "
        f"that accelerate has not prepared; got {show(loader)}"
    )


def _data_parallel(accelerator: Accelerator) -> tuple[int, int]:
    """(replicas, rank), from how accelerate shards a stand-in. Only it knows every mesh's rules."""
    size = accelerator.num_processes
    stand_in = torch.utils.data.DataLoader(range(size), batch_size=size)  # type: ignore[arg-type, var-annotated]
    prepared = accelerator.prepare_data_loader(stand_in)
    forget(accelerator, prepared)
    shard = prepared.batch_sampler
    return (1, 0) if shard is stand_in.batch_sampler else (shard.num_processes, shard.process_index)


class _Status:
    """All that accelerate's GradientState reads from its active loader."""

    end_of_dataloader = False
    remainder = 0


class _PreparedIterator(LoaderIterator):
    """Unlike accelerate's it does not read a batch ahead, so the saved position is exact."""

    def __init__(
        self, loader: PreparedLoader, reader: LoaderReader, begin: Any, accelerator: Accelerator
    ) -> None:
        super().__init__(loader, reader, begin)
        self._accelerator = accelerator
        self._status = _Status()
        self._leave: Any = None

    def __next__(self) -> Any:
        accelerator, status = self._accelerator, self._status
        try:
            batch = super().__next__()
        except StopIteration:
            if self._leave is not None:
                self._leave()
            raise
        if self._leave is None or not self._leave.alive:
            state = accelerator.gradient_state
            state._add_dataloader(status)  # noqa: SLF001 (as accelerate's own loader does)
            # Also when the pass is abandoned, or it would hide the end of an enclosing one.
            self._leave = weakref.finalize(self, state._remove_dataloader, status)  # noqa: SLF001 (likewise)
            self._leave.atexit = False
        assert self._progress is not None
        status.end_of_dataloader = self._progress.finished
        if status.end_of_dataloader:
            status.remainder = rows_to_keep(self._progress.plan, self._reader.stream.topology)
        if not accelerator.device_placement:
            return batch
        return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
