"""Reads the loader that the class under the mixin builds, so that none of its meaning is lost.

A class is judged by what it builds, and not by what it overrides: most overrides only delegate.
"""

from typing import Any, NamedTuple, NoReturn

from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    SeedableRandomSampler,
)
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from shardeck._torch import BaseBatchSampler
from shardeck._torch import DataLoader as OurLoader
from shardeck.integrations.accelerate.prepared import PreparedLoader

_PLAIN_LOADERS = (DataLoader, DataLoaderShard, DataLoaderDispatcher, OurLoader, PreparedLoader)


class Inherited(NamedTuple):
    """How a loader batches."""

    sampler: Any
    batch_size: int
    drop_last: bool
    #: Its batch sampler, if that is shardeck's.
    batches: BaseBatchSampler | None = None


def read(loader: Any, owner: str) -> Inherited:
    """Raises unless the loader cuts one sampler's indices into equal batches, or is shardeck's."""
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        raise TypeError("shardeck needs a map-style dataset, got an IterableDataset")
    if not _iterates_as(loader, *_PLAIN_LOADERS):
        refuse(owner, type(loader).__name__)
    batches = loader.batch_sampler
    if isinstance(batches, BatchSamplerShard):
        batches = batches.batch_sampler
    if isinstance(batches, BaseBatchSampler):
        return Inherited(batches.sampler, loader.batch_size, loader.drop_last, batches)
    if batches is None:
        refuse(owner, "batch_size=None")
    if not _iterates_as(batches, BatchSampler):
        refuse(owner, type(batches).__name__)
    return Inherited(batches.sampler, batches.batch_size, batches.drop_last)


def shuffles(sampler: Any, dataset: Any, owner: str) -> bool:
    """Raises unless the sampler gives every row once, either shuffled or in order."""
    size = len(dataset)
    if sampler is None or (_iterates_as(sampler, SequentialSampler) and len(sampler) == size):
        return False
    is_random = _iterates_as(sampler, RandomSampler, SeedableRandomSampler)
    if is_random and not sampler.replacement and len(sampler) == len(sampler.data_source) == size:
        return True
    if _iterates_as(sampler, DistributedSampler) and len(sampler.dataset) == size:
        return bool(sampler.shuffle)
    refuse(owner, type(sampler).__name__)


def follows_strategy(sampler: Any, args: Any) -> bool:
    """Whether it is the stock Trainer's own, for a strategy that goes by length."""
    is_stock = type(sampler).__module__.startswith("transformers.")
    return is_stock and args.train_sampling_strategy not in ("random", "sequential")


def is_sharded(loader: Any, sampler: Any) -> bool:
    return isinstance(loader, DataLoaderShard) or isinstance(sampler, DistributedSampler)


def refuse(owner: str, what: str) -> NoReturn:
    raise TypeError(
        f"{owner} makes its own batches, with {what}, and shardeck's loader would replace them: "
        f"use {owner} without TrainerMixin, or have it build a shardeck sampler"
    )


def _iterates_as(value: Any, *classes: Any) -> bool:
    """A subclass that adds only bookkeeping, such as `set_epoch`, yields what its base does."""
    return any(getattr(type(value), "__iter__", None) is cls.__iter__ for cls in classes)
