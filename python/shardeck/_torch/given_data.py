"""The data that a user gives to a pretraining framework's adapter."""

from typing import Any, Literal, TypeAlias

from shardeck._base import codec
from shardeck._base.checks import show
from shardeck._base.lap_readers import identity_of
from shardeck._base.topology import Shard
from shardeck._corpus.corpus import Corpus
from shardeck._run.descriptions import comes_after
from shardeck._run.host import Hosted, reader_of
from shardeck._run.overlaps import sharing_tokens
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.samplers.distributed import DistributedSampler
from shardeck._torch.samplers.mixture import MixtureSampler
from shardeck._torch.topology import topology_of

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
    _check_has_sequences(name, sampler)
    _check_is_at_start(name, sampler)
    topology = topology_of(sampler)
    topology.adopt(*shard, is_binding=False)
    if (own := topology.resolve()) != shard:
        raise ValueError(
            f"{name} is a sampler for rank {own.rank} of {own.replicas}, but this process is "
            f"data-parallel rank {shard.rank} of {shard.replicas}: leave out num_replicas, rank "
            "and group"
        )
    return dataset, sampler


def _check_has_sequences(name: str, sampler: Sampler) -> None:
    whole, sources = reader_of(sampler).stream.datasets
    for each in sources or [whole]:
        if isinstance(each.dataset, Corpus):
            where = f"{each.name} of {name}" if sources else name
            raise TypeError(
                f"{where} is a Corpus, whose items are documents of any length: give "
                "shardeck.Sequences(corpus, seq_len) in its place"
            )


def _check_is_at_start(name: str, sampler: Sampler) -> None:
    """Only the framework's checkpoint may say where a run goes on."""
    reader = reader_of(sampler)
    if reader.recent or reader.stream.moves or sampler.epoch:
        raise ValueError(
            f"{name} is a sampler that has been read, loaded or set to an epoch, so it may not "
            "start at its first sample: build a new one at each call, and one for each use"
        )


def check_new_sources(loader: Hosted, state: object) -> None:
    """Before a remix. A new source starts over, even if another name has read its tokens."""
    fingerprints = reader_of(loader).stream.fingerprints
    own, saved = fingerprints.own, codec.pop_data(codec.read(state)[1])
    # A rest knows what its source has read, so neither of the two is a risk.
    rests = [(name, part) for name, parts in own.items() for part in parts if "after" in part]
    new = own.keys() - saved.keys() - {name for name, _ in rests}
    if not new:
        return
    cure = "To go on although tokens may repeat, pass adopt=True beside remix=True"
    if dropped := [
        name
        for name in sorted(saved.keys() - own.keys())
        if not any(comes_after(rest, part) for _, rest in rests for part in saved[name])
    ]:
        raise ValueError(
            f"the new sources {show(sorted(new))} start over, and shardeck cannot tell whether "
            f"they hold tokens of the saved run's {show(dropped)}. If they do, restore the old "
            f"names, files and split. If not, keep the old sources with a weight of 0. {cure}"
        )
    tokens = {each.identity: each for each in fingerprints.tokens}
    found = {name: [tokens[identity_of(part)] for part in parts] for name, parts in own.items()}
    for pair in map(set, sharing_tokens(found)):
        if pair & new:
            raise ValueError(
                f"the sources {show(sorted(pair))} hold some of the same tokens, so the new one "
                f"would repeat what was read. Make a new source only of new files. {cure}"
            )
