"""The corpora of `--corpus` and `--corpora`, matched to those that a state has fingerprints of."""

import glob
import math
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from shardeck._base import show
from shardeck._cli.output import Answer, Decode, short_path
from shardeck._corpus import (
    Contents,
    Cutting,
    contents_of,
    indices_of,
    open_files,
    part_at,
    rebuilt,
    splits,
)
from shardeck._files import Places, Settings, absolute, families, urls
from shardeck._formats import names
from shardeck._orders import Order
from shardeck._recipes import OpenRecipe
from shardeck._state import WHOLE, Data, Description, exclusions, rest_of

UNKNOWN = "unknown"
_Found = dict[str, "RunCorpus"]


class RunCorpus:
    """One `Sequences` of the run. Its name is its source's, with a number if that has several."""

    def __init__(self, name: str, indices: range, sequences: Cutting, excluded: Any) -> None:
        self.name, self.indices, self.sequences = name, indices, sequences
        # None for a state from an earlier release, which only counts them.
        self._exclusions = [] if excluded is None else exclusions.additions(excluded)
        self.has_exclusions = self._exclusions != []

    def origin(self, document: int) -> Answer:
        part, row = self.sequences.contents.core.origin(document)
        return {"file": short_path(self.sequences.contents.parts[part].name), "row_in_file": row}

    def documents_from(self, file: str, row: int) -> list[int]:
        """Its numbers for a row of a file, which may be named by its tokens or by its index."""
        contents = self.sequences.contents
        path = names.token_file(file if urls.is_url(file) else absolute(file))
        if (at := contents.parts.numbers.get(path)) is None:
            return []
        first, stop = contents.opening.firsts[at : at + 2].tolist()
        return contents.documents_at(np.array([first + row])).tolist() if first + row < stop else []

    def is_excluded(self, document: int, position: int | None) -> bool | str:
        """At an absolute position, or else when the state was saved."""
        if self._exclusions is None:
            return UNKNOWN
        for since, documents in self._exclusions:
            at = np.searchsorted(documents, np.uint64(document))
            if at < len(documents) and documents[at] == document:
                return position is None or (UNKNOWN if since is None else since <= position)
        return False

    def spans(self, index: int, lap: int, at: int | None, decode: Decode | None) -> list[Answer]:
        """Those of one of its samples. Given a position, each says if it was excluded then."""
        found = []
        for number, start, stop in self.sequences.spans(index - self.indices.start, lap):
            span = {"corpus": self.name, "document": number, "start": start, "stop": stop}
            marks = {} if at is None else {"excluded": self.is_excluded(number, at)}
            text = {"text": decode(self.sequences.corpus[number][start:stop])} if decode else {}
            found.append(span | marks | self.origin(number) | text)
        return found

    def lap_of_corpus(self, sequence: int, lap: int) -> int:
        """Over all its stages. A rest's own laps are only stretches of those."""
        if not (rest := rest_of(self.sequences.description, 0)):
            return lap
        return max(math.floor(rest.laps_after(lap * rest.size + sequence)), rest.laps - 1)

    def trained_spans(self, sequence: int, lap: int) -> list[tuple[int, int, int]]:
        """A rest's sequence may end in the next piece's first token, which it does not train on."""
        spans = self.sequences.spans(sequence, lap)
        _, start, stop = spans[-1]
        return spans[:-1] if self.sequences.is_rest and start and stop == start + 1 else spans


def corpora_from(
    args: Namespace, recipe: OpenRecipe | None, order: Order, data: Data
) -> tuple[list[RunCorpus], Answer]:
    """With what an answer must say of those that were not found."""
    data = {name: parts for name, parts in data.items() if all(each.is_corpus for each in parts)}
    if not data:
        raise ValueError(
            "documents can be found only from a --state whose run read shardeck.Sequences, "
            "through shardeck.DataLoader or a sampler that was built on them"
        )
    if not (args.recipe or args.corpus or args.corpora):
        example = "PATH" if WHOLE in data else f"{next(iter(data))}=PATH"
        raise ValueError(
            f"a state does not hold paths: pass --corpus {example}, --corpora FOLDER or "
            "--recipe FILE"
        )
    dtypes = dict(_named(given, data) for given in args.dtype or ())
    for given in (given for given in dtypes.values() if "=" in given):
        known = show(list(data))
        raise ValueError(f"--dtype {given} names no source: those with corpora are {known}")
    found = _given(args, dtypes, order, data) | (_of_recipe(recipe, order, data) if recipe else {})
    _add_stages(found, order, data)
    opened = (_corpora_under(each, args.format, dtypes.values()) for each in args.corpora or ())
    for contents in chain.from_iterable(opened):
        if new := _matches(contents, data, order, but=found):
            found |= new
            _add_stages(found, order, data)
        if not _missing(found, data):
            break
    missing = _missing(found, data)
    if not found:
        raise ValueError(
            f"--corpora {' '.join(args.corpora)} has no corpus with the fingerprint of "
            f"{show(missing)}. A selection, or a split by file that has since gained "
            "files, is found only by its manifest: save it there. Bare tokens need --dtype, and "
            "--corpus names other files"
        )
    is_told = missing and (args.corpora or args.command == "document")  # A step counts its gaps.
    return list(found.values()), {"corpora_not_found": ", ".join(missing)} if is_told else {}


def _named(given: str, data: Data) -> tuple[str | None, str]:
    name, equals, value = given.partition("=")
    return (name, value) if equals and name in data else (None, given)


def _of_recipe(recipe: OpenRecipe, order: Order, data: Data) -> _Found:
    """A source's earlier stages have its name, an @ and a number."""
    found: _Found = {}
    for name, parts in data.items():
        source = recipe.sources.get(own := name.partition("@")[0])
        if not (matches := source and _matches(contents_of(source.train), {name: parts}, order)):
            raise recipe.origin.refusal(
                ("sources", own), "is not what this run read: keep its files, validation and seed"
            )
        found |= matches
    return found


def _given(args: Namespace, dtypes: dict[str | None, str], order: Order, data: Data) -> _Found:
    paths: dict[str | None, list[str]] = {}
    for name, path in (_named(given, data) for given in args.corpus or ()):
        paths.setdefault(name, []).append(path)
    found: _Found = {}
    for name, own in paths.items():
        dtype = dtypes.get(name, dtypes.get(None))
        wanted = data if name is None else {name: data[name]}
        corpora = [_open(path, args.format, dtype, data) for path in own]
        matched = [_matches(contents, wanted, order) for contents in corpora]
        if not any(matched) and len(own) > 1:  # the files of one corpus, in its order
            corpora = [_open(own, args.format, dtype, data)]
            matched = [_matches(corpora[0], wanted, order)]
        for path, contents, matches in zip(own, corpora, matched, strict=False):
            if not matches:
                raise ValueError(_mismatch(f"{name}={path}" if name else path, contents, wanted))
            found |= matches
    return found


def _open(path: Any, format: str | None, dtype: str | None, data: Data) -> Contents:
    try:  # Its fingerprint will tell whether these are the run's files.
        return open_files(path, format, dtype, None, None, Settings(), has_doubts=False)
    except FileNotFoundError as error:
        hint = f". The sources with corpora are {show(list(data))}" if "=" in path else ""
        raise ValueError(f"--corpus {path}: {error}{hint}") from None


def _add_stages(found: _Found, order: Order, data: Data) -> None:
    """Their corpus is the start of their rest's."""
    for rest in [each.sequences for each in found.values() if each.sequences.stages]:
        is_earlier = rest.description.comes_after
        wanted = {name: parts for name, parts in data.items() if any(map(is_earlier, parts))}
        found |= _matches(rest.contents, wanted, order, but=found)


def _names(source: str, parts: list[Description]) -> list[str]:
    return [source] if len(parts) == 1 else [f"{source}/{at}" for at in range(len(parts))]


def _missing(found: _Found, data: Data) -> list[str]:
    return [name for each in data.items() for name in _names(*each) if name not in found]


def _matches(contents: Contents, wanted: Data, order: Order, but: Iterable[str] = ()) -> _Found:
    found = {}
    for source, parts in wanted.items():
        for at, (name, part) in enumerate(zip(_names(source, parts), parts, strict=True)):
            sequences = None if name in but else rebuilt(_candidates(contents, part), part)
            if sequences is not None and part.is_same(sequences.description):
                indices = indices_of(order, source, parts)[at]
                found[name] = RunCorpus(name, indices, sequences, part.get("excluded"))
    return found


def _candidates(contents: Contents, part: Description) -> Iterator[Contents | None]:
    """The corpus, or its first and last splits of either kind, where they have the saved counts."""
    documents, tokens = part.counts()
    size = documents if contents.indexed else tokens
    yield part_at(contents, 0, documents, tokens)
    if size < contents.units:
        yield part_at(contents, contents.units - size, documents, tokens)
        for cut, at in ((size, 0), (contents.units - size, 1)) if len(contents.parts) > 1 else ():
            halves = splits.by_file_at(contents, cut)
            yield halves[at] if halves and halves[at].core.tokens == tokens else None


def _mismatch(given: str, contents: Contents, wanted: Data) -> str:
    refusal = f"--corpus {given} is not a corpus of this run"
    for source, parts in wanted.items():
        if any(any(_candidates(contents, each)) for each in parts):
            other = f"{source} had other tokens or loss masks"
            return f"{refusal}: it or its split has the right size, but {other}"
    name, part = next((name, part) for name, parts in wanted.items() for part in parts)
    counts = "{:,} documents and {:,} tokens".format
    own, saved = counts(contents.core.documents, contents.core.tokens), counts(*part.counts())
    return f"{refusal}, nor is its first or last split: it has {own}, and {name} had {saved}"


def _corpora_under(given: str, format: str | None, dtypes: Iterable[Any]) -> Iterator[Contents]:
    """Every likely way to open its files. Manifests open at once, so they come first."""
    folder = os.path.expanduser(urls.checked(given))
    settings = Settings().for_paths([folder])
    place = Places(settings.storage()).of(folder)
    if not place.is_folder(folder):
        raise ValueError(f"--corpora {given} is not a folder. For one corpus, use --corpus")
    folder = place.absolute(folder).removesuffix("/")
    paths = names.in_order(place.glob(f"{glob.escape(folder)}/**"))
    wanted = names.wanted_suffixes(format)
    others = names.without_caches(names.without_manifests(paths))
    files = [path for path in others if format == "flat" or path.endswith(tuple(wanted))]
    manifests = [[path] for path in paths if path.endswith(names.MANIFEST)]
    for group in dict.fromkeys(map(tuple, chain(manifests, _groups(files), zip(files)))):
        for dtype in dict.fromkeys([None, *dtypes]):
            # Most groups are no corpus, and a folder may hold anything.
            with suppress(ValueError, FileNotFoundError):
                yield open_files(group, format, dtype, None, None, Settings(), has_doubts=False)
                break


def _groups(files: list[str]) -> Iterator[list[str]]:
    """The files under each folder, from the deepest up: all together, and by their names."""
    below: dict[str, list[str]] = {}
    top = os.path.dirname(os.path.commonprefix(files))  # noqa: RUF071 (URLs too)
    for file in files:
        folder = file
        while len(folder := os.path.dirname(folder)) > len(top):
            below.setdefault(folder, []).append(file)
    for group in (*(below[folder] for folder in sorted(below, key=len, reverse=True)), files):
        yield from filter(None, (group, *families.families(group)))
