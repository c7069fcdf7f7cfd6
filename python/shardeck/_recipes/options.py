"""The options of a source in a recipe: its paths, its limits and its blocklist."""

import glob
import os
from collections.abc import Callable
from fractions import Fraction
from typing import Any
from urllib.parse import quote

from shardeck._base import MAX_ORDER_LENGTH, from_json, show
from shardeck._corpus import Corpus
from shardeck._files import Places, Settings, urls
from shardeck._formats import FORMATS
from shardeck._recipes.entries import Entry

_LARGEST = 16 << 20


def content_of(path: str, settings: Settings, largest: int = _LARGEST) -> bytes:
    file = Places(settings.for_paths([path]).storage()).of(path).open(path)
    if file.size > largest:
        raise ValueError(f"{path} has {file.size:,} bytes, and may have {largest:,}")
    return file.read(0, file.size)


def readers_from(folder: str) -> dict[str, Callable[[Entry], Any]]:
    """For each option of a source."""

    def paths(entry: Entry) -> Any:
        if isinstance(entry.value, Corpus):
            return entry.value
        if entry.is_list:
            return [_pattern(each, folder) for each in entry.items()]
        return _pattern(entry, folder)

    return {
        "path": paths,
        "loss_masks": paths,
        "format": lambda entry: entry.choice(*FORMATS),
        "dtype": Entry.text,
        "eos": Entry.whole,
        "bos": Entry.whole,
        "mmap": lambda entry: entry.choice(True, False),
        "storage_options": _storage_options,
        "cache": lambda entry: _located(entry, "" if urls.is_url(folder) else folder),
        "seed": lambda entry: entry.whole(-(2**63), 2**64 - 1),
        "shuffle": lambda entry: entry.choice(True, False, "cuts"),
        "isolate_documents": lambda entry: entry.choice(True, False, "positions"),
        "exclude": lambda entry: entry,
        "packing": lambda entry: entry.choice("whole", "best_fit"),
        "too_long": lambda entry: entry.choice("raise", "split", "truncate", "drop"),
        "pad_token": Entry.whole,
        "max_laps": _max_laps,
        "validation": _validation,
    }


def _joined(folder: str, given: str) -> str:
    path = os.path.expanduser(urls.checked(given))
    if urls.looks_like_url(path) or os.path.isabs(path):
        return path
    path = path.removeprefix("./")
    return os.path.join(folder, quote(path) if urls.is_plain_http(folder) else path)


def _located(entry: Entry, folder: str) -> str:
    text = entry.text()
    with entry.origin.blaming(entry.key):
        return _joined(folder, text)


def _pattern(entry: Entry, folder: str) -> str:
    """The recipe's own folder is no part of a glob."""
    path = _located(entry, folder)
    is_glob = glob.escape(entry.text()) != entry.text() and not os.path.lexists(path)
    return _located(entry, glob.escape(folder)) if is_glob else path


def _storage_options(entry: Entry) -> dict[str, str]:
    found = entry.entries()
    options = {name: each.text() for name, each in found.items()}
    for name in sorted(options.keys() - Settings(options=options).without_secrets().options.keys()):
        raise found[name].refusal(
            "is a secret, which a recipe must not hold: put it in the environment, or pass it in "
            "Recipe(..., storage_options=)"
        )
    return options


def _max_laps(entry: Entry) -> Fraction:
    if not (laps := float(entry.number())):
        raise entry.refusal("must be above 0: to leave a source out, give it no weight")
    return Fraction(repr(laps))  # as a mixture reads it


def _validation(entry: Entry) -> float:
    share = entry.number()
    if share > 1 or (share == 1 and not entry.is_percent):
        raise entry.refusal(f"must be a share such as 0.1% or 0.001, got {show(entry.text())}")
    return float(share)


def blocklist_from(entry: Entry, folder: str, settings: Settings) -> Any:
    """Each file's rows, given here or in a JSON file. Or else a source's own numbers."""
    if entry.is_list or hasattr(entry.value, "ndim"):
        return _rows(entry)
    if entry.is_mapping:
        pairs = [(file, _rows(rows)) for file, rows in entry.entries().items()]
    else:
        path = _located(entry, folder)
        with entry.origin.blaming(entry.key):
            pairs, folder = _pairs_in(path, settings), os.path.dirname(path)
        pairs = [(file, _rows(entry.at(file, rows, None))) for file, rows in pairs]
    found: dict[str, Any] = {}
    with entry.origin.blaming(entry.key):
        for file, rows in pairs:
            if (path := _joined(folder, file)) in found:
                raise ValueError(f"{file} is given twice")
            found[path] = rows
    return found


def _rows(entry: Entry) -> Any:
    is_plain = isinstance(entry.value, list) and set(map(type, entry.value)) == {int}
    if is_plain or hasattr(entry.value, "ndim"):  # There may be millions.
        return entry.value
    if entry.is_list:
        return [each.whole() for each in entry.items()]
    return "all" if entry.text().strip().lower() == "all" else [entry.whole()]


def _pairs_in(path: str, settings: Settings) -> Any:
    content = content_of(path, settings, MAX_ORDER_LENGTH)
    try:  # as pairs, since a dict would keep only the last of a file that is given twice
        pairs = from_json(content, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(pairs, tuple):
        raise ValueError(f'{path} must give each file\'s rows, as in {{"web/0.bin": [17, 42]}}')
    return pairs
