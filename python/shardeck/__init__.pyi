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
    RepeatedSampler,
    ScheduledBatchSampler,
    Sequences,
    TokenBatchSampler,
    WeightedSampler,
    gather,
    verify,
)
