"""Deterministic, shuffled, resumable index streams for distributed PyTorch training."""

import importlib as _importlib
import typing as _typing

from shardeck._core import __version__, backend

if _typing.TYPE_CHECKING:
    from shardeck._batching import DistributedBatchSampler, TokenBatchSampler
    from shardeck._collectives.gather import gather
    from shardeck._collectives.verify import verify
    from shardeck._loader import DataLoader
    from shardeck._permutation import Permutation
    from shardeck._samplers.blocks import BlockShuffleSampler
    from shardeck._samplers.distributed import DistributedSampler
    from shardeck._samplers.mixture import MixtureSampler
    from shardeck._samplers.weighted import WeightedSampler

__all__ = [
    "BlockShuffleSampler",
    "DataLoader",
    "DistributedBatchSampler",
    "DistributedSampler",
    "MixtureSampler",
    "Permutation",
    "TokenBatchSampler",
    "WeightedSampler",
    "__version__",
    "backend",
    "gather",
    "verify",
]

# Names load on first use, because importing torch takes seconds.
_HOMES = {
    "BlockShuffleSampler": "_samplers.blocks",
    "DataLoader": "_loader",
    "DistributedBatchSampler": "_batching",
    "DistributedSampler": "_samplers.distributed",
    "MixtureSampler": "_samplers.mixture",
    "Permutation": "_permutation",
    "TokenBatchSampler": "_batching",
    "WeightedSampler": "_samplers.weighted",
    "gather": "_collectives.gather",
    "integrations": "integrations",
    "verify": "_collectives.verify",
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
