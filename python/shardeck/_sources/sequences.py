"""Sequences as a source."""

from typing import Any

from shardeck._corpus import Cutting
from shardeck._sources.wrappers import Search


class SequenceSource(Cutting):
    pass


def sequences_in(dataset: Any) -> list[SequenceSource]:
    found = (place.tokens for place in Search().inside(dataset))
    return [each for each in found if isinstance(each, Cutting)]  # type: ignore[misc]
