"""Deterministic, shuffled, resumable index streams for distributed PyTorch training."""

import importlib as _importlib
import typing as _typing

from shardeck._core import __version__, backend

if _typing.TYPE_CHECKING:
    from shardeck._base.draws import with_lap
    from shardeck._corpus.corpus import Corpus
    from shardeck._orders.permutation import Permutation
    from shardeck._plans.batch_schedule import BatchSchedule
    from shardeck._torch.batch_samplers.fixed import DistributedBatchSampler
    from shardeck._torch.batch_samplers.groups import GroupedBatchSampler
    from shardeck._torch.batch_samplers.scheduled import ScheduledBatchSampler
    from shardeck._torch.batch_samplers.tokens import TokenBatchSampler
    from shardeck._torch.collectives.gather import gather
    from shardeck._torch.collectives.verify import verify
    from shardeck._torch.loader.loader import DataLoader
    from shardeck._torch.samplers.blocks import BlockShuffleSampler
    from shardeck._torch.samplers.distributed import DistributedSampler
    from shardeck._torch.samplers.mixture import MixtureSampler
    from shardeck._torch.samplers.repeated import RepeatedSampler
    from shardeck._torch.samplers.weighted import WeightedSampler
    from shardeck._torch.sequences import Sequences

__all__ = [
    "BatchSchedule",
    "BlockShuffleSampler",
    "Corpus",
    "DataLoader",
    "DistributedBatchSampler",
    "DistributedSampler",
    "GroupedBatchSampler",
    "MixtureSampler",
    "Permutation",
    "RepeatedSampler",
    "ScheduledBatchSampler",
    "Sequences",
    "TokenBatchSampler",
    "WeightedSampler",
    "__version__",
    "backend",
    "gather",
    "verify",
    "with_lap",
]

# Names load on first use, because importing torch takes seconds.
_HOMES = {
    "BatchSchedule": "_plans.batch_schedule",
    "BlockShuffleSampler": "_torch.samplers.blocks",
    "Corpus": "_corpus.corpus",
    "DataLoader": "_torch.loader.loader",
    "DistributedBatchSampler": "_torch.batch_samplers.fixed",
    "DistributedSampler": "_torch.samplers.distributed",
    "GroupedBatchSampler": "_torch.batch_samplers.groups",
    "MixtureSampler": "_torch.samplers.mixture",
    "Permutation": "_orders.permutation",
    "RepeatedSampler": "_torch.samplers.repeated",
    "ScheduledBatchSampler": "_torch.batch_samplers.scheduled",
    "Sequences": "_torch.sequences",
    "TokenBatchSampler": "_torch.batch_samplers.tokens",
    "WeightedSampler": "_torch.samplers.weighted",
    "gather": "_torch.collectives.gather",
    "integrations": "integrations",
    "verify": "_torch.collectives.verify",
    "with_lap": "_base.draws",
}

if not _typing.TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardeck' has no attribute {name!r}")
        module = _importlib.import_module(f"shardeck.{_HOMES[name]}")
        globals()[name] = module if name == "integrations" else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
