"""From a Config to a dataset, and the sampler that orders it."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset

from shardeck._base import Shard, checks
from shardeck._corpus import Corpus
from shardeck._implicit import dealer_of
from shardeck._torch import MixtureSampler, Sampler, Sequences, dataset_and_sampler
from shardeck.integrations.torchtitan.config import Config

#: One corpus is a mixture of one source too, so that a resume can add others beside it.
_ONLY_SOURCE = "dataset"


def data_of(config: Config, seq_len: int, shard: Shard) -> tuple[Any, Sampler]:
    given = config.dataset(seq_len) if callable(config.dataset) else _blend(config, seq_len)
    if isinstance(given, Sampler):
        dealer_of(given).run.follow_seed(config.seed)
        _check_sampler(given, config, shard)
    return dataset_and_sampler("what dataset returns", given, shard, config.seed)


def _check_sampler(sampler: Sampler, config: Config, shard: Shard) -> None:
    if config.seed not in (0, sampler.seed):
        raise ValueError(
            f"seed={config.seed} would have no effect, because dataset returns a sampler with its "
            f"own seed, {sampler.seed}"
        )
    if not (config.repeat or sampler.pad or sampler.drop_last) and shard.replicas > 1:
        raise ValueError(
            "dataset returned a sampler with pad=False, so under repeat=False some ranks could "
            "end a step before the others, which would then hang: leave pad out"
        )


def _blend(config: Config, seq_len: int) -> MixtureSampler | ConcatDataset[Any]:
    given = config.dataset
    named = given if isinstance(given, Mapping) else {_ONLY_SOURCE: given}
    sources = {name: _sequences(name, corpus, config, seq_len) for name, corpus in named.items()}
    if config.weights is not None:
        return MixtureSampler(sources, config.weights, seed=config.seed)
    if config.repeat:
        return MixtureSampler(sources, MixtureSampler.weights_from_sizes(sources), seed=config.seed)
    # A mixture's counts are only near their targets, and one pass must hold each sequence once.
    return ConcatDataset(sources.values())


def _sequences(name: str, corpus: Any, config: Config, seq_len: int) -> Sequences:
    if not isinstance(corpus, Corpus):
        corpus = Corpus(
            corpus, mmap=config.mmap, storage_options=config.storage_options, cache=config.cache
        )
    what = f"source {name!r}"
    if config.split is not None:
        parts = corpus.split(config.split)
        corpus = parts[checks.integer("part", config.part, 0, len(parts) - 1)]
        what = f"part {config.part} of {what}, under split={config.split!r},"
    if corpus.num_tokens <= seq_len:
        raise ValueError(
            f"{what} has {corpus.num_tokens:,} tokens, too few for one sequence of "
            f"max_context_length={seq_len}"
        )
    return Sequences(corpus, seq_len, seed=config.seed, shuffle=config.shuffle)
