"""The public classes, as thin layers of torch over a run."""

from shardeck._torch.batch_samplers.base import BaseBatchSampler
from shardeck._torch.batch_samplers.by_epoch import (
    DistributedBatchSampler,
    GroupedBatchSampler,
    TokenBatchSampler,
)
from shardeck._torch.batch_samplers.scheduled import ScheduledBatchSampler
from shardeck._torch.collectives.agreement import verify
from shardeck._torch.collectives.gather import gather
from shardeck._torch.datasets import Concat, Sequences
from shardeck._torch.given_data import Shuffle, checked_shuffle, dataset_and_sampler
from shardeck._torch.loader.iterator import LoaderIterator
from shardeck._torch.loader.loader import DataLoader
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.samplers.distributed import DistributedSampler
from shardeck._torch.samplers.mixture import MixtureSampler
from shardeck._torch.samplers.orders import BlockShuffleSampler, RepeatedSampler, WeightedSampler
