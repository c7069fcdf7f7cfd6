"""Lightning's Trainer and Fabric."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from shardeck._base.topology import Shard, Topology
from shardeck._hosts import fit_epochs, fit_loop, fit_updates, habits
from shardeck._hosts.fit_loop import TRAINER_LOOPS
from shardeck._hosts.lightning_internals import FABRICS, TRAINERS, check_fabric, check_trainer
from shardeck._hosts.stack import NEAR, callers
from shardeck._plans.layout import Layout
from shardeck._run.host import Host
from shardeck._run.progress import Progress
from shardeck._run.reader import LoaderReader, Reader


class Lightning(Host):
    """Fabric, or a Trainer apart from its fit loop."""

    def shard(self, topology: Topology) -> Shard:
        trainer = _running_trainer()
        return topology.resolve() if trainer is None else _shard_under(trainer.strategy, topology)

    def length(self, reader: Reader) -> int:
        batching = reader.feed.batching
        varies = batching.samples.shuffled and not batching.has_fixed_length
        if varies and any(f.f_code.co_name == "setup_data" for f in callers(*TRAINER_LOOPS)):
            raise ValueError(
                "Lightning counts batches before it sets the epoch, but the number of shuffled "
                f"{batching.noun} varies by epoch: pass steps_per_epoch to the batch sampler, or "
                "for evaluation give its sampler shuffle=False"
            )
        return super().length(reader)

    def set_epoch(self, reader: Reader, epoch: int) -> None:
        frames = [frame.f_code.co_name for frame in callers(*FABRICS, depth=NEAR)]
        if frames[:2] == ["_set_sampler_epoch", "__iter__"]:  # Fabric's own count of passes
            reader.stream.follow(id(reader), epoch)
        else:
            super().set_epoch(reader, epoch)

    def open(self, reader: Reader) -> tuple[Progress, Iterator[Iterable[Any]]]:
        _check_seed(reader)
        return super().open(reader)

    def nominal_batch_size(self, reader: Reader) -> int | None:
        # DeepSpeed uses it only to log its throughput, and Lightning's own fallback is 1.
        strategies = (f"{package}.strategies.deepspeed" for package in TRAINERS)
        return (
            (reader.feed.batching.batch_size or 1) if any(callers(*strategies, depth=1)) else None
        )

    def note_inspection(self, reader: LoaderReader) -> None:
        # Fabric's topology can be seen only while it sets up a loader.
        for frame in callers(*FABRICS, depth=2):
            if frame.f_code.co_name == "_requires_distributed_sampler":
                _shard_under(frame.f_locals["self"].strategy, reader.stream.topology)

    def before_pass(self, reader: LoaderReader) -> bool:
        _check_seed(reader)
        return True


class Unfollowed(Lightning):
    """A Trainer whose fit loop is not as expected."""

    def before_pass(self, reader: LoaderReader) -> bool:
        if reader.feed.batching.counts_updates:
            raise RuntimeError(
                "this Lightning's accumulation cannot be checked against a ScheduledBatchSampler: "
                "install lightning 2.6"
            )
        return super().before_pass(reader)


class Fitting(Lightning):
    """A Trainer whose fit loop is as expected."""

    def length(self, reader: Reader) -> int:
        length, batching = super().length(reader), reader.feed.batching
        if not batching.counts_updates or (trainer := _running_trainer()) is None:
            return length
        if trainer.state.fn != "fit":
            return length
        return fit_updates.length_for(trainer, length, batching.num_updates)

    def set_epoch(self, reader: Reader, epoch: int) -> None:
        if (training := fit_loop.calling(reader, "on_advance_start")) is None:
            return super().set_epoch(reader, epoch)
        training.mend_old_counts()
        if training.counts_updates:
            fit_updates.begin_epoch(training)
        elif fit_epochs.begin_epoch(training):
            reader.set_epoch(epoch)

    def open(self, reader: Reader) -> tuple[Progress, Iterator[Iterable[Any]]]:
        is_fetching = any(callers(*(f"{loops}.fetchers" for loops in TRAINER_LOOPS)))
        if reader.feed.batching.counts_updates and is_fetching:
            raise TypeError("under Lightning, a ScheduledBatchSampler needs shardeck.DataLoader")
        return super().open(reader)

    def note_iterator_load(self) -> None:
        fit_loop.warn_of_foreign_resume()

    def before_pass(self, reader: LoaderReader) -> bool:
        super().before_pass(reader)
        if (training := fit_loop.fetching(reader)) is None:
            return True
        follow = fit_updates.follow if training.counts_updates else fit_epochs.follow
        return follow(training)

    def untrained_steps(self, reader: LoaderReader) -> int:
        return int(fit_loop.is_saving_mid_batch(reader))

    def loading(self, reader: Reader) -> AbstractContextManager[None]:
        return fit_loop.loading(reader)


class Prediction(Lightning):
    """`Trainer.predict`, which would return padding as predictions."""

    def layout(self, reader: Reader) -> Layout:
        return super().layout(reader).without_padding()


def calling() -> Lightning:
    """The host for the part of Lightning that is on the call stack."""
    if package := _package_calling(TRAINERS):
        return Fitting() if check_trainer(package) else Unfollowed()
    if package := _package_calling(FABRICS):
        check_fabric(package)
    return Lightning()


def _package_calling(packages: tuple[str, ...]) -> str | None:
    return next((package for package in packages if any(callers(package))), None)


def _running_trainer() -> Any:
    frames = callers(*(f"{package}.trainer.trainer" for package in TRAINERS))
    return next(
        (frame.f_locals["self"] for frame in frames if frame.f_code.co_name == "_run"), None
    )


def _shard_under(strategy: Any, topology: Topology) -> Shard:
    if (parallel := getattr(strategy, "distributed_sampler_kwargs", None)) is not None:
        topology.adopt(parallel["num_replicas"], parallel["rank"], is_binding=True)
    elif getattr(strategy, "world_size", 1) == 1:
        return topology.alone()
    return topology.resolve()


def _check_seed(reader: Reader) -> None:
    seed = os.environ.get("PL_GLOBAL_SEED")
    habits.check_seed(reader, f"seed_everything({seed})", seed)


def unwrap_prediction_batches(batch_sampler: Any) -> Any:
    """The batch sampler inside the wrapper with which `Trainer.predict` records indices."""
    if type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper":
        return batch_sampler._batch_sampler  # noqa: SLF001 (it has no public way in)
    return batch_sampler
