"""What a sample of a file's tokens says about the type and the markers that the user gave."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Above every vocabulary, and above Unicode's code points.
TOKEN_LIMIT = 1 << 21
_RUNS, _RUN_BYTES = 4, 1024
SCANNED_FOR_MARKERS = 1 << 14
#: So many zeros in a row are no text.
LEAST_ZEROS = 1024
# Each type that narrower tokens may be pieces of, and what its own tokens would stay under.
_WIDER = {"int64": 1 << 20, "uint32": 1 << 20, "uint16": 1 << 12}
# Chance, or a few special values such as -100, must not raise an alarm.
_LEAST_REPEATS, _LEAST_STRAYS = 16, 4


def sample(read: Callable[[int, int], bytes], size: int, dtype: str) -> NDArray[Any]:
    """A few runs from the start to the end of so many bytes, each of whole 8-byte words."""
    size = size // 8 * 8
    if size <= _RUNS * _RUN_BYTES:
        return np.frombuffer(read(0, size), dtype)
    starts = [(size - _RUN_BYTES) * run // (_RUNS - 1) // 8 * 8 for run in range(_RUNS)]
    return np.frombuffer(b"".join(read(start, start + _RUN_BYTES) for start in starts), dtype)


def misreading(tokens: NDArray[Any]) -> str | None:
    """What no tokenizer would have written in this sample, and the cure."""
    if tokens.size < 4:
        return None
    if _is_mask(tokens):
        return "every byte is 0 or 1, as in a mask. Leave it out, with a glob or a list"
    for name, limit in _WIDER.items():
        if _are_pieces(tokens, np.dtype(name).itemsize, limit):
            shown = ", ".join(map(str, tokens[:4].tolist()))
            return f"its tokens, {shown} and so on, look like pieces of wider ones. Try {name!r}"
    wide = tokens.astype(np.int64)
    strays = np.unique(wide[(wide < 0) | (wide >= TOKEN_LIMIT)])
    if strays.size >= _LEAST_STRAYS:
        other = {1: "uint8", 2: "uint16", 4: "uint16", 8: "uint32"}[tokens.itemsize]
        return f"it has tokens such as {strays[-1]:,}, which no vocabulary has. Try {other!r}"
    return None


def _is_mask(tokens: NDArray[Any]) -> bool:
    if tokens.view(np.uint8).max() > 1:
        return False
    # Read as wider tokens, a mask has runs such as 257. A padding token alone would have no 0.
    run = int.from_bytes(b"\1" * tokens.itemsize, "little")
    return bool(run > 1 and (tokens == run).sum() >= _LEAST_REPEATS and (tokens == 0).any())


def _are_pieces(tokens: NDArray[Any], width: int, limit: int) -> bool:
    """Whether each group's last token is always small, where its first is often larger."""
    if width <= tokens.itemsize or tokens.view(f"<u{width}").max() >= limit:
        return False
    groups = tokens.view(f"<u{tokens.itemsize}").reshape(-1, width // tokens.itemsize)
    larger = np.count_nonzero(groups[:, 0] > groups[:, -1].max())
    return bool(larger >= max(_LEAST_REPEATS, np.count_nonzero(groups[:, 0]) / 4))


def comes_in_pairs(tokens: NDArray[Any], marker: int) -> bool:
    """Whether it stands exactly twice between all of the first documents. Padding varies."""
    marked = tokens == marker
    runs = np.diff(np.flatnonzero(np.diff(marked)))[int(marked[:1].any()) :: 2]
    return runs.size >= 3 and bool((runs == 2).all())
