"""What is known of each token file or Arrow chunk, and of all those of a corpus."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks
from shardeck._files import Place

#: Each column of an MDS shard: its name, its encoding, and its size if that is fixed.
Layout: TypeAlias = tuple[tuple[str, str, int | None], ...]
SHARD_FORMATS = ("tar", "mds")


class Table(NamedTuple):
    """Where a tar's records end, or the documents of bare tokens. Many files may share one."""

    path: str
    size: int
    checksum: int
    in_memory: bytes | None = None

    @classmethod
    def of(cls, ends: bytes) -> "Table":
        return cls("a table in memory", len(ends), 0, ends)


class Part(NamedTuple):
    """All that it takes to find a file's arrays, and to know it again. It is a manifest's row.

    A shard's "documents" are its records, and its "tokens" a tar's blocks or MDS's bytes.
    """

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
    #: With a table, the index's size and checksum describe the part's own stretch of it.
    table: Table | None = None
    table_offset: int = 0
    layout: Layout | None = None

    @property
    def type(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @property
    def name(self) -> str:
        """What errors call it: the file that holds the offsets, if there are any."""
        if self.format == "megatron":
            return self.path.removesuffix(".bin") + ".idx"
        return self.path + ".index" * (self.format == "datatrove")


class TokenFile:
    """One that is being opened, with what the user has said of it."""

    #: A format's `read` sets these, if the file has them.
    index: _core.Opened | None = None
    tokenizer: str | None = None
    _data: _core.Opened | None = None

    def __init__(self, place: Place, path: str, format: str | None, dtype: Any) -> None:
        self.place, self.path, self.format, self.dtype = place, path, format, dtype

    @property
    def data(self) -> _core.Opened:
        """It is opened late, so that an index's faults are told first."""
        self._data = self._data or self.place.open(self.path, "token file")
        return self._data


class Parts:
    """In columns, since an object for each of 100,000 files is slow to make, and slows the GC."""

    def __init__(self, columns: Iterable[Sequence[Any]]) -> None:
        self.columns = tuple(columns)
        self.paths: Sequence[str] = self.columns[0]
        self.dtypes: Sequence[str] = self.columns[2]
        self.by_name = dict(zip(Part._fields, self.columns, strict=True))

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Parts":
        return cls(zip(*parts, strict=True))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, at: int) -> Part:
        return Part._make([column[at] for column in self.columns])

    def __iter__(self) -> Iterator[Part]:
        return map(Part._make, zip(*self.columns, strict=True))

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {path: at for at, path in enumerate(self.paths)}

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
        self.holds_records = parts[0].format in SHARD_FORMATS
        self.unit = "record" if self.holds_records else "document"
        by_index = {part.documents is not None: part for part in reversed(parts.kinds)}
        if len(by_index) > 1:
            role = "has rows for" if by_index[True].format == "npy" else "is"
            raise ValueError(
                f"{by_index[True].name} {role} a document index, but {by_index[False].name} has "
                "none, so they cannot be one corpus. If an index is missing, restore it; otherwise "
                "open them as two"
            )
        self.indexed = True in by_index
        #: The first part that has tokens of each type.
        self.by_type = {part.dtype: part for part in reversed(parts.kinds) if part.tokens}
        self.dtype = np.result_type(*map(np.dtype, self.by_type or parts.dtypes[:1]))
        if not is_token_type(self.dtype):
            listed = ", ".join(f"{dtype} in {part.name}" for dtype, part in self.by_type.items())
            raise ValueError(f"no integer type holds all these token types: {listed}")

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
