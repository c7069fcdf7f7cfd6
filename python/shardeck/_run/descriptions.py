"""Reading the description that saved state has of one corpus's sequences.

A *stage* is how a corpus was cut, and how far a run had come in its lap. The description of a rest
lists the stages that it comes after.
"""

from typing import Any, TypeAlias

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import show

Stage: TypeAlias = dict[str, Any]

#: The fields that a stage shares with the description of its sequences.
CUTTING = ("documents", "tokens", "fingerprint", "seq_len", "seed", "shuffle")


def number_in(part: dict[str, Any], field: str) -> int:
    return checks.integer(f"the {field} of a state's corpus", part.get(field), 1)


def counts_of(part: dict[str, Any]) -> tuple[int, int]:
    """A described corpus's documents and tokens."""
    return number_in(part, "documents"), number_in(part, "tokens")


def size_of(part: dict[str, Any]) -> int:
    """How many sequences a described corpus has."""
    tokens, seq_len = number_in(part, "tokens"), number_in(part, "seq_len")
    return number_in(part, "rows") if "rows" in part else _core.Sequences.count_in(tokens, seq_len)


def earlier_stages(part: dict[str, Any]) -> list[Stage]:
    stages = part.get("after", [])
    if not (isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages)):
        raise ValueError(f"state's order is damaged: after is {show(stages)}")
    return stages


def comes_after(later: dict[str, Any], part: dict[str, Any]) -> bool:
    """Whether `later` describes a rest of `part`, or a rest of such a rest."""
    before, stages = earlier_stages(part), earlier_stages(later)
    if "packing" in part or len(stages) <= len(before) or stages[: len(before)] != before:
        return False
    return all(stages[len(before)].get(field) == part.get(field) for field in CUTTING)
