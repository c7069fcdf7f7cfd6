"""torch's DataLoader, sharded, counting what the training loop has really received."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.utils.data

from shardeck._base import checks
from shardeck._torch.batch_samplers import BatchSource
from shardeck._run.cursor import Cursor
from shardeck._hosts import accelerate, fit_loop, lightning
from shardeck._torch.loader_arguments import Sharding, resolve_batches
from shardeck._torch.loader_iterator import LoaderIterator
from shardeck._plans.passes import Layout, Pass
from shardeck._run.progress import Progress
from shardeck._torch.samplers.base import Sampler
from shardeck._base.codec import Place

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
        if not checks.flag("in_order", in_order):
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
        self._batches._check_length_can_be_kept()
        return self._batches._plan(self._layout(), Place(self._epoch_to_count())).steps

    def _epoch_to_count(self) -> int:
        """Token batches vary by epoch: a loop asks about its own, and then about the next."""
        current = self._cursor.current
        is_over = current is not None and current.finished and not current.is_open
        return self._cursor.upcoming().epoch if is_over else self._cursor.epoch

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return LoaderIterator(self)

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass; or of the next, after `set_epoch` or a load."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass."""
        sampler = self._batches.sampler
        sampler._cursors.set_epoch(sampler._order.check_epoch(epoch), on_loader=True)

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
        progress = self._cursor.current
        if progress is not None and progress.steps and fit_loop.is_saving_mid_batch(self):
            return self._batches._write(progress.plan.place_after(progress.steps - 1))
        return self._batches._save(self._cursor)

    def load_state_dict(self, state_dict: dict[str, Any], *, remix: bool = False) -> None:
        """Makes the next pass continue a saved one, under any ranks, batch size and workers."""
        self._check_not_replaced()
        with fit_loop.loading(self):
            self._batches.load_state_dict(state_dict, remix=remix)

    def _check_not_replaced(self) -> None:
        if self._was_replaced:
            raise RuntimeError(
                "accelerator.prepare replaced this loader with its own, so this one does not know "
                f"what the loop has received. Use {accelerate.HELPER} instead"
            )

    @property
    def _cursor(self) -> Cursor:
        cursors = self._batches.sampler._cursors
        # accelerate's replacement reads the batch sampler as any torch loader would.
        return cursors.own if self._was_replaced else cursors.loaders

    def _layout(self) -> Layout:
        lightning.share_topology(self._batches.sampler._topology)
        layout = self._batches._layout()
        if self._omits_padding and layout.tail != "drop":
            return layout._replace(tail="uneven")
        return layout

    def _upcoming(self) -> Pass:
        return self._batches._plan(self._layout(), self._cursor.upcoming())

    def _steps_done(self) -> int:
        """How many of a whole epoch's batches the next pass leaves out."""
        plan = self._upcoming()
        if not plan.start.position:
            return 0
        return self._batches._plan(plan.layout, Place(plan.start.epoch)).steps - plan.steps

    def _index_batches(self, plan: Pass) -> Iterator[list[int]]:
        return plan.batches()

    def _begin(self) -> tuple[Progress, Iterator[Any]]:
        fit_loop.follow(self)
        cursors, previous = self._batches.sampler._cursors, self._progress
        if previous is not None and cursors.loaders.current not in (None, *self._batches._recent):
            checks.warn("two loaders take turns on one sampler's epochs: give each its own")
        if previous is not None and self.persistent_workers:
            previous.is_open = False
        progress = self._progress = self._batches._begin(self._layout(), cursors.loaders)
        if not self._was_replaced:
            cursors.own.catch_up_with(cursors.loaders)
        self._batches._lent = self._index_batches(progress.plan)
        try:
            return progress, super().__iter__()
        finally:
            self._batches._lent = None
