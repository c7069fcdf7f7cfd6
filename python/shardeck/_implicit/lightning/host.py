"""What holds under all of Lightning's loops."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pkgutil import resolve_name
from typing import Any
from weakref import WeakSet

from shardeck._base import Shard
from shardeck._implicit.host import Host
from shardeck._implicit.stack import NEAR, caller, callers, version_of
from shardeck._plans import Layout
from shardeck._run import Dealer, LoaderDealer, Pass, Run, Topology

TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")

# The functions that are recognised by name on the call stack.
_IN_TRAINER = (
    "trainer.trainer:Trainer._run",
    "loops.fit_loop:_FitLoop.setup_data",
    "loops.fit_loop:_FitLoop.on_advance_start",
    "loops.fit_loop:_FitLoop.on_save_checkpoint",
    "loops.fetchers:_DataFetcher.__next__",
    "utilities.data:has_len_all_ranks",
    "overrides.distributed:_IndexBatchSamplerWrapper",
)
_IN_FABRIC = ("fabric:Fabric._requires_distributed_sampler", "utilities.data:_set_sampler_epoch")

_SEEDED: "WeakSet[Run]" = WeakSet()


@cache
def check_names(package: str) -> None:
    """After a rename, the stack would look as if Lightning were not calling."""
    for name in _IN_TRAINER if package in TRAINERS else _IN_FABRIC:
        try:
            resolve_name(f"{package}.{name}")
        except (ImportError, AttributeError):
            raise RuntimeError(
                f"{version_of(package)} has no {name}, so shardeck cannot follow its loops: "
                "install lightning 2.6, or upgrade shardeck"
            ) from None


class Lightning(Host):
    """Fabric, or a Trainer apart from its fit loop."""

    def shard(self, topology: Topology) -> Shard:
        trainer = running_trainer()
        return topology.resolve() if trainer is None else _shard_under(trainer.strategy, topology)

    def layout(self, dealer: Dealer) -> Layout:
        layout, trainer = super().layout(dealer), running_trainer()
        return layout.without_padding() if trainer and trainer.predicting else layout

    def length(self, dealer: Dealer) -> int:
        batching = dealer.batching
        if batching.order.shuffled and is_setting_up():
            if not batching.has_fixed_length:
                raise ValueError(
                    "Lightning counts batches before it sets the epoch, but the number of shuffled "
                    f"{batching.noun} varies by epoch: pass steps_per_epoch to the batch sampler, "
                    "or for evaluation give its sampler shuffle=False"
                )
            if not batching.order.is_seeded:  # The first rank's, since each may have its own.
                strategy = next(callers(*TRAINERS)).f_locals["strategy"]
                dealer.run.follow_seed(strategy.broadcast(_global_seed()))
        return super().length(dealer)

    def set_epoch(self, dealer: Dealer, epoch: int) -> None:
        frames = [frame.f_code.co_name for frame in callers(*FABRICS, depth=NEAR)]
        if frames[:2] == ["_set_sampler_epoch", "__iter__"]:  # Fabric's own count of passes
            dealer.run.follow_host(id(dealer), epoch)
        else:
            super().set_epoch(dealer, epoch)

    def open(self, dealer: Dealer) -> tuple[Pass, Iterator[Iterable[Any]]]:
        _follow_fabrics_seed(dealer)
        return super().open(dealer)

    def nominal_batch_size(self, dealer: Dealer) -> int | None:
        # DeepSpeed uses it only to log its throughput, and Lightning's own fallback is 1.
        strategies = (f"{package}.strategies.deepspeed" for package in TRAINERS)
        return (dealer.batching.batch_size or 1) if any(callers(*strategies, depth=1)) else None

    def note_inspection(self, dealer: LoaderDealer) -> None:
        # Fabric's topology can be seen only while it sets up a loader.
        if frame := caller("_requires_distributed_sampler", *FABRICS, depth=2):
            _shard_under(frame.f_locals["self"].strategy, dealer.run.topology)
            _follow_fabrics_seed(dealer)

    def before_pass(self, dealer: LoaderDealer) -> bool:
        _follow_fabrics_seed(dealer)
        return True


class _Prediction(Lightning):
    """`Trainer.predict`'s own copy of a loader, which has no padding even afterwards."""

    def layout(self, dealer: Dealer) -> Layout:
        return super().layout(dealer).without_padding()


def unwrap_batches(batch_sampler: Any) -> tuple[Any, Host | None]:
    """The batch sampler inside `Trainer.predict`'s wrapper, and that host; or itself and None."""
    if type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper":
        return batch_sampler._batch_sampler, _Prediction()  # noqa: SLF001 (it has no public way in)
    return batch_sampler, None


def running_trainer() -> Any:
    frame = caller("_run", *(f"{package}.trainer.trainer" for package in TRAINERS))
    return frame and frame.f_locals["self"]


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


def _follow_fabrics_seed(dealer: Dealer) -> None:
    """Only once: scripts often give each rank a seed of its own after they set their loaders up."""
    if dealer.run not in _SEEDED and any(callers(*FABRICS)) and running_trainer() is None:
        _SEEDED.add(dealer.run)
        dealer.run.follow_seed(_global_seed())
