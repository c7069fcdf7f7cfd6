from shardeck._core import __version__, backend
from shardeck._corpus import Corpus
from shardeck._orders import Permutation
from shardeck._plans import BatchSchedule
from shardeck._sources import with_lap
from shardeck._torch import (
    BlockShuffleSampler,
    DataLoader,
    DistributedBatchSampler,
    DistributedSampler,
    GroupedBatchSampler,
    MixtureSampler,
    Recipe,
    Records,
    RepeatedSampler,
    ScheduledBatchSampler,
    Sequences,
    TokenBatchSampler,
    WeightedSampler,
    gather,
    verify,
)

__all__ = ["BatchSchedule", "Corpus", "DataLoader", "Permutation", "Sequences", "__version__"]
__all__ += ["BlockShuffleSampler", "DistributedSampler", "MixtureSampler", "RepeatedSampler"]
__all__ += ["DistributedBatchSampler", "GroupedBatchSampler", "ScheduledBatchSampler"]
__all__ += ["Recipe", "Records", "TokenBatchSampler", "WeightedSampler"]
__all__ += ["backend", "gather", "verify", "with_lap"]
