"""The documents named by `--exclude`, checked against what a state records of them."""

from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks
from shardeck._base.checks import show
from shardeck._cli import files, numbers
from shardeck._cli.run_corpora import RunCorpus
from shardeck._corpus.sequences import NumpySequences


def excluding(corpora: list[RunCorpus], given: list[str]) -> list[RunCorpus]:
    """The corpora, each with the documents that these values of `--exclude` name in it."""
    listed: dict[str, list[NDArray[np.int64]]] = {}
    for text in given:
        name, value = _named(text, [data.name for data in corpora])
        listed.setdefault(name, []).append(_documents(value))
    return [
        _checked(data, np.concatenate(listed[data.name])) if data.name in listed else data
        for data in corpora
    ]


def _named(text: str, names: list[str]) -> tuple[str, str]:
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, text.removeprefix(f"{name}=")
    if len(names) > 1 or ("=" in text and not Path(text).exists()):
        raise ValueError(
            f"--exclude {show(text)} must name one of the corpora that --corpus has given, "
            f"{show(names)}, as in --exclude {names[0]}=3,5"
        )
    return names[0], text


def _documents(value: str) -> NDArray[np.int64]:
    listed: Any
    if value.lower().endswith(".npy"):
        listed = files.read_array("--exclude", Path(value))
    else:
        try:
            listed = numbers.several(value)
        except ArgumentTypeError as error:
            raise ValueError(f"--exclude takes documents' numbers or a .npy: {error}") from None
    return checks.vector(f"--exclude {show(value)}", listed, integers=True).astype(np.int64)


def _checked(data: RunCorpus, documents: NDArray[np.int64]) -> RunCorpus:
    try:
        # Any length will do, and a packed corpus may be shorter than the run's.
        own = NumpySequences(data.sequences.corpus, 1, exclude=documents)
    except ValueError as error:
        raise ValueError(f"--exclude, for {data.name}: {error}") from None
    excluded = frozenset(documents.tolist())
    if data.saved_exclusions not in (None, own.exclusions()):
        raise ValueError(
            f"--exclude gives {len(excluded):,} documents of {data.name}, which are not the "
            f"{data.saved_count:,} that were excluded when the state was saved: pass what its "
            "Sequences had as exclude then"
        )
    return data._replace(excluded=excluded)


def is_excluded(data: RunCorpus, document: int) -> bool | str:
    """Whether it is, or "unknown" if the state records exclusions and none were given."""
    if data.excluded is not None:
        return document in data.excluded
    return data.saved_exclusions is not None and "unknown"


def facts(corpora: list[RunCorpus]) -> dict[str, str]:
    """What an answer must say about the exclusions in these corpora, if there are any."""
    notes = [note for data in corpora if (note := _note(data))]
    return {"exclusions": "; ".join(notes)} if notes else {}


def _note(data: RunCorpus) -> str | None:
    if data.saved_exclusions is not None:
        note = f"{data.name} had {data.saved_count:,} when the state was saved"
        if data.excluded is None:
            return f"{note}: name them with --exclude {data.name}=..."
        return f"{note}, and may have had others before"
    if data.excluded is not None:
        return f"{data.name} has {len(data.excluded):,} by --exclude, but the state records none"
    return None
