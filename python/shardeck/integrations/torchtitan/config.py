"""What a loader reads: its settings, and the data that they describe."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from torch.utils.data import ConcatDataset
from torchtitan.components.data.loader import BaseDataLoader

from shardeck import MixtureSampler, Recipe, Sequences
from shardeck._base import Shard, checks, show
from shardeck._corpus import Corpus
from shardeck._files import urls
from shardeck._implicit import dealer_of
from shardeck._torch import Sampler, Shuffle, checked_shuffle, dataset_and_sampler

_FOR_PATHS = ("mmap", "storage_options", "cache")
_FOR_CORPORA = ("weights", "split", "part", "shuffle")
_NOT_FOR_RECIPES = (*_FOR_PATHS, "weights", "split", "seed", "shuffle", "remix", "adopt", "balance")
_INHERITED = {"max_num_documents", "num_mtp_layers"}
_HIDDEN = "***"
#: One corpus is a mixture of one source too, so that a resume can add others beside it.
_ONLY_SOURCE = "dataset"
#: The `part` of a recipe that its `validation` holds out.
HELD_OUT = 1


@dataclass(kw_only=True, slots=True, repr=False)
class Config(BaseDataLoader.Config):  # type: ignore[misc]
    """What a `DataLoader` reads. It also has torchtitan's `max_num_documents` and `num_mtp_layers`.

    Args:
        dataset: A `Corpus` or the paths of one, or a dict of those by name. Or a `Recipe`. Or
            a function from the sequence length to a dataset, or to a new shardeck sampler that was
            built on one.
        weights: A `MixtureSampler`'s, for a dict of corpora. By default they follow the sizes.
        split: The shares into which each corpus is cut, such as "99,1".
        part: Which of those parts is read, counted from 0. Part 1 of a recipe is what it holds out.
        seed: Chooses the order of the documents and of the sequences.
        shuffle: True, or "cuts" to keep the documents in their stored order, as for `Sequences`.
        mmap: As for `Corpus`.
        storage_options: As for `Corpus`. Its values are never logged or saved.
        cache: As for `Corpus`.
        remix: Accept other corpora or weights than the checkpoint's. Each goes on where it was.
        adopt: Accept a checkpoint that another loader made, and start shardeck's order there.
        repeat: If False, end after one epoch. torchtitan's validator sets this itself.
        balance: As for `ScheduledBatchSampler`, over a training step's microbatches. A validator
            that has a copy of this Config is not balanced.
    """

    # A subclass gets a generated repr, which must leave out the two that may hold credentials.
    dataset: Any = field(repr=False)
    weights: Any = None
    split: str | list[float] | None = None
    part: int | None = None
    seed: int = 0
    shuffle: Shuffle = True
    mmap: bool | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    cache: str | os.PathLike[str] | None = None
    remix: bool = False
    adopt: bool = False
    repeat: bool = True
    balance: bool = False

    def __post_init__(self) -> None:
        # Another torchtitan's new field would be inherited, and then ignored.
        unknown = {each.name for each in fields(BaseDataLoader.Config)} - _INHERITED
        self._refuse(tuple(unknown), "shardeck knows only the fields of torchtitan 0.4")
        if self.max_num_documents is not None:
            checks.integer("max_num_documents", self.max_num_documents, 1)
        checks.integer("num_mtp_layers", self.num_mtp_layers)
        checks.seed(self.seed)
        for name in ("remix", "adopt", "repeat", "balance"):
            checks.flag(name, getattr(self, name))
        if isinstance(self.dataset, Recipe):
            self._refuse(_NOT_FOR_RECIPES, "dataset is a Recipe, which decides that itself")
            if self.part is not None:
                checks.integer("part", self.part, 0, HELD_OUT)
        elif callable(self.dataset):
            self._refuse((*_FOR_CORPORA, *_FOR_PATHS), "dataset is a function")
        else:
            self._check_corpora()

    def _check_corpora(self) -> None:
        if isinstance(self.dataset, Mapping):
            given = {f"dataset[{show(name)}]": each for name, each in self.dataset.items()}
        else:
            given = {"dataset": self.dataset}
            self._refuse(("weights",), "dataset is one corpus, and not a dict of them")
        if not given:
            raise ValueError("dataset is an empty dict")
        for name, corpus in given.items():
            if isinstance(corpus, Corpus):
                self._refuse(_FOR_PATHS, f"{name} is a Corpus, which is already open")
            else:
                _check_paths(name, corpus)
        checked_shuffle(self.shuffle)
        # With a default part, a validator that lacked its own would score the training data.
        if (self.split is None) != (self.part is None):
            raise ValueError(
                f"split and part must be given together, got split={show(self.split)} and "
                f"part={show(self.part)}. For example, split='99,1' has the parts 0 and 1"
            )

    def _refuse(self, names: tuple[str, ...], reason: str) -> None:
        for each in fields(self):
            if each.name in names and getattr(self, each.name) is not each.default:
                value = show(self.to_dict()[each.name])
                raise ValueError(f"{each.name}={value} would have no effect, because {reason}")

    def to_dict(self) -> dict[str, Any]:
        """The fields as torchtitan logs and saves them, with no credentials."""
        options = self.storage_options
        hidden = dict.fromkeys(options, _HIDDEN) if isinstance(options, Mapping) else _HIDDEN
        shown = {
            "dataset": _shown(self.dataset),
            "storage_options": None if options is None else hidden,
            "cache": None if self.cache is None else _shown(self.cache),
        }
        return dict(BaseDataLoader.Config.to_dict(self), **shown)

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.to_dict().items())
        return f"DataLoader.Config({listed})"


def _check_paths(name: str, given: Any) -> None:
    # An iterator is refused, since the validator opens its corpora again and again.
    for path in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"{name} must be a path, a list of paths or a Corpus, got {_shown(given)}. To read "
                "your own dataset or sampler, make dataset a function that returns it"
            )
        urls.checked(os.fsdecode(path))


def _shown(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        try:
            return urls.checked(os.fsdecode(given))
        except ValueError:  # A field that is set after construction is logged before it is checked.
            return _HIDDEN
    if isinstance(given, Mapping):
        return {name: _shown(each) for name, each in given.items()}
    if isinstance(given, list | tuple):
        return list(map(_shown, given))
    if isinstance(given, Corpus | Recipe | int | float | None):
        return repr(given)
    # Not its repr: that of a partial function has its arguments, which may be credentials.
    return f"<{getattr(given, '__qualname__', type(given).__qualname__)}>"


def data_of(config: Config, seq_len: int, shard: Shard) -> tuple[Any, Sampler]:
    given = config.dataset(seq_len) if callable(config.dataset) else _blend(config, seq_len)
    if isinstance(given, Sampler):
        dealer_of(given).run.follow_seed(config.seed)
        if config.seed not in (0, given.seed):
            raise ValueError(
                f"seed={config.seed} would have no effect, because dataset returns a sampler with "
                f"its own seed, {given.seed}"
            )
        if not (config.repeat or given.pad or given.drop_last) and shard.replicas > 1:
            raise ValueError(
                "dataset returned a sampler with pad=False, so under repeat=False some ranks could "
                "end a step before the others, which would then hang: leave pad out"
            )
    return dataset_and_sampler("what dataset returns", given, shard, config.seed)


def _blend(config: Config, seq_len: int) -> MixtureSampler | ConcatDataset[Any]:
    given = config.dataset
    named = given if isinstance(given, Mapping) else {_ONLY_SOURCE: given}
    sources = {name: _sequences(name, corpus, config, seq_len) for name, corpus in named.items()}
    if config.weights is not None:
        return MixtureSampler(sources, config.weights, seed=config.seed)
    return by_size(sources, config)


def by_size(sources: dict[str, Sequences], config: Config) -> MixtureSampler | ConcatDataset[Any]:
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
