"""The corpora of `--corpus` and `--corpora`, matched to those that a state has fingerprints of."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardeck._base import show
from shardeck._cli.exclusions import Excluded
from shardeck._cli.folders import corpora_under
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
from shardeck._files import Settings, absolute, urls
from shardeck._formats import label, names
from shardeck._orders import Order
from shardeck._state import WHOLE, Data, comes_after, counts_of, is_same


class RunCorpus(NamedTuple):
    """One `Sequences` of the run."""

    #: Its source's name, with a number if the source has several.
    name: str
    indices: range
    sequences: Cutting
    excluded: Excluded

    def origin(self, document: int) -> dict[str, Any]:
        contents = contents_of(self.sequences.corpus)
        part, row = contents.core.origin(document)
        path = label(contents.parts[part].name).removeprefix(os.path.join(os.getcwd(), ""))
        return {"file": path, "row_in_file": row}

    def documents_from(self, file: str, row: int) -> list[int]:
        """Its numbers for a row of a file, which may be named by its tokens or by its index."""
        contents = contents_of(self.sequences.corpus)
        path = names.token_file(file if urls.is_url(file) else absolute(file))
        if path not in contents.parts.paths:
            return []
        first, stop = contents.opening.firsts[contents.parts.paths.index(path) :][:2].tolist()
        if first + row >= stop:
            return []
        return list(map(int, contents.documents_at(np.array([first + row]))))


def corpora_from(
    args: Namespace, order: Order, data: Data
) -> tuple[list[RunCorpus], dict[str, str]]:
    """With what an answer must say of those that were not found."""
    if not data:
        raise ValueError(
            "documents can be found only from a --state whose run read shardeck.Sequences, "
            "through shardeck.DataLoader or a sampler that was built on them"
        )
    if not (args.corpus or args.corpora):
        example = "PATH" if WHOLE in data else f"{next(iter(data))}=PATH"
        raise ValueError(
            f"a state does not hold paths: pass --corpus {example}, or --corpora FOLDER"
        )
    dtypes = dict(_named(given, data) for given in args.dtype or ())
    for given in (given for given in dtypes.values() if "=" in given):
        raise ValueError(
            f"--dtype {given} names no source: those with corpora are {show(list(data))}"
        )
    found = {each.name: each for each in _given(args, dtypes, order, data)}
    _add_earlier_stages(found, order, data)
    if args.corpora:
        opened = (corpora_under(each, args.format, dtypes.values()) for each in args.corpora)
        _search((contents for own in opened for contents in own), found, order, data)
    is_partial = args.corpora or args.command == "document"  # A step counts what it lacks.
    return list(found.values()), _not_found(args.corpora, found, data) if is_partial else {}


def _given(
    args: Namespace, dtypes: dict[str | None, str], order: Order, data: Data
) -> Iterator[RunCorpus]:
    paths: dict[str | None, list[str]] = {}
    for given in args.corpus or ():
        name, path = _named(given, data)
        paths.setdefault(name, []).append(path)
    for name, own in paths.items():
        options = {"format": args.format, "dtype": dtypes.get(name, dtypes.get(None))}
        wanted = data if name is None else {name: data[name]}
        corpora = [_open(path, options, data) for path in own]
        found = [list(_matches(contents, wanted, order)) for contents in corpora]
        if not any(found) and len(own) > 1:  # the files of one corpus, in its order
            corpora = [_open(own, options, data)]
            found = [list(_matches(corpora[0], wanted, order))]
        for path, contents, matches in zip(own, corpora, found, strict=False):
            if not matches:
                raise ValueError(_mismatch(f"{name}={path}" if name else path, contents, wanted))
            yield from matches


def _search(
    opened: Iterable[Contents], found: dict[str, RunCorpus], order: Order, data: Data
) -> None:
    for contents in opened:
        if new := {each.name: each for each in _matches(contents, data, order, but=found)}:
            found |= new
            _add_earlier_stages(found, order, data)
        if not _missing(found, data):
            return


def _add_earlier_stages(found: dict[str, RunCorpus], order: Order, data: Data) -> None:
    """Their corpus is the start of their rest's."""
    for rest in [each.sequences for each in found.values() if each.sequences.stages]:
        described = rest.description
        wanted = {
            n: parts for n, parts in data.items() if any(comes_after(described, p) for p in parts)
        }
        earlier = _matches(contents_of(rest.corpus), wanted, order, but=found)
        found |= {each.name: each for each in earlier}


def _names(source: str, parts: list[dict[str, Any]]) -> list[str]:
    return [source] if len(parts) == 1 else [f"{source}/{at}" for at in range(len(parts))]


def _missing(found: dict[str, RunCorpus], data: Data) -> list[str]:
    return [name for each in data.items() for name in _names(*each) if name not in found]


def _not_found(folders: list[str], found: dict[str, RunCorpus], data: Data) -> dict[str, str]:
    if not found:
        raise ValueError(
            f"--corpora {' '.join(folders)} has no corpus with the fingerprint of "
            f"{show(_missing(found, data))}. A selection, or a split by file that has since gained "
            "files, is found only by its manifest: save it there. Bare tokens need --dtype, and "
            "--corpus names other files"
        )
    missing = _missing(found, data)
    return {"corpora_not_found": ", ".join(missing)} if missing else {}


def _named(given: str, data: Data) -> tuple[str | None, str]:
    name, equals, value = given.partition("=")
    return (name, value) if equals and name in data else (None, given)


def _open(path: Any, options: dict[str, Any], data: Data) -> Contents:
    try:
        # Its fingerprint will tell whether these are the run's files.
        return open_files(
            path, **options, eos=None, bos=None, settings=Settings(), has_doubts=False
        )
    except FileNotFoundError as error:
        hint = f". The sources with corpora are {show(list(data))}" if "=" in path else ""
        raise ValueError(f"--corpus {path}: {error}{hint}") from None


def _matches(
    contents: Contents, wanted: Data, order: Order, but: Iterable[str] = ()
) -> Iterator[RunCorpus]:
    for source, parts in wanted.items():
        for at, (name, part) in enumerate(zip(_names(source, parts), parts, strict=True)):
            sequences = None if name in but else rebuilt(_candidates(contents, part), part)
            if sequences is not None and is_same(part, sequences.description):
                indices = indices_of(order, source, parts)[at]
                yield RunCorpus(name, indices, sequences, Excluded(part.get("excluded")))


def _candidates(contents: Contents, part: dict[str, Any]) -> Iterator[Contents | None]:
    """The corpus, or its first and last splits of either kind, where they have the saved counts."""
    documents, tokens = counts_of(part)
    size = documents if contents.indexed else tokens
    yield part_at(contents, 0, documents, tokens)
    if size < contents.units:
        yield part_at(contents, contents.units - size, documents, tokens)
        for cut, at in ((size, 0), (contents.units - size, 1)) if len(contents.parts) > 1 else ():
            halves = splits.by_file_at(contents, cut)
            yield halves[at] if halves and halves[at].core.tokens == tokens else None


def _mismatch(given: str, contents: Contents, wanted: Data) -> str:
    own = (contents.core.documents, contents.core.tokens)
    name, part = next((name, part) for name, parts in wanted.items() for part in parts)
    saved = counts_of(part)
    for source, parts in wanted.items():
        if any(any(_candidates(contents, each)) for each in parts):
            return (
                f"--corpus {given} is not a corpus of this run: it or its split has the right "
                f"size, but {source} had other tokens or loss masks"
            )
    counts = "{:,} documents and {:,} tokens".format
    return (
        f"--corpus {given} is not a corpus of this run, nor is its first or last split: it has "
        f"{counts(*own)}, and {name} had {counts(*saved)}"
    )
