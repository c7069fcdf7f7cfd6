"""The training, validation and test data that Megatron's paths, weights and split describe."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

import torch.distributed as dist
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split

from shardeck._base import checks
from shardeck._corpus import Corpus, contents_of
from shardeck._torch import MixtureSampler, Sequences, Shuffle
from shardeck.integrations.megatron.sources import fingerprint_of

SPLITS = TRAINING, VALIDATION, TEST = ("training", "validation", "test")
# Opening mostly waits for storage, so Megatron's default of one thread would only be slow.
_FEWEST_THREADS = 16

_Blend: TypeAlias = tuple[list[str], list[float] | None]
_Sources: TypeAlias = dict[str, Sequences]
_Naming: TypeAlias = Callable[[_Sources], _Sources]


def open_splits(
    config: Any, wanted: set[str], shuffle: Shuffle, naming: _Naming
) -> tuple[Any, ...]:
    """Each wanted split's mixture, or its list of validation sets. None for any other split."""
    given = config.blend_per_split or [share and config.blend for share in config.split_matrix]
    blends = {split: b for split, b in zip(SPLITS, given, strict=True) if b and split in wanted}
    opened = _from_rank_0(partial(_open_all, config, blends, shuffle))
    return tuple(
        _blended(config, split, blends[split], opened[split], naming) if opened.get(split) else None
        for split in SPLITS
    )


def _from_rank_0(opening: Callable[[], dict[str, _Sources]]) -> dict[str, _Sources]:
    """Thousands of ranks then put no load on storage before they read."""
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [opening()]
        except (OSError, TypeError, ValueError) as error:
            outcome = [error]  # so that no rank waits
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(opened := outcome[0], Exception):
        raise opened
    return dict(opened)


def _open_all(config: Any, blends: dict[str, _Blend], shuffle: Shuffle) -> dict[str, _Sources]:
    splits_of: dict[str, set[str]] = {}
    for split, (paths, _) in blends.items():
        for path in paths:
            splits_of.setdefault(path, set()).add(split)
    with ThreadPoolExecutor(max(config.num_dataset_builder_threads, _FEWEST_THREADS)) as pool:
        parts = pool.map(partial(_open, config, shuffle), splits_of, splits_of.values())
        opened = dict(zip(splits_of, parts, strict=True))
    found: dict[str, _Sources] = {}
    for split, (paths, _) in blends.items():
        found[split] = {path: opened[path][split] for path in paths if split in opened[path]}
        if short := [path for path in paths if path not in found[split]]:
            problem = (
                f"the {split} part of {checks.show(short)} is shorter than one sequence of "
                f"{config.sequence_length:,} tokens"
            )
            if split == TRAINING or not config.blend:
                raise ValueError(problem)
            # Not refused: the only cure is another --split, which would change the training data.
            checks.warn(f"under --split {config.split}, {problem}, and is left out")
    return found


def _open(config: Any, shuffle: Shuffle, path: str, splits: set[str]) -> dict[str, Sequences]:
    """A path's part in each of some splits, unless that part is too short."""
    corpus = _corpus(config, path)
    parts = corpus.split(parse_and_normalize_split(config.split)) if config.blend else [corpus] * 3
    opened = {}
    for split, part in zip(SPLITS, parts, strict=True):
        if split in splits and part.num_tokens > config.sequence_length:
            opened[split] = Sequences(
                part,
                config.sequence_length,
                seed=config.random_seed,
                shuffle=split == TRAINING and shuffle,
                isolate_documents=config.inter_document_masking and "positions",
                style="megatron",
            )
            fingerprint_of(opened[split])  # it reads, so in this thread
    return opened


def _corpus(config: Any, path: str) -> Corpus:
    opening = partial(
        Corpus,
        path,
        mmap=None if config.mmap_bin_files else False,
        cache=config.object_storage_cache_path or config.path_to_cache,
    )
    contents = contents_of(corpus := opening())
    knows_documents = contents.indexed or (contents.eos, contents.bos) != (None, None)
    if config.inter_document_masking and not knows_documents:
        return opening(eos=config.tokenizer.eod)
    return corpus


def _blended(config: Any, split: str, blend: _Blend, sources: _Sources, naming: _Naming) -> Any:
    paths, weights = blend
    if split == VALIDATION and config.multiple_validation_sets and config.blend_per_split:
        return [sources[path] for path in paths]
    totals = dict.fromkeys(sources, 0.0)  # a path may be listed twice
    for at, path in enumerate(paths):
        if path in sources:
            totals[path] += weights[at] if weights else len(sources[path])
    return MixtureSampler(
        naming(sources) if split == TRAINING else sources,
        list(totals.values()),
        seed=config.random_seed,
    )
