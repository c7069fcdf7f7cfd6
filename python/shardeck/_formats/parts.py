"""What is known of each token file or Arrow chunk, and of all those of a corpus."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks


class Part(NamedTuple):
    """All that it takes to find a file's arrays, and to know it again. It is a manifest's row."""

    #: The file that holds the tokens.
    path: str
    format: str
    dtype: str
    tokens: int
    #: None if there is no document index.
    documents: int | None = None
    #: The stretches of tokens that the index tells apart. Megatron calls them sequences.
    pieces: int = 1
    size: int = 0
    #: Of the file's head, as are the other two.
    checksum: int = 0
    index_size: int = 0
    index_checksum: int = 0
    #: None if there is no loss mask.
    loss_checksum: int | None = None
    #: None unless the user named the mask's file. Only such a file may have a header.
    loss_path: str | None = None
    loss_header: int = 0

    @property
    def type(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @property
    def name(self) -> str:
        """What errors call it: the file that holds the offsets, if there are any."""
        if self.format == "megatron":
            return self.path.removesuffix(".bin") + ".idx"
        return self.path + ".index" * (self.format == "datatrove")


class Parts:
    """In columns, since an object for each of 100,000 files is slow to make, and slows the GC."""

    def __init__(self, columns: Iterable[Sequence[Any]]) -> None:
        self.columns = tuple(columns)
        self.paths: Sequence[str] = self.columns[0]
        self.dtypes: Sequence[str] = self.columns[2]

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Parts":
        return cls(zip(*parts, strict=True))

    @property
    def by_name(self) -> dict[str, Sequence[Any]]:
        return dict(zip(Part._fields, self.columns, strict=True))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, at: int) -> Part:
        return Part._make([column[at] for column in self.columns])

    def __iter__(self) -> Iterator[Part]:
        return map(Part._make, zip(*self.columns, strict=True))

    @cached_property
    def kinds(self) -> list[Part]:
        """The first part of each format and type, with tokens or none, and an index or none."""
        _, formats, dtypes, tokens, documents, *_ = self.columns
        kinds = zip(formats, dtypes, map(bool, tokens), map(type, documents), strict=True)
        firsts: dict[Hashable, int] = {}
        return [self[at] for at, kind in enumerate(kinds) if firsts.setdefault(kind, at) == at]


def label(path: str) -> str:
    """A path as valid Unicode, which it need not be."""
    return path.encode(errors="backslashreplace").decode()


class Opening:
    """Parts that have been joined in Rust. All the splits of a corpus share one."""

    #: Whether the parts are arrays, and not files.
    is_in_memory = False
    reads_by_ranges = False
    #: What a part's path shares with every other name for the same bytes, where that is known.
    identities: Mapping[str, Hashable]
    has_told_cost = False

    def __init__(self, parts: Parts, core: _core.Corpus) -> None:
        self.parts, self.core = parts, core
        self.indexed, self.dtype = _have_index(parts.kinds), _joint_type(parts.kinds)

    @cached_property
    def firsts(self) -> NDArray[np.int64]:
        """The documents before each part, and then in all. A part with no index is one."""
        counts = (1 if count is None else count for count in self.parts.by_name["documents"])
        return np.cumsum([0, *counts], dtype=np.int64)

    @cached_property
    def has_loss_masks(self) -> bool:
        return any(checksum is not None for checksum in self.parts.by_name["loss_checksum"])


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


def _by_type(parts: Sequence[Part]) -> dict[str, Part]:
    return {part.dtype: part for part in reversed(parts) if part.tokens}


def check_type(parts: Sequence[Part], stated: np.dtype[Any] | None) -> None:
    for part in () if stated is None else _by_type(parts).values():
        if part.type != stated:
            raise ValueError(f"{part.name} is for {part.dtype} tokens, but dtype is {stated}")


def _joint_type(parts: Sequence[Part]) -> np.dtype[Any]:
    """The narrowest type that holds every part's tokens."""
    found = _by_type(parts)
    joint = np.result_type(*map(np.dtype, found or [parts[0].dtype]))
    if not is_token_type(joint):
        listed = ", ".join(f"{dtype} in {part.name}" for dtype, part in found.items())
        raise ValueError(f"no integer type holds all these token types: {listed}")
    return joint


def _have_index(parts: Sequence[Part]) -> bool:
    found = {part.documents is not None: part for part in reversed(parts)}
    if len(found) > 1:
        role = "has rows for" if found[True].format == "npy" else "is"
        raise ValueError(
            f"{found[True].name} {role} a document index, but {found[False].name} has none, so "
            "they cannot be one corpus. If an index is missing, restore it; otherwise open them "
            "as two"
        )
    return True in found
