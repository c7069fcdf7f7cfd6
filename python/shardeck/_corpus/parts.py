"""A token file or an Arrow chunk, in the one shape to which every format reduces."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks


@dataclass(frozen=True, eq=False)
class Part:
    """Views of stored arrays, which Rust reads in place. `corpus/part.rs` explains the fields."""

    format: str
    #: What errors call it: the file that holds the offsets, if there are any.
    name: str
    tokens: NDArray[Any]
    indexed: bool = False
    pieces: int = 1
    ends: NDArray[Any] = field(default_factory=lambda: np.empty(0, np.int64))
    origin: int = 0
    shift: int = 0
    lengths: NDArray[Any] | None = None
    groups: NDArray[Any] | None = None
    loss: NDArray[Any] | None = None

    @property
    def label(self) -> str:
        """The name as valid Unicode, which a path need not be."""
        return self.name.encode(errors="backslashreplace").decode()


def token_type(dtype: Any) -> np.dtype[Any]:
    """An integer type from numpy's or torch's, or from its name."""
    try:
        is_torch = type(dtype).__module__ == "torch"
        # numpy reads None as float64, and int as a width that depends on the platform.
        found = np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or dtype is int or not is_token_type(found):
        raise TypeError(
            f"dtype must be a little-endian integer type such as 'uint16', got {checks.show(dtype)}"
        )
    return found


def is_token_type(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and dtype.byteorder != ">"


def joint_type(parts: Sequence[Part], stated: np.dtype[Any] | None) -> np.dtype[Any]:
    """The narrowest type that holds every part's tokens."""
    names = {part.tokens.dtype: part.name for part in reversed(parts) if part.tokens.size}
    for dtype, name in names.items():
        if stated is not None and dtype != stated:
            raise ValueError(f"{name} is for {dtype} tokens, but dtype is {stated}")
    joint = np.result_type(*(names or [parts[0].tokens.dtype]))
    if not is_token_type(joint):
        found = ", ".join(f"{dtype} in {name}" for dtype, name in names.items())
        raise ValueError(f"no integer type holds all these token types: {found}")
    return joint


def have_index(parts: Sequence[Part]) -> bool:
    names = {part.indexed: part.name for part in reversed(parts)}
    if len(names) > 1:
        role = "has rows for" if names[True].endswith(".npy") else "is"
        raise ValueError(
            f"{names[True]} {role} a document index, but {names[False]} has none, so they cannot "
            "be one corpus. If an index is missing, restore it; otherwise open them as two"
        )
    return True in names
