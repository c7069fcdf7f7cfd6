"""What a recipe says. `docs/recipes.md` specifies the format. It is stored, so keep its meaning."""

import os
from collections.abc import Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

from shardeck._base import show
from shardeck._files import Settings, absolute, urls
from shardeck._recipes.entries import Entry, Origin, parsed
from shardeck._recipes.options import blocklist_from, content_of, readers_from
from shardeck._state import codec

VERSION = 1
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
    #: The stages that balance their steps. That moves no sample, so a state does not hold it.
    balanced: set[str]


def read(given: Any, secrets: Settings) -> Spec:
    if isinstance(given, Mapping):
        top, folder = Entry(given, (), Origin("the recipe", {})), os.getcwd()
    else:
        path = urls.typed("recipe", given, "a YAML file's path, or a dict")
        top, folder = parsed(path, content_of(path, secrets)), os.path.dirname(absolute(path))
    readers = readers_from(folder)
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
            merged["exclude"] = blocklist_from(merged["exclude"], folder, settings)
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
    balanced = set()
    for entry in listed:
        named = _required(entry, entry.entries([*_STAGE, "balance"]), "name")["name"]
        if (name := named.text()) in stages:
            raise named.refusal(f"is {show(name)}, as an earlier stage's is")
        stage = found["stages"].at(name, entry.value, entry.value)
        stages[name], balance = _stage(stage, sources), stage.entries().get("balance")
        if balance is not None and not balance.is_null and balance.choice(True, False):
            balanced.add(name)
    seed = shared.get("seed", 0)
    return Spec(top.origin, seed, sources, list(stages.values()), exclude, balanced)


def _required(whole: Entry, entries: dict[str, Entry], *keys: str) -> dict[str, Entry]:
    for key in (key for key in keys if key not in entries or entries[key].is_null):
        raise whole.refusal(f"lacks the key {key!r}")
    return entries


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
                f"{tokens:,} tokens. Lower it, or delete it"
            )
    ramp.sort()
    if not ramp or ramp[0][0] or any(one[0] == other[0] for one, other in pairwise(ramp)):
        raise given.refusal("must start at 0, and have one size for each number of tokens")
    for (since, batch), (end, _) in pairwise(ramp):
        if end - since < batch:
            raise given.refusal(
                f"changes at {end:,} tokens, before one update of {batch:,} is done: its keys "
                "count tokens, and not updates"
            )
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
