"""The description that saved state has of a source's data.

A *stage* is how a corpus was cut, and how far a run had come in its lap. The description of a rest
lists the stages that it comes after.
"""

from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from shardeck import _core
from shardeck._base import checks, from_json, show, to_json
from shardeck._orders import Order, Rest
from shardeck._state.progress import Stage, next_lap

#: The source's name under an order that has no sources.
WHOLE = "dataset"
#: The fields that a stage shares with the description of its sequences.
CUTTING = ("documents", "tokens", "fingerprint", "seq_len", "seed", "shuffle")
#: The fields of a description that move no token. Each has its own rule at a resume.
_NOTES = ("excluded", "files", "marks", "rest", "selection", "wrapped")


class Stretch(NamedTuple):
    """The tokens from `start` to `stop` of one file."""

    file: Hashable
    start: int
    stop: int


class Description(dict[str, Any]):
    """A saved one may be damaged, so a field is checked as it is read."""

    @classmethod
    def of(cls, rows: int, fields: dict[str, Any]) -> "Description":
        """Of data that is no corpus, as a saved state would give it back."""
        if taken := fields.keys() & {*_NOTES, "after", "rows", "seq_len"}:
            raise ValueError(f"describe() has the key {min(taken)!r}, which only a corpus may have")
        return cls({"rows": rows} | from_json(to_json(fields)))

    @property
    def is_corpus(self) -> bool:
        return "seq_len" in self or "rows" not in self

    def bare(self) -> dict[str, Any]:
        return {field: value for field, value in self.items() if field not in _NOTES}

    @cached_property
    def identity(self) -> Hashable:
        return repr(sorted(self.bare().items()))

    def number(self, field: str) -> int:
        return checks.integer(f"the {field} of a state's corpus", self.get(field), 1)

    def counts(self) -> tuple[int, int]:
        return self.number("documents"), self.number("tokens")

    def lap_size(self) -> int:
        """How many sequences all of its corpus makes, without packing."""
        return _core.Sequences.count_in(self.number("tokens"), self.number("seq_len"))

    def size(self) -> int:
        return self.number("rows") if "rows" in self else self.lap_size()

    def is_same(self, own: "Description") -> bool:
        """Whether this saved one has the same tokens in the same places."""
        return self.bare() == own.bare() and self.has_selection(own.get("selection"))

    def has_selection(self, digest: str | None) -> bool:
        """A written copy of a selection has no digest, nor has an earlier release's manifest."""
        return digest is None or self.get("selection") in (None, digest)

    def first(self) -> str | None:
        """What tells its corpus's first document, and so stays when the corpus grows."""
        return str(files.get("first")) if isinstance(files := self.get("files"), dict) else None

    def stretches(self, field: str) -> list[Stretch]:
        """A few that it has ("some"), or that its split has left behind its end ("next")."""
        try:
            listed = self["files"][field] if "files" in self else []
            return [Stretch(str(file), int(start), int(stop)) for file, start, stop in listed]
        except (LookupError, TypeError, ValueError, OverflowError):
            raise ValueError(f"state's order is damaged: files is {show(self['files'])}") from None

    def stages(self) -> list[Stage]:
        """Those that it comes after."""
        stages = self.get("after", [])
        if not (isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages)):
            raise ValueError(f"state's order is damaged: after is {show(stages)}")
        return stages

    def comes_after(self, other: "Description") -> bool:
        """Whether it is a rest of `other`, or a rest of such a rest."""
        before, stages = other.stages(), self.stages()
        if "packing" in other or len(stages) <= len(before) or stages[: len(before)] != before:
            return False
        return all(stages[len(before)].get(field) == other.get(field) for field in CUTTING)


#: For each source by name, the descriptions of the datasets in it.
Data: TypeAlias = dict[str, list[Description]]


def has_corpora(data: Data) -> bool:
    return any(part.is_corpus for parts in data.values() for part in parts)


def label(name: str) -> str:
    return "the dataset" if name == WHOLE else f"source {name!r}"


def located(order: Order, data: Data) -> Iterator[tuple[str, Description, range]]:
    """Each dataset's source and indices, unless a wrapper or other data stands between."""
    ranges = order.all_sources.ranges() if order.all_sources else {WHOLE: range(order.dataset_size)}
    for name, parts in data.items():
        indices, sizes = ranges.get(name, range(0)), list(map(Description.size, parts))
        if sum(sizes) == len(indices) and not any(part.get("wrapped") for part in parts):
            for part, size in zip(parts, sizes, strict=True):
                yield name, part, indices[:size]
                indices = indices[size:]


def rests_in(order: Order, data: Data) -> tuple[Rest, ...]:
    with_rests = {name: parts for name, parts in data.items() if any("rest" in p for p in parts)}
    parts = located(order, with_rests) if with_rests else ()
    return tuple(sorted(filter(None, (rest_of(part, at.start) for _, part, at in parts))))


def rest_of(part: Description, first: int) -> Rest | None:
    """The one that a dataset is, whose indices begin at `first`."""
    if "rest" not in part or not (later := next_lap(part.stages(), part.get("seed"))):
        return None
    rows = checks.integer("the rest of a state's corpus", part["rest"])
    return Rest(first, part.size(), rows, part.lap_size() or 1, later.lap)
