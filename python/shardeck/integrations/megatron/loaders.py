"""The iterators that Megatron draws its micro-batches from."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.training import get_train_state
from megatron.training.datasets.data_samplers import _worker_init_fn

from shardeck._base import Shard
from shardeck._implicit import dealer_of
from shardeck._plans import BatchSchedule
from shardeck._sources import Batch, Draw, sequences_in
from shardeck._torch import (
    Concat,
    DataLoader,
    DistributedSampler,
    Sampler,
    ScheduledBatchSampler,
    dataset_and_sampler,
)
from shardeck.integrations.megatron import checkpoints, documents
from shardeck.integrations.megatron.masks import Masks
from shardeck.integrations.megatron.schedule import end_of_launch, schedule_of


class _Batches(Iterator[Batch]):
    """Every rank has one. It starts no worker, and reads nothing, before its first batch."""

    def __init__(self, run: Any, name: str, given: Any, rows: int) -> None:
        self._run, self._name, self._rows = run, name, rows
        self._masks = Masks.of(run.data.dataset)
        self._shard = Shard(
            parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
        )
        self._dataset, self._sampler = self._dealt(given)
        self._running: Iterator[Batch] | None = None
        self._constant: Batch | None = None

    def _dealt(self, given: Any) -> tuple[Any, Sampler]:
        seed = self._run.data.dataset.random_seed
        return dataset_and_sampler(f"the {self._name} data", given, self._shard, seed)

    def _schedule(self, sizes: BatchSchedule | int, updates: int) -> None:
        settings, train = self._run.data.dataloader, self._run.train
        self._loader: DataLoader[Any] = DataLoader(
            self._dataset,
            batch_sampler=ScheduledBatchSampler(self._sampler, self._rows, sizes, updates),
            collate_fn=self._masks,
            num_workers=settings.num_workers,
            pin_memory=settings.pin_memory,
            persistent_workers=settings.persistent_workers,
            worker_init_fn=partial(
                _worker_init_fn,
                exit_signal_handler=train.exit_signal_handler,
                exit_signal=train.exit_signal,
            ),
            # Its own, or starting would draw from the generator that the checkpoint has restored.
            generator=torch.Generator().manual_seed(torch.initial_seed()),
        )
        self._tokens = sequences_in(self._dataset)
        documents.check_boundaries(self._name, self._tokens, self._masks)

    def _draw(self) -> Batch | None:
        if self._constant is None:
            is_pinned = self._loader.pin_memory and torch.accelerator.is_available()
            constant = self._masks.constant(self._rows)
            self._constant = {k: v.pin_memory() if is_pinned else v for k, v in constant.items()}
        if self._running is None:
            self._running = iter(self._loader)
        batch = next(self._running, None)
        return batch and self._constant | batch


class Training(_Batches):
    """The run's batches, each checked against Megatron's counters."""

    def __init__(self, run: Any, given: Any, saved: dict[str, Any] | None, remix: bool) -> None:
        super().__init__(run, "training", given, run.train.micro_batch_size)
        # Not for evaluations, which would then score other sequences after an old run's resume.
        dealer_of(self._sampler).run.follow_seed(run.data.dataset.random_seed)
        counters = get_train_state()
        update, samples = counters.iteration, counters.consumed_train_samples
        past = None if saved is None else checkpoints.past_of(saved)
        self._sizes = sizes = schedule_of(run, past, update, samples)
        self._updates = end_of_launch(run, sizes, update, self._shard.replicas * self._rows)
        self._schedule(sizes, self._updates)
        if not run.model.transformer.calculate_per_token_loss:
            documents.check_even_targets(self._tokens)
        if saved is None:
            self._loader.seek(update=update)
        else:
            self._loader.load_state_dict(checkpoints.following(saved, sizes), remix=remix)
        checkpoints.save_with_checkpoints(run, self._loader.state_dict(), saved)
        #: The update that the next batch starts, or None inside an update.
        self._upcoming: int | None = update

    def __next__(self) -> Batch:
        counters, loader = get_train_state(), self._loader
        update, samples = counters.iteration, counters.consumed_train_samples
        # Megatron may have replayed an update from a checkpoint. And a middle pipeline stage draws
        # only in iterations that are skipped.
        if self._upcoming is not None and self._upcoming < update:
            loader.seek(update=update)
        batch = self._draw()
        drawn = self._updates if batch is None else loader.update
        start = self._sizes.samples_before(drawn)
        if batch is None or (drawn, start) != (update, samples):
            raise RuntimeError(
                f"Megatron is in iteration {update + 1} after {samples:,} samples, but the next "
                f"batch belongs to iteration {drawn + 1} after {start:,}: the forward step must "
                "draw exactly one batch, and only Megatron may change its counters"
            )
        self._upcoming = drawn + 1 if loader.ends_update else None
        return batch


class Evaluation(_Batches):
    """The batches of one evaluation, over and over. Its length counts Megatron's iterations."""

    def __init__(self, run: Any, name: str, given: Any, iterations: int | None) -> None:
        """With no number of iterations, an evaluation is each of the dataset's rows once."""
        super().__init__(run, name, given, run.validation.eval_micro_batch_size)
        size = run.validation.eval_global_batch_size
        if iterations is None:
            rows = len(self._dataset)
            iterations, padding = -(-rows // size), -rows % size
            padded = Concat([self._dataset, _padding(self._dataset, self._masks) * padding])
            self._dataset, self._sampler = self._dealt(DistributedSampler(padded, shuffle=False))
        self._iterations = iterations
        self._schedule(size, iterations)

    def __len__(self) -> int:
        return self._iterations

    def __next__(self) -> Batch:
        while (batch := self._draw()) is None:
            self._loader.seek(update=0)
            self._running = None
        return batch


def _padding(dataset: Any, masks: Masks) -> list[Batch]:
    """A row that counts for nothing. A real one, so that it has the same keys."""
    item = dataset[Draw(0, 0)]
    masks([item])  # which checks its keys
    return [item | {"loss_mask": torch.zeros_like(item["loss_mask"])}]
