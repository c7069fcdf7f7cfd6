"""Our loader, doing for an Accelerator what its own wrapper would. Two adapters build on it."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.utils.data
from accelerate import Accelerator
from accelerate.utils import send_to_device

from shardeck._torch.batch_samplers import BatchSource, DistributedBatchSampler
from shardeck._base.checks import show
from shardeck._hosts import callers
from shardeck._hosts.accelerate import rows_to_keep, share_of
from shardeck._torch.loader import DataLoader
from shardeck._torch.loader_iterator import LoaderIterator
from shardeck._plans.passes import Pass
from shardeck._torch.samplers.base import Sampler

_WORKER_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order"),
)

_Self = TypeVar("_Self", bound="PreparedLoader")


class PreparedLoader(DataLoader[Any]):
    """Places batches on the device, and tells the Accelerator which is last and what is padding."""

    _is_accelerate_prepared = True
    _accelerator: Accelerator

    @classmethod
    def _build(
        cls: type[_Self], accelerator: Accelerator, template: Any, batches: BatchSource
    ) -> _Self:
        """A loader with `template`'s dataset and workers, over `batches`."""
        if accelerator.dispatch_batches:
            raise ValueError("dispatch_batches=True is not supported: each process reads its share")
        batches.sampler._topology.adopt(*_data_parallel(accelerator), is_binding=True)
        if isinstance(batches, DistributedBatchSampler):
            batches = copy.copy(batches)
            batches._padding_last = True
        if accelerator.split_batches:
            share = share_of(batches, batches.sampler.num_replicas, "split_batches")
            batches.batch_size = share  # type: ignore[attr-defined]
        settings = {name: getattr(template, name) for name in _WORKER_SETTINGS}
        loader = cls(template.dataset, batch_sampler=batches, **settings)
        loader._accelerator = accelerator
        loader._omits_padding = not accelerator.even_batches
        return loader

    @property
    def sampler(self) -> Sampler:
        """The shardeck sampler underneath."""
        for frame in callers("accelerate", depth=4):
            if frame.f_code.co_name == "skip_first_batches":
                raise ValueError(
                    "leave out skip_first_batches: load_state already puts this loader in its "
                    "place, and loader.batch_sampler.seek(step) moves it without reading"
                )
        return super().sampler

    @sampler.setter
    def sampler(self, placeholder: object) -> None:
        """Only torch's constructor gets this far."""

    @property
    def total_batch_size(self) -> int | None:
        """The global batch size, or None for token batches."""
        return self.batch_size and self.batch_size * self.sampler.num_replicas

    @property
    def total_dataset_length(self) -> int:
        """The samples in an epoch."""
        return self.sampler._order.size

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return _PreparedIterator(self)

    def _index_batches(self, plan: Pass) -> Iterator[list[int]]:
        if hasattr(self.dataset, "set_epoch"):  # as accelerate's own loader does
            self.dataset.set_epoch(plan.start.epoch)
        return super()._index_batches(plan)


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
    accelerator._dataloaders.pop()
    shard = prepared.batch_sampler
    return (1, 0) if shard is stand_in.batch_sampler else (shard.num_processes, shard.process_index)


class _Status:
    """All that accelerate's GradientState reads from its active loader."""

    end_of_dataloader = False
    remainder = 0


class _PreparedIterator(LoaderIterator):
    """Unlike accelerate's it does not read a batch ahead, so the saved position is exact."""

    def __init__(self, loader: PreparedLoader) -> None:
        super().__init__(loader)
        self._accelerator = loader._accelerator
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
            state._add_dataloader(status)
            # Also when the pass is abandoned, or it would hide the end of an enclosing one.
            self._leave = weakref.finalize(self, state._remove_dataloader, status)
            self._leave.atexit = False
        assert self._progress is not None
        status.end_of_dataloader = self._progress.finished
        if status.end_of_dataloader:
            status.remainder = rows_to_keep(self._progress.plan)
        if not accelerator.device_placement:
            return batch
        return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
