"""torch's DataLoader, sharded, counting what the training loop has really received."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.utils.data

from shardeck._batching import BatchSource
from shardeck._cursor import Progress
from shardeck._hosts import accelerate, lightning
from shardeck._loader_arguments import Sharding, resolve_batches
from shardeck._loader_iterator import LoaderIterator
from shardeck._passes import Layout, Pass
from shardeck._samplers.base import Sampler
from shardeck._state import Place

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_Sample]):
    """torch's `DataLoader`, sharded across ranks, reshuffled each epoch and exactly resumable.

    Once it has handed out an epoch's last batch, its next pass is the next epoch. An abandoned pass
    restarts where it began.

    It takes torch's arguments, with `sampler` and `batch_sampler` limited to shardeck's, then
    `DistributedSampler`'s `seed`, `num_replicas`, `rank` and `group`. The order depends on `seed`
    alone: `generator` seeds only the workers.
    """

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
        if not in_order:
            raise ValueError("in_order=False would make the loader's position meaningless")
        given = lightning.unwrap_prediction_batches(batch_sampler)
        # Lightning's `predict` would return padding as predictions.
        self._omits_padding = given is not batch_sampler
        sharding = Sharding(seed, num_replicas, rank, group)
        batches = resolve_batches(dataset, batch_size, shuffle, sampler, given, drop_last, sharding)
        self._batches = batches
        self._was_replaced = False
        self._progress: Progress | None = None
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
            batch_size=getattr(batches, "batch_size", None),
            drop_last=getattr(batches, "drop_last", batches.sampler.drop_last),
        )
        self.shuffle = shuffle
        self.seed, self.num_replicas, self.rank, self.group = Sharding.of(batches.sampler)

    @property
    def sampler(self) -> Sampler:
        """The shardeck sampler underneath."""
        sampler = self._batches.sampler
        # Reading this is the one thing that both frameworks do while they take a loader over.
        lightning.share_fabric_topology(sampler._topology)
        self._was_replaced |= accelerate.is_preparing(sampler)
        return sampler

    @sampler.setter
    def sampler(self, placeholder: object) -> None:
        """Only torch's constructor gets this far."""

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a load."""
        if self._omits_padding:
            return self._batches._whole_epoch(self._layout()).steps
        return len(self._batches)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return LoaderIterator(self)

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass; or of the next, after `set_epoch` or a load."""
        return self._batches.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass."""
        sampler = self._batches.sampler
        sampler._cursor.set_epoch(sampler._order.check_epoch(epoch), loader=True)

    @property
    def remaining(self) -> int:
        """How many batches the next pass yields."""
        return self._upcoming().steps

    @property
    def batch_num_real(self) -> int:
        """How many rows of the batch just yielded are not padding. They come first; it may be 0."""
        self._check_not_replaced()
        if self._progress is None or not self._progress.steps:
            raise RuntimeError("batch_num_real is not known before the first batch")
        return self._progress.plan.real_rows(self._progress.steps - 1)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop received, whatever workers prefetched."""
        self._check_not_replaced()
        return self._batches._save(loader=True)

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Makes the next pass continue a saved one, under any ranks, batch size and workers."""
        self._check_not_replaced()
        self._batches.load_state_dict(state_dict, remix=remix)

    def _check_not_replaced(self) -> None:
        if self._was_replaced:
            raise RuntimeError(
                "accelerator.prepare replaced this loader with its own, so this one does not know "
                f"what the loop has received. Use {accelerate.HELPER} instead"
            )

    def _layout(self) -> Layout:
        lightning.share_topology(self._batches.sampler._topology)
        layout = self._batches._layout()
        if self._omits_padding and layout.tail != "drop":
            return layout._replace(tail="uneven")
        return layout

    def _upcoming(self) -> Pass:
        start = self._batches.sampler._cursor.upcoming(loader=True)
        return self._batches._plan(self._layout(), start)

    def _steps_done(self) -> int:
        """How many of a whole epoch's batches the next pass leaves out."""
        plan = self._upcoming()
        if not plan.start.position:
            return 0
        return self._batches._plan(plan.layout, Place(plan.start.epoch)).steps - plan.steps

    def _index_batches(self, plan: Pass) -> Iterator[list[int]]:
        return plan.batches()

    def _begin(self) -> tuple[Progress, Iterator[Any]]:
        lightning.follow_trainer(self)
        progress = self._progress = self._batches._begin(self._layout(), loader=True)
        self._batches._lent = self._index_batches(progress.plan)
        try:
            return progress, super().__iter__()
        finally:
            self._batches._lent = None
