"""What holds under all of Lightning's loops."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any
from weakref import WeakSet

from shardeck._base.topology import Shard, Topology
from shardeck._hosts.lightning.names import FABRICS, TRAINERS
from shardeck._hosts.stack import NEAR, callers
from shardeck._plans.layout import Layout
from shardeck._run.host import Host
from shardeck._run.passes import Pass
from shardeck._run.reader import LoaderReader, Reader
from shardeck._run.stream import Stream

_SEEDED: "WeakSet[Stream]" = WeakSet()


class Lightning(Host):
    """Fabric, or a Trainer apart from its fit loop."""

    def shard(self, topology: Topology) -> Shard:
        trainer = running_trainer()
        return topology.resolve() if trainer is None else _shard_under(trainer.strategy, topology)

    def layout(self, reader: Reader) -> Layout:
        layout, trainer = super().layout(reader), running_trainer()
        return layout.without_padding() if trainer and trainer.predicting else layout

    def length(self, reader: Reader) -> int:
        batching = reader.batching
        if not (batching.order.shuffled and is_setting_up()):
            return super().length(reader)
        if not batching.has_fixed_length:
            raise ValueError(
                "Lightning counts batches before it sets the epoch, but the number of shuffled "
                f"{batching.noun} varies by epoch: pass steps_per_epoch to the batch sampler, or "
                "for evaluation give its sampler shuffle=False"
            )
        if not batching.order.is_seeded:  # The first rank's, since each may have its own.
            strategy = next(callers(*TRAINERS)).f_locals["strategy"]
            reader.stream.follow_seed(strategy.broadcast(_global_seed()))
        return super().length(reader)

    def set_epoch(self, reader: Reader, epoch: int) -> None:
        frames = [frame.f_code.co_name for frame in callers(*FABRICS, depth=NEAR)]
        if frames[:2] == ["_set_sampler_epoch", "__iter__"]:  # Fabric's own count of passes
            reader.stream.follow_host(id(reader), epoch)
        else:
            super().set_epoch(reader, epoch)

    def open(self, reader: Reader) -> tuple[Pass, Iterator[Iterable[Any]]]:
        _follow_fabrics_seed(reader)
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
                _follow_fabrics_seed(reader)

    def before_pass(self, reader: LoaderReader) -> bool:
        _follow_fabrics_seed(reader)
        return True


class Prediction(Lightning):
    """`Trainer.predict`'s own copy of a loader, which has no padding even afterwards."""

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


def is_setting_up() -> bool:
    """Whether a Trainer is counting a loader's batches, which all its ranks do together."""
    names = [frame.f_code.co_name for frame in islice(callers(*TRAINERS), 2)]
    return names == ["has_len_all_ranks", "setup_data"]


def _global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def _follow_fabrics_seed(reader: Reader) -> None:
    """Only once: scripts often give each rank a seed of its own after they set their loaders up."""
    if reader.stream not in _SEEDED and any(callers(*FABRICS)) and running_trainer() is None:
        _SEEDED.add(reader.stream)
        reader.stream.follow_seed(_global_seed())
