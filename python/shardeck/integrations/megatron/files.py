"""The training, validation and test data that Megatron's paths, weights and split describe."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch.distributed as dist
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split

from shardeck._base import checks, show
from shardeck._corpus import Corpus, contents_of
from shardeck._files import Settings
from shardeck._run import sharing_tokens
from shardeck._sources import sequences_in
from shardeck._state import codec
from shardeck._torch import MixtureSampler, Sequences, Shuffle

SPLITS = TRAINING, VALIDATION, TEST = ("training", "validation", "test")
# Opening mostly waits for storage, so Megatron's default of one thread would only be slow.
_FEWEST_THREADS = 16

_Blend: TypeAlias = tuple[list[str], list[float] | None]
_Sources: TypeAlias = dict[str, Sequences]


class Opening(NamedTuple):
    """What Megatron has no flag for."""

    shuffle: Shuffle
    settings: Settings


def open_splits(config: Any, wanted: set[str], opening: Opening, saved: Any, adopt: bool) -> Any:
    """Each wanted split's mixture, or its list of validation sets. None for any other split."""
    given = config.blend_per_split or [share and config.blend for share in config.split_matrix]
    blends = {split: b for split, b in zip(SPLITS, given, strict=True) if b and split in wanted}
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:  # Thousands of ranks then put no load on storage before they read.
        try:
            outcome = [_open_all(config, blends, opening)]
        except (OSError, TypeError, ValueError) as error:
            outcome = [error]  # so that no rank waits
    with opening.settings.supplying_options():
        dist.broadcast_object_list(outcome, src=0)
    if isinstance(opened := outcome[0], Exception):
        raise opened
    data: dict[str, Any] = {}
    for split, (paths, weights) in blends.items():
        if not (sources := opened[split]):
            continue
        if split == VALIDATION and config.multiple_validation_sets and config.blend_per_split:
            data[split] = [sources[path] for path in paths]
            continue
        totals = dict.fromkeys(sources, 0.0)  # a path may be listed twice
        for at, path in enumerate(paths):
            if path in sources:
                totals[path] += weights[at] if weights else len(sources[path])
        named = _named(sources, saved, adopt) if split == TRAINING else sources
        data[split] = MixtureSampler(named, list(totals.values()), seed=config.random_seed)
    return list(map(data.get, SPLITS))


def _open_all(config: Any, blends: dict[str, _Blend], opening: Opening) -> dict[str, _Sources]:
    splits_of: dict[str, set[str]] = {}
    for split, (paths, _) in blends.items():
        for path in paths:
            splits_of.setdefault(path, set()).add(split)
    with ThreadPoolExecutor(max(config.num_dataset_builder_threads, _FEWEST_THREADS)) as pool:
        parts = pool.map(partial(_open, config, opening), splits_of, splits_of.values())
        opened = dict(zip(splits_of, parts, strict=True))
    found: dict[str, _Sources] = {}
    for split, (paths, _) in blends.items():
        found[split] = {path: opened[path][split] for path in paths if split in opened[path]}
        if short := [path for path in paths if path not in found[split]]:
            problem = (
                f"the {split} part of {show(short)} is shorter than one sequence of "
                f"{config.sequence_length:,} tokens"
            )
            if split == TRAINING or not config.blend:
                raise ValueError(problem)
            # Not refused: the only cure is another --split, which would change the training data.
            checks.warn(f"under --split {config.split}, {problem}, and is left out")
    return found


def _open(config: Any, opening: Opening, path: str, splits: set[str]) -> _Sources:
    """A path's part in each of some splits, unless that part is too short."""
    corpus = _corpus(config, path, opening.settings.options)
    parts = corpus.split(parse_and_normalize_split(config.split)) if config.blend else [corpus] * 3
    opened = {}
    for split, part in zip(SPLITS, parts, strict=True):
        if split in splits and part.num_tokens > config.sequence_length:
            opened[split] = Sequences(
                part,
                config.sequence_length,
                seed=config.random_seed,
                shuffle=split == TRAINING and opening.shuffle,
                isolate_documents=config.inter_document_masking and "positions",
                style="megatron",
            )
            _ = contents_of(opened[split].corpus).fingerprint  # It reads, so in this thread.
    return opened


def _corpus(config: Any, path: str, options: dict[str, str]) -> Corpus:
    cache = config.object_storage_cache_path or config.path_to_cache
    mmap = None if config.mmap_bin_files else False
    opened = partial(Corpus, path, mmap=mmap, storage_options=options, cache=cache)
    contents = contents_of(corpus := opened())
    knows_documents = contents.indexed or (contents.eos, contents.bos) != (None, None)
    if config.inter_document_masking and not knows_documents:
        return opened(eos=config.tokenizer.eod)
    return corpus


def _named(sources: _Sources, saved: Any, adopt: bool) -> _Sources:
    """The flags give no names, so a source keeps its first path's, and is found by fingerprint."""
    known = codec.pop_data(codec.read(saved)[1]) if saved else {}
    gone: dict[Any, list[str]] = {}
    for name, parts in known.items():
        if name not in sources and len(parts) == 1:
            gone.setdefault(parts[0].get("fingerprint"), []).append(name)
    by_name = {}
    for path, sequences in sources.items():
        earlier = None if path in known else gone.get(contents_of(sequences.corpus).fingerprint)
        by_name[earlier.pop(0) if earlier else path] = sequences
    if known and not adopt and (risk := _risk_of_repeats(by_name, list(known))):
        raise ValueError(f"{risk}. To go on all the same, pass adopt=True beside remix=True")
    return by_name


def _risk_of_repeats(sources: _Sources, known: list[str]) -> str | None:
    """A new source starts at its first sequence, even if another path has read its tokens."""
    if not (new := sources.keys() - set(known)):
        return None
    if absent := [name for name in known if name not in sources]:
        return (
            f"the new sources {show(sorted(new))} start over, and shardeck cannot tell whether "
            f"they hold tokens of the saved run's {show(absent)}. If they are the same files, "
            "restore those and --split. If not, keep the old paths with a weight of 0"
        )
    for pair in sharing_tokens({name: sequences_in(each) for name, each in sources.items()}):
        if new & set(pair):
            return (
                f"the sources {show(sorted(pair))} hold some of the same tokens, so the new one "
                "would repeat what was read. Make a new source only of new files"
            )
    return None
