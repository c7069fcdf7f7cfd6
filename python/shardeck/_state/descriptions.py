"""Reading the description that saved state has of one corpus's sequences.

A *stage* is how a corpus was cut, and how far a run had come in its lap. The description of a rest
lists the stages that it comes after.
"""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

from shardeck import _core
from shardeck._base import checks, show
from shardeck._orders import Order, Rest
from shardeck._state.progress import Progress

Part: TypeAlias = dict[str, Any]
Stage: TypeAlias = dict[str, Any]
#: For each source by name, the descriptions of the datasets in it.
Data: TypeAlias = dict[str, list[Part]]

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


def bare(description: Part) -> Part:
    return {field: value for field, value in description.items() if field not in _NOTES}


def identity_of(description: Part) -> Hashable:
    return repr(sorted(bare(description).items()))


def label(name: str) -> str:
    return "the dataset" if name == WHOLE else f"source {name!r}"


def number_in(part: Part, field: str) -> int:
    return checks.integer(f"the {field} of a state's corpus", part.get(field), 1)


def counts_of(part: Part) -> tuple[int, int]:
    """A described corpus's documents and tokens."""
    return number_in(part, "documents"), number_in(part, "tokens")


def lap_size(part: Part) -> int:
    """How many sequences all of a described corpus makes, without packing."""
    return _core.Sequences.count_in(number_in(part, "tokens"), number_in(part, "seq_len"))


def size_of(part: Part) -> int:
    """The length of a described dataset."""
    return number_in(part, "rows") if "rows" in part else lap_size(part)


def is_same(saved: Part, own: Part) -> bool:
    """Whether both have the same tokens in the same places."""
    return bare(saved) == bare(own) and is_same_selection(saved, own.get("selection"))


def is_same_selection(saved: Part, digest: str | None) -> bool:
    """A written copy of a selection has no digest, and nor has an earlier release's manifest."""
    return digest is None or saved.get("selection") in (None, digest)


def first_of(part: Part) -> str | None:
    """What tells a corpus's first document, and so stays when the corpus grows."""
    files = part.get("files")
    return str(files.get("first")) if isinstance(files, dict) else None


def stretches_in(part: Part, field: str) -> list[Stretch]:
    """A few that a corpus has ("some"), or that its split has left behind its end ("next")."""
    try:
        listed = part["files"][field] if "files" in part else []
        return [Stretch(str(file), int(start), int(stop)) for file, start, stop in listed]
    except (LookupError, TypeError, ValueError, OverflowError):
        raise ValueError(f"state's order is damaged: files is {show(part['files'])}") from None


def earlier_stages(part: Part) -> list[Stage]:
    stages = part.get("after", [])
    if not (isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages)):
        raise ValueError(f"state's order is damaged: after is {show(stages)}")
    return stages


def stages_of_the_lap(stages: list[Stage]) -> list[Stage]:
    """Those that have read some of the current lap. A "whole" one had left its rest behind."""
    first = max((at for at, stage in enumerate(stages) if stage.get("whole")), default=0)
    return [stage for stage in stages[first:] if Progress.read(stage).has_begun]


def next_lap(stages: list[Stage], seed: Any) -> Progress | None:
    """The start of the lap that follows the rest after these stages, unless none drew anything."""
    if not (begun := stages_of_the_lap(stages)):
        return None
    lap, _, order_seed, source = Progress.read(begun[0])
    order_seed = checks.whole("state's seed", seed) % 2**64 if order_seed is None else order_seed
    return Progress(lap + 1, 0, order_seed, source)


def comes_after(later: Part, part: Part) -> bool:
    """Whether `later` describes a rest of `part`, or a rest of such a rest."""
    before, stages = earlier_stages(part), earlier_stages(later)
    if "packing" in part or len(stages) <= len(before) or stages[: len(before)] != before:
        return False
    return all(stages[len(before)].get(field) == part.get(field) for field in CUTTING)


def located(order: Order, data: Data) -> Iterator[tuple[str, Part, range]]:
    """Each dataset's source and indices, unless a wrapper or other data stands between."""
    ranges = order.all_sources.ranges() if order.all_sources else {WHOLE: range(order.dataset_size)}
    for name, parts in data.items():
        indices, sizes = ranges.get(name, range(0)), list(map(size_of, parts))
        if sum(sizes) == len(indices) and not any(part.get("wrapped") for part in parts):
            for part, size in zip(parts, sizes, strict=True):
                yield name, part, indices[:size]
                indices = indices[size:]


def rests_in(order: Order, data: Data) -> tuple[Rest, ...]:
    with_rests = {name: parts for name, parts in data.items() if any("rest" in p for p in parts)}
    found = []
    for _, part, indices in located(order, with_rests) if with_rests else ():
        if "rest" in part and (later := next_lap(earlier_stages(part), part.get("seed"))):
            rows = checks.integer("the rest of a state's corpus", part["rest"])
            found.append(Rest(indices.start, len(indices), rows, lap_size(part) or 1, later.lap))
    return tuple(sorted(found))
