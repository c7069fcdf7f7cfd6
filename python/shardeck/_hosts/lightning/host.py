"""What holds under all of Lightning's loops."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from shardeck._base.topology import Shard, Topology
from shardeck._hosts.lightning import fit_loop
from shardeck._hosts.lightning.fit_loop import TRAINER_LOOPS, Training
from shardeck._hosts.lightning.internals import FABRICS, TRAINERS
from shardeck._hosts.seeds import check_seed
from shardeck._hosts.stack import NEAR, callers
from shardeck._plans.layout import Layout
from shardeck._plans.scheduled import Scheduled
from shardeck._run.host import Host
from shardeck._run.passes import Pass
from shardeck._run.reader import LoaderReader, Reader


class Lightning(Host):
    """Fabric, or a Trainer apart from its fit loop."""

    def shard(self, topology: Topology) -> Shard:
        trainer = running_trainer()
        return topology.resolve() if trainer is None else _shard_under(trainer.strategy, topology)

    def length(self, reader: Reader) -> int:
        batching = reader.batching
        varies = batching.order.shuffled and not batching.has_fixed_length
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
            reader.stream.follow_host(id(reader), epoch)
        else:
            super().set_epoch(reader, epoch)

    def open(self, reader: Reader) -> tuple[Pass, Iterator[Iterable[Any]]]:
        _check_seed(reader)
        return super().open(reader)

    def nominal_batch_size(self, reader: Reader) -> int | None:
        # DeepSpeed uses it only to log its throughput, and Lightning's own fallback is 1.
        strategies = (f"{package}.strategies.deepspeed" for package in TRAINERS)
        return (reader.batching.batch_size or 1) if any(callers(*strategies, depth=1)) else None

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

    def for_scheduled_run(self, run: Scheduled) -> Host:
        return _UnfollowedUpdates()


class _UnfollowedUpdates(Lightning):
    def before_pass(self, reader: LoaderReader) -> bool:
        raise RuntimeError(
            "this Lightning's accumulation cannot be checked against a ScheduledBatchSampler: "
            "install lightning 2.6"
        )


class Fitting(Lightning):
    """A Trainer whose fit loop is as expected. Subclasses keep the loader in step with it."""

    def set_epoch(self, reader: Reader, epoch: int) -> None:
        if (training := fit_loop.calling(reader, "on_advance_start")) is None:
            return super().set_epoch(reader, epoch)
        training.mend_old_counts()
        # The reader is the sampler's, and only the loader's knows the kind of run.
        self.over(training.reader).begin_epoch(training, reader, epoch)

    @abstractmethod
    def begin_epoch(self, training: Training, reader: Reader, epoch: int) -> None: ...

    def before_pass(self, reader: LoaderReader) -> bool:
        super().before_pass(reader)
        return (training := fit_loop.fetching(reader)) is None or self._follow(training)

    @abstractmethod
    def _follow(self, training: Training) -> bool:
        """Puts the loader where Lightning is, or raises. False means that no pass is due."""

    def recount_resumed(self, training: Training) -> None:
        """For `ElasticResume`: counts the epoch's finished batches at the new batch size."""

    def note_iterator_load(self) -> None:
        fit_loop.warn_of_foreign_resume()

    def untrained_steps(self, reader: LoaderReader) -> int:
        return int(fit_loop.is_saving_mid_batch(reader))


class Prediction(Lightning):
    """`Trainer.predict`, which would return padding as predictions."""

    def layout(self, reader: Reader) -> Layout:
        return super().layout(reader).without_padding()


def running_trainer() -> Any:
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
    check_seed(reader, f"seed_everything({seed})", seed)
