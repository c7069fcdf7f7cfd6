"""What a recipe says. `docs/recipes.md` specifies the format. It is stored, so keep its meaning."""

import glob
import os
from collections.abc import Callable, Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import quote

from shardeck._base import MAX_ORDER_LENGTH, from_json, show
from shardeck._corpus import Corpus
from shardeck._files import Places, Settings, absolute, urls
from shardeck._formats import FORMATS
from shardeck._recipes.entries import Entry, Origin, parsed
from shardeck._state import codec

VERSION = 1
_LARGEST = 16 << 20
_OF_THE_LOADER = ("style", "varlen")
_STAGE = ("name", "tokens", "seq_len", "batch_tokens", "weights")


class StageSpec(NamedTuple):
    name: str
    tokens: int
    seq_len: int
    #: (the stage's tokens from which it holds, tokens in an update), ascending from 0.
    batch_tokens: list[tuple[int, int]]
    #: The shares, which add up to 1. None of them is 0.
    weights: dict[str, float]

    def updates_after(self, done: int, scale: Fraction) -> list[tuple[int, int]]:
        """(how many, the sequences in each) for all that still fit, after so many of its tokens."""
        budget, found = int(self.tokens * scale), []
        ends = [int(start * scale) for start, _ in self.batch_tokens[1:]] + [budget]
        for (_, size), end in zip(self.batch_tokens, ends, strict=True):
            if (count := min(-((done - end) // size), (budget - done) // size)) > 0:
                found.append((count, size // self.seq_len))
                done += count * size
            if done < end:
                break
        return found


class Spec(NamedTuple):
    origin: Origin
    seed: int
    #: The options of each, with those at the top of the file filled in.
    sources: dict[str, dict[str, Any]]
    stages: list[StageSpec]
    #: The blocklist for all sources: each file, and its rows.
    exclude: dict[str, Any]


def read(given: Any, secrets: Settings) -> Spec:
    if isinstance(given, Mapping):
        top, folder = Entry(given, (), Origin("the recipe", {})), os.getcwd()
    else:
        path = urls.typed("recipe", given, "a YAML file's path, or a dict")
        top, folder = parsed(path, _content(path, secrets)), os.path.dirname(absolute(path))
    readers = _readers(folder)
    if "version" in (found := top.entries()) and found["version"].whole(1) > VERSION:
        raise found["version"].refusal(
            f"is newer than this release reads ({VERSION}): upgrade shardeck"
        )
    shared_keys = readers.keys() - {"path", "loss_masks"}
    found = _required(
        top,
        top.entries(["sources", "stages", "version", *sorted(shared_keys)]),
        "sources",
        "stages",
    )

    def options(entries: dict[str, Entry], defaults: dict[str, Any]) -> dict[str, Any]:
        own = {key: None if each.is_null else readers[key](each) for key, each in entries.items()}
        merged = {key: value for key, value in (defaults | own).items() if value is not None}
        if "exclude" in merged:  # Its file is reached as the sources are.
            settings = Settings(options=merged.get("storage_options", {}) | secrets.options)
            merged["exclude"] = _blocklist(merged["exclude"], folder, settings)
        return merged

    shared = options({key: each for key, each in found.items() if key in shared_keys}, {})
    exclude, sources = shared.pop("exclude", {}), {}
    if not isinstance(exclude, dict):
        raise found["exclude"].refusal("is for all sources, so it must give each file's rows")
    for name, entry in found["sources"].entries().items():
        if "@" in name:
            raise entry.refusal("has an @ in its name, which marks a source's earlier stages")
        own = entry.entries([*readers, *_OF_THE_LOADER]) if entry.is_mapping else {"path": entry}
        for key in (key for key in _OF_THE_LOADER if key in own):
            raise own[key].refusal("belongs to the program: pass it to stage.loader")
        sources[name] = options(_required(entry, own, "path"), shared)
    stages: dict[str, StageSpec] = {}
    if not 1 <= len(listed := found["stages"].items()) <= codec.MOST_STAGES:
        raise found["stages"].refusal(
            f"must list 1 to {codec.MOST_STAGES} stages, and has {len(listed):,}"
        )
    for entry in listed:
        named = _required(entry, entry.entries(_STAGE), "name")["name"]
        if (name := named.text()) in stages:
            raise named.refusal(f"is {show(name)}, as an earlier stage's is")
        stages[name] = _stage(found["stages"].at(name, entry.value, entry.value), sources)
    return Spec(top.origin, shared.get("seed", 0), sources, list(stages.values()), exclude)


def _content(path: str, settings: Settings, largest: int = _LARGEST) -> bytes:
    file = Places(settings.for_paths([path]).storage()).of(path).open(path)
    if file.size > largest:
        raise ValueError(f"{path} has {file.size:,} bytes, and may have {largest:,}")
    return file.read(0, file.size)


def _required(whole: Entry, entries: dict[str, Entry], *keys: str) -> dict[str, Entry]:
    for key in (key for key in keys if key not in entries or entries[key].is_null):
        raise whole.refusal(f"lacks the key {key!r}")
    return entries


# Sources


def _readers(folder: str) -> dict[str, Callable[[Entry], Any]]:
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


def _blocklist(entry: Entry, folder: str, settings: Settings) -> Any:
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
    content = _content(path, settings, MAX_ORDER_LENGTH)
    try:  # as pairs, since a dict would keep only the last of a file that is given twice
        pairs = from_json(content, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(pairs, tuple):
        raise ValueError(f'{path} must give each file\'s rows, as in {{"web/0.bin": [17, 42]}}')
    return pairs


# Stages


def _stage(entry: Entry, sources: Mapping[str, Any]) -> StageSpec:
    found = _required(entry, entry.entries(), *_STAGE)
    tokens, seq_len = found["tokens"].whole(1), found["seq_len"].whole(1)
    if found["seq_len"].text().strip()[-1].isalpha():
        raise found["seq_len"].refusal("must be written in full, since 4K may be 4000 or 4096")
    given = found["batch_tokens"]
    ramp = []
    for start, size in given.entries().items() if given.is_mapping else [("0", given)]:
        ramp.append((size._replace(value=start).whole(), _batch_tokens(size, seq_len)))
        if ramp[-1][0] >= tokens:
            raise size.refusal(
                f"is never reached: it counts from this stage's start, and the stage has "
                f"{tokens:,} tokens"
            )
    ramp.sort()
    if not ramp or ramp[0][0] or any(one[0] == other[0] for one, other in pairwise(ramp)):
        raise given.refusal("must start at 0, and have one size for each number of tokens")
    return StageSpec(
        found["name"].text(), tokens, seq_len, ramp, _weights(found["weights"], sources)
    )


def _batch_tokens(entry: Entry, seq_len: int) -> int:
    if (size := entry.whole(1)) % seq_len == 0:
        return size
    below = size - size % seq_len
    nearest = " or ".join(f"{each}" for each in (below, below + seq_len) if each)
    raise entry.refusal(
        f"is {size:,}, which is no multiple of seq_len, {seq_len:,}: write {nearest}"
    )


def _weights(entry: Entry, sources: Mapping[str, Any]) -> dict[str, float]:
    found = entry.entries(sources, "source")
    weights = {name: found[name].number() for name in sorted(found)}
    if not (total := sum(weights.values())):
        raise entry.refusal("must give some source a weight above 0")
    if any(each.is_percent for each in found.values()) and abs(total - 1) > 0.02:
        raise entry.refusal(f"add up to {float(total):.1%}: write all or none of them with %")
    return {name: float(weight / total) for name, weight in weights.items() if weight}
