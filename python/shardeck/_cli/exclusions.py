"""Since when a state's run has excluded a document."""

from typing import Any

import numpy as np

from shardeck._state import exclusions

UNKNOWN = "unknown"


class Excluded:
    """One corpus's documents. A state from an earlier release only counts them."""

    def __init__(self, record: Any) -> None:
        self._additions = [] if record is None else exclusions.additions(record)

    def __bool__(self) -> bool:
        return self._additions != []

    def at(self, document: int, position: int | None) -> bool | str:
        """Whether it was excluded at an absolute position, or else when the state was saved."""
        if self._additions is None:
            return UNKNOWN
        for since, documents in self._additions:
            at = np.searchsorted(documents, np.uint64(document))
            if at < len(documents) and documents[at] == document:
                return position is None or (UNKNOWN if since is None else since <= position)
        return False
