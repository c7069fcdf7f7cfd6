"""The public classes, as thin layers of torch over a run."""

from shardeck._torch.batch_samplers import (
    BaseBatchSampler,
    DistributedBatchSampler,
    GroupedBatchSampler,
    ScheduledBatchSampler,
    TokenBatchSampler,
)
from shardeck._torch.collectives.agreement import verify
from shardeck._torch.collectives.gather import gather
from shardeck._torch.datasets import Concat, Sequences
from shardeck._torch.given_data import Shuffle, checked_shuffle, dataset_and_sampler
from shardeck._torch.loader.iterator import LoaderIterator
from shardeck._torch.loader.loader import DataLoader
from shardeck._torch.mixture import MixtureSampler
from shardeck._torch.recipe import Recipe, Stage
from shardeck._torch.records import Records
from shardeck._torch.samplers import (
    BlockShuffleSampler,
    DistributedSampler,
    RepeatedSampler,
    Sampler,
    WeightedSampler,
)
from shardeck._torch.steady_updates import SteadyUpdates, is_of_a_recipe
