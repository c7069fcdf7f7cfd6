"""JSON as states and manifests hold it."""

import json
from typing import Any

#: Room for ten million weights, but not for a state that takes minutes to parse.
MAX_ORDER_LENGTH = 2**28
# An empty list takes 3 characters as text, and some 70 bytes in memory.
_FREE_LISTS, _CHARACTERS_A_LIST = 2**21, 16


def to_json(description: object) -> str:
    return json.dumps(description, separators=(",", ":"))


def from_json(text: str | bytes, **options: Any) -> Any:
    """As `json.loads`, for text that may have been made to fill the memory."""
    brackets: Any = "[{" if isinstance(text, str) else b"[{"
    lists = sum(map(text.count, brackets)) if len(text) > _FREE_LISTS else 0
    if lists > max(_FREE_LISTS, len(text) // _CHARACTERS_A_LIST):
        raise ValueError(f"it has {lists:,} lists in {len(text):,} characters")
    try:
        return json.loads(text, **options)
    except MemoryError:
        raise ValueError(f"its {len(text):,} characters do not fit in memory") from None
