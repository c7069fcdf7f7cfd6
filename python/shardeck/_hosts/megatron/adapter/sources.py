"""Which of a checkpoint's sources each path is. Megatron's flags give a source no name."""

from typing import Any

from shardeck._base import codec
from shardeck._corpus.corpus import contents_of
from shardeck._torch.sequences import Sequences


def fingerprint_of(sequences: Sequences) -> str:
    return contents_of(sequences.corpus).fingerprint


def named(sources: dict[str, Sequences], saved: Any) -> dict[str, Sequences]:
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
    return by_name
