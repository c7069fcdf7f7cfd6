"""Deterministic, shuffled, resumable index streams for distributed PyTorch training."""

import importlib as _importlib

from shardeck._core import __version__, backend

# Names load on first use, because importing torch takes seconds. Type checkers read the stub.
_HOMES = {"BatchSchedule": "_plans", "Corpus": "_corpus", "Permutation": "_orders"}
_HOMES |= {"with_lap": "_sources"} | dict.fromkeys(
    (
        *("DistributedSampler", "MixtureSampler", "WeightedSampler", "BlockShuffleSampler"),
        *("RepeatedSampler", "DistributedBatchSampler", "ScheduledBatchSampler", "DataLoader"),
        *("TokenBatchSampler", "GroupedBatchSampler", "Sequences", "gather", "verify"),
    ),
    "_torch",
)

__all__ = sorted([*_HOMES, "__version__", "backend"])


def __getattr__(name: str) -> object:
    if name == "integrations":
        return _importlib.import_module("shardeck.integrations")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardeck' has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(f"shardeck.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
