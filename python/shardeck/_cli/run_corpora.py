"""The corpora named by `--corpus`, matched to those that a state has fingerprints of."""

import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardeck._base import checks
from shardeck._base.checks import show
from shardeck._corpus.corpus import Corpus, contents_of
from shardeck._corpus.packing import Packing
from shardeck._corpus.parts import label
from shardeck._corpus.sequences import NumpySequences, count_in
from shardeck._orders.base import Order
from shardeck._run.fingerprints import WHOLE, Data, without_exclusions

_COUNTS = ("documents", "tokens")


class RunCorpus(NamedTuple):
    """One `Sequences` of the run."""

    #: Its source's name, with a number if the source has several.
    name: str
    indices: range
    sequences: NumpySequences
    #: The count and digest of the documents that were excluded when the state was saved, if any.
    saved_exclusions: Any
    #: What `--exclude` names, if it was given.
    excluded: frozenset[int] | None = None

    @property
    def saved_count(self) -> int:
        saved = self.saved_exclusions
        count = saved.get("count") if isinstance(saved, dict) else saved
        return checks.integer("the count of a state's exclusions", count)

    def file_of(self, document: int) -> str:
        contents = contents_of(self.sequences.corpus)
        path = label(contents.parts[contents.core.locate(document)[0]].name)
        return path.removeprefix(os.path.join(os.getcwd(), ""))


def corpora_from(args: Namespace, order: Order, data: Data) -> list[RunCorpus]:
    if not data:
        raise ValueError(
            "documents can be found only from a --state whose run read shardeck.Sequences, "
            "through shardeck.DataLoader or a sampler that was built on them"
        )
    if not args.corpus:
        example = "PATH" if WHOLE in data else f"{next(iter(data))}=PATH"
        raise ValueError(f"a state does not hold paths: pass --corpus {example}")
    paths: dict[str | None, list[str]] = {}
    for given in args.corpus:
        name, path = _named(given, data)
        paths.setdefault(name, []).append(path)
    dtypes = dict(_named(given, data) for given in args.dtype or ())
    for given in (given for given in dtypes.values() if "=" in given):
        raise ValueError(
            f"--dtype {given} names no source: those with corpora are {show(list(data))}"
        )
    by_name: dict[str, RunCorpus] = {}
    for name, own in paths.items():
        options = {"format": args.format, "dtype": dtypes.get(name, dtypes.get(None))}
        wanted = data if name is None else {name: data[name]}
        corpora = [_open(path, options, data) for path in own]
        found = [_found_in(corpus, wanted, order) for corpus in corpora]
        if not any(found) and len(own) > 1:  # the files of one corpus, in its order
            found, corpora = (
                [_found_in(joined := Corpus(own, **options), wanted, order)],
                [joined],
            )
        for path, corpus, matches in zip(own, corpora, found, strict=False):
            if not matches:
                given = path if name is None else f"{name}={path}"
                raise ValueError(_mismatch(given, corpus, wanted))
            by_name |= {match.name: match for match in matches}
    return list(by_name.values())


def _named(given: str, data: Data) -> tuple[str | None, str]:
    name, equals, value = given.partition("=")
    return (name, value) if equals and name in data else (None, given)


def _open(path: str, options: dict[str, Any], data: Data) -> Corpus:
    try:
        return Corpus(path, **options)
    except FileNotFoundError as error:
        hint = f". The sources with corpora are {show(list(data))}" if "=" in path else ""
        raise ValueError(f"--corpus {path}: {error}{hint}") from None


def _found_in(corpus: Corpus, wanted: Data, order: Order) -> list[RunCorpus]:
    matches = (_matches(corpus, source, parts, order) for source, parts in wanted.items())
    return [match for found in matches for match in found]


def _matches(
    corpus: Corpus, source: str, parts: list[dict[str, Any]], order: Order
) -> Iterator[RunCorpus]:
    ranges = order.all_sources.ranges() if order.all_sources else {WHOLE: range(order.dataset_size)}
    indices = ranges.get(source, range(0))
    sizes = list(map(_size, parts))
    for at, part in enumerate(parts):
        for candidate in _candidates(corpus, part):
            seed, shuffle = part.get("seed", 0), part.get("shuffle", True)
            packing = Packing.checked(part.get("packing"), part.get("too_long"))
            sequences = NumpySequences(candidate, part["seq_len"], seed, shuffle, packing=packing)
            if sequences.describe() != without_exclusions(part):
                continue
            if sum(sizes) != len(indices):
                raise ValueError(
                    f"{source} has {len(indices):,} samples, but its corpora have {sum(sizes):,} "
                    "sequences: another dataset stood between, so its documents cannot be told"
                )
            name = source if len(parts) == 1 else f"{source}/{at}"
            own = indices[sum(sizes[:at]) :][: sizes[at]]
            yield RunCorpus(name, own, sequences, part.get("excluded"))
            break


def _size(part: dict[str, Any]) -> int:
    tokens, seq_len = _number(part, "tokens"), _number(part, "seq_len")
    return _number(part, "rows") if "packing" in part else count_in(tokens, seq_len)


def _number(part: dict[str, Any], field: str) -> int:
    return checks.integer(f"the {field} of a state's corpus", part.get(field), 1)


def _candidates(corpus: Corpus, part: dict[str, Any]) -> list[Corpus]:
    """The corpus, or its first and last splits of the saved size, if they have enough tokens."""
    contents = contents_of(corpus)
    size, total = _number(part, "documents" if contents.indexed else "tokens"), contents.units
    if size > total:
        return []
    splits = (
        [corpus]
        if size == total
        else [corpus.split([size, total - size])[0], corpus.split([total - size, size])[1]]
    )
    return [split for split in splits if split.num_tokens == part["tokens"]]


def _mismatch(given: str, corpus: Corpus, wanted: Data) -> str:
    own = (len(corpus), corpus.num_tokens)
    name, part = next((name, part) for name, parts in wanted.items() for part in parts)
    saved = tuple(_number(part, field) for field in _COUNTS)
    for source, parts in wanted.items():
        if any(_candidates(corpus, each) for each in parts):
            return (
                f"--corpus {given} is not a corpus of this run: it or its split has the right "
                f"size, but {source} had other tokens or loss masks"
            )
    counts = "{:,} documents and {:,} tokens".format
    return (
        f"--corpus {given} is not a corpus of this run, nor is its first or last split: it has "
        f"{counts(*own)}, and {name} had {counts(*saved)}"
    )
