"""The data that a user gives to a pretraining framework's adapter."""

from typing import Any, Literal, TypeAlias

from shardeck._base import Shard, show
from shardeck._corpus import Corpus
from shardeck._implicit import dealer_of
from shardeck._torch.mixture import MixtureSampler
from shardeck._torch.samplers import DistributedSampler, Sampler

Shuffle: TypeAlias = Literal[True, "cuts"]


def checked_shuffle(shuffle: Shuffle) -> Shuffle:
    if shuffle is not True and shuffle != "cuts":
        raise ValueError(
            f"shuffle must be True or 'cuts', got {show(shuffle)}. For another order, give a "
            "function that returns your own sampler"
        )
    return shuffle


def dataset_and_sampler(name: str, given: Any, shard: Shard, seed: int) -> tuple[Any, Sampler]:
    """A sampler with the dataset that it points into, or a dataset with a shuffle of it.

    Either way the sampler deals to the framework's data-parallel ranks.
    """
    if isinstance(given, Sampler):
        sampler = given
        dataset = given.concat() if isinstance(given, MixtureSampler) else given.dataset
    elif hasattr(given, "__len__") and not isinstance(given, str | bytes | list | tuple | dict):
        dataset, sampler = given, DistributedSampler(given, seed=seed)
    else:
        dataset = None
    if not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"{name} must be a dataset, or a shardeck sampler that was built on one, "
            f"got {show(given)}"
        )
    dealer = dealer_of(sampler)
    whole, sources = dealer.run.datasets
    for each in sources or [whole]:
        if isinstance(each.dataset, Corpus):
            where = f"{each.name} of {name}" if sources else name
            raise TypeError(
                f"{where} is a Corpus, whose items are documents of any length: give "
                "shardeck.Sequences(corpus, seq_len) in its place"
            )
    # Only the framework's checkpoint may say where a run goes on.
    if dealer.recent or dealer.run.moves or sampler.epoch:
        raise ValueError(
            f"{name} is a sampler that has been read, loaded or set to an epoch, so it may not "
            "start at its first sample: build a new one at each call, and one for each use"
        )
    topology = dealer.run.topology
    topology.adopt(*shard, is_binding=False)
    if (own := topology.resolve()) != shard:
        raise ValueError(
            f"{name} is a sampler for rank {own.rank} of {own.replicas}, but this process is "
            f"data-parallel rank {shard.rank} of {shard.replicas}: leave out num_replicas, rank "
            "and group"
        )
    return dataset, sampler
