"""The iterators that Megatron draws its micro-batches from."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import num_microbatches_calculator as calculators
from megatron.core import parallel_state
from megatron.training import get_train_state
from megatron.training.datasets.data_samplers import _worker_init_fn

from shardeck import DataLoader, DistributedSampler, ScheduledBatchSampler
from shardeck._base import Shard
from shardeck._implicit import dealer_of
from shardeck._plans import BatchSchedule
from shardeck._sources import Batch, Draw, sequences_in
from shardeck._torch import Concat, dataset_and_sampler
from shardeck.integrations.megatron import checkpoints
from shardeck.integrations.megatron.masks import MASKING, Masks, is_uneven


class _Batches(Iterator[Batch]):
    """Every rank has one. It starts no worker, and reads nothing, before its first batch."""

    def __init__(self, run: Any, name: str, rows: int) -> None:
        self._run, self._name, self._rows = run, name, rows
        self._masks = Masks(run.data.dataset)
        self._shard = Shard(
            parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
        )
        self._running: Iterator[Batch] | None = None
        self._constant: Batch | None = None

    def _deal(self, given: Any) -> None:
        name, seed = f"the {self._name} data", self._run.data.dataset.random_seed
        self._dataset, self._sampler = dataset_and_sampler(name, given, self._shard, seed)

    def _schedule(self, sizes: BatchSchedule | int, updates: int, balance: bool = False) -> None:
        batches = ScheduledBatchSampler(self._sampler, self._rows, sizes, updates, balance=balance)
        self._read(DataLoader(self._dataset, batch_sampler=batches, **self._loader_options()))

    def _loader_options(self) -> dict[str, Any]:
        settings, train = self._run.data.dataloader, self._run.train
        return {
            "collate_fn": self._masks,
            "num_workers": settings.num_workers,
            "pin_memory": settings.pin_memory,
            "persistent_workers": settings.persistent_workers,
            "worker_init_fn": partial(
                _worker_init_fn,
                exit_signal_handler=train.exit_signal_handler,
                exit_signal=train.exit_signal,
            ),
            # Its own, or starting would draw from the generator that the checkpoint has restored.
            "generator": torch.Generator().manual_seed(torch.initial_seed()),
        }

    def _read(self, loader: DataLoader[Any]) -> None:
        self._loader, self._tokens = loader, sequences_in(loader.dataset)
        self._masks.check_boundaries(self._name, self._tokens)

    def _draw(self) -> Batch | None:
        if self._constant is None:
            is_pinned = self._loader.pin_memory and torch.accelerator.is_available()
            constant = self._masks.constant(self._rows)
            self._constant = {k: v.pin_memory() if is_pinned else v for k, v in constant.items()}
        if self._running is None:
            self._running = iter(self._loader)
        batch = next(self._running, None)
        return batch and self._constant | batch


class Updates(_Batches):
    """The run's batches, each checked against Megatron's counters."""

    _sizes: BatchSchedule
    _updates: int

    def __init__(self, run: Any) -> None:
        super().__init__(run, "training", run.train.micro_batch_size)
        #: The update that the next batch starts, or None inside an update.
        self._upcoming: int | None = get_train_state().iteration

    def _read(self, loader: DataLoader[Any]) -> None:
        super()._read(loader)
        # The flag cannot be set for the user: Megatron has scaled its gradient buffers by it.
        if is_uneven(self._tokens) and not self._run.model.transformer.calculate_per_token_loss:
            raise ValueError(
                "the training data has packed rows or loss masks, so its micro-batches differ in "
                "their numbers of targets, and yet Megatron would give each the same weight: pass "
                "--calculate-per-token-loss, which gives each target the same weight"
            )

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


class Training(Updates):
    """A sampler's or a dataset's, under the batch sizes and the length that the flags give."""

    def __init__(
        self, run: Any, given: Any, saved: dict[str, Any] | None, remix: bool, balance: bool
    ) -> None:
        super().__init__(run)
        if balance and not self._masks.inter_document_masking:
            raise ValueError(
                "balance=True would gain nothing, since attention costs the same in every row "
                f"unless it keeps to each document: pass {MASKING}"
            )
        self._deal(given)
        # Not for evaluations, which would then score other sequences after an old run's resume.
        dealer_of(self._sampler).run.follow_seed(run.data.dataset.random_seed)
        counters = get_train_state()
        update, samples = counters.iteration, counters.consumed_train_samples
        past = None if saved is None else checkpoints.past_of(saved)
        self._sizes = sizes = schedule_of(run, past, update, samples)
        # This launch must end before a size that it cannot take. One on more ranks may go on.
        step = self._shard.replicas * self._rows
        unfit = (first for first, size in sizes if first > update and size % step)
        self._updates = max(min([run.train.train_iters, *unfit]), update, 1)
        self._schedule(sizes, self._updates, balance)
        if saved is None:
            self._loader.seek(update=update)
        else:  # The sizes before this update differ from the saved ones only if it was adopted.
            state = checkpoints.to_load(saved, schedule=list(sizes))
            self._loader.load_state_dict(state, remix=remix)
        checkpoints.attach(run, self._loader, saved)


class Evaluation(_Batches):
    """The batches of one evaluation, over and over. Its length counts Megatron's iterations."""

    def __init__(self, run: Any, name: str, given: Any) -> None:
        super().__init__(run, name, run.validation.eval_micro_batch_size)
        self._deal(given)
        iterations, size = run.validation.eval_iters, run.validation.eval_global_batch_size
        if run.validation.full_validation:  # each of the dataset's rows once
            rows = len(self._dataset)
            iterations, padding = -(-rows // size), -rows % size
            item = self._dataset[Draw(0, 0)]  # A real row, so that the padding has the same keys.
            self._masks([item])  # which checks them
            empty = item | {"loss_mask": torch.zeros_like(item["loss_mask"])}
            padded = Concat([self._dataset, [empty] * padding])
            self._deal(DistributedSampler(padded, shuffle=False))
        self._iterations: int = iterations
        self._schedule(size, iterations)

    def __len__(self) -> int:
        return self._iterations

    def __next__(self) -> Batch:
        while (batch := self._draw()) is None:
            self._loader.seek(update=0)
            self._running = None
        return batch


def schedule_of(run: Any, past: BatchSchedule | None, update: int, samples: int) -> BatchSchedule:
    """The sizes that led to an update after so many samples, and the flags' sizes from there on.

    Update n is Megatron's iteration n + 1.
    """
    if run.train.step_batch_size_schedule is None:
        thresholds = [(0, calculators.get_current_running_global_batch_size())]
    else:
        thresholds = calculators._GLOBAL_NUM_MICROBATCHES_CALCULATOR.schedule  # noqa: SLF001 (it has no accessor)
    if past is None or past.samples_before(update) != samples:
        past = BatchSchedule(list(_sizes_from(0, 0, thresholds).items()))
    if past.samples_before(update) != samples:  # only the totals are known
        size, larger = divmod(samples, update)
        past = BatchSchedule([(0, size), (update - larger, size + 1)])
    before = [(first, size) for first, size in past if first < update]
    return BatchSchedule([*before, *_sizes_from(update, samples, thresholds).items()])


def _sizes_from(update: int, samples: int, thresholds: list[tuple[int, int]]) -> dict[int, int]:
    """An update takes the size of the last threshold that the samples before it have reached."""
    sizes: dict[int, int] = {}
    for threshold, size in thresholds:
        if samples < threshold:
            updates = -((samples - threshold) // sizes[update])
            update, samples = update + updates, samples + updates * sizes[update]
        sizes[update] = size
    return sizes
