"""Which of a checkpoint's sources each path is. Megatron's flags give a source no name."""

from typing import Any

from shardeck._base import show
from shardeck._corpus import contents_of
from shardeck._run import sharing_tokens
from shardeck._sources import sequences_in
from shardeck._state import codec
from shardeck._torch import Sequences


def fingerprint_of(sequences: Sequences) -> str:
    return contents_of(sequences.corpus).fingerprint


def named(sources: dict[str, Sequences], saved: Any, adopt: bool) -> dict[str, Sequences]:
    """A source's name is its first path. One that has moved is known by its fingerprint."""
    known = codec.pop_data(codec.read(saved)[1]) if saved else {}
    gone: dict[Any, list[str]] = {}
    for name, parts in known.items():
        if name not in sources and len(parts) == 1:
            gone.setdefault(parts[0].get("fingerprint"), []).append(name)
    by_name = {}
    for path, sequences in sources.items():
        earlier = None if path in known else gone.get(fingerprint_of(sequences))
        by_name[earlier.pop(0) if earlier else path] = sequences
    if known and not adopt and (risk := _risk_of_repeats(by_name, list(known))):
        raise ValueError(f"{risk}. To go on all the same, pass adopt=True beside remix=True")
    return by_name


def _risk_of_repeats(sources: dict[str, Sequences], known: list[str]) -> str | None:
    """A new source starts at its first sequence, even if another path has read its tokens."""
    new = sources.keys() - set(known)
    if not new:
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
