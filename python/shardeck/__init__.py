"""Deterministic, shuffled, resumable index streams for distributed PyTorch training."""

import importlib as _importlib

from shardeck._core import __version__, backend

# Names load on first use, because importing torch takes seconds. Type checkers read the stub.
_HOMES = {"BatchSchedule": "_plans", "Corpus": "_corpus", "Permutation": "_orders"}
_HOMES["with_lap"] = "_sources"

__all__ = ["BatchSchedule", "Corpus", "DataLoader", "Permutation", "Sequences", "__version__"]
__all__ += ["BlockShuffleSampler", "DistributedSampler", "MixtureSampler", "RepeatedSampler"]
__all__ += ["DistributedBatchSampler", "GroupedBatchSampler", "ScheduledBatchSampler"]
__all__ += ["Recipe", "Records", "TokenBatchSampler", "WeightedSampler"]
__all__ += ["backend", "gather", "verify", "with_lap"]


def __getattr__(name: str) -> object:
    if name == "integrations":
        return _importlib.import_module("shardeck.integrations")
    if name not in __all__:
        raise AttributeError(f"module 'shardeck' has no attribute {name!r}")
    home = _importlib.import_module(f"shardeck.{_HOMES.get(name, '_torch')}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
