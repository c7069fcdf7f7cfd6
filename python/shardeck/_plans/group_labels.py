"""Each sample's group: an integer, a string, or its source in a mixture.

The packer sees only *codes*. An integer is its own code, and a name's is its place in a list.
"""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import Indices, arrow, checks, show
from shardeck._orders import Order, Sources
from shardeck._plans import per_sample

Label = int | str


class Labels(ABC):
    def __init__(self, names: Sequence[str] | None) -> None:
        self._names = names
        self._hashes = None if names is None else np.fromiter(map(_hash, names), np.int64)

    @abstractmethod
    def codes_at(self, indices: Indices) -> Indices: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]: ...

    @abstractmethod
    def coded(self, name: str, sizes: dict[Label, int]) -> list[tuple[int, int]]:
        """The (code, size) pairs for the argument `name`, which must leave no group out."""

    def before_remix(self, described: object) -> "Labels":
        """These labels as they were in a saved run, which may have had fewer sources."""
        return self

    def thorough_digest(self) -> str | None:
        return None

    def meaning(self, codes: NDArray[Any]) -> Indices:
        """Numbers for labels that do not depend on how their names came to be listed."""
        return per_sample.as_int64(codes) if self._hashes is None else self._hashes[codes]

    def checked(self, name: str, label: Any) -> Label:
        """A key of the dict `name`, which must be of the labels' type."""
        if self._names is None:
            number = int(label) if isinstance(label, bool | np.bool_) else label
            return checks.integer(f"a key of {name}", number, -(2**63), 2**64 - 1)
        if not isinstance(label, str):
            raise TypeError(f"a key of {name} must be a group's name, got {show(label)}")
        return str(label)


class _Column(Labels):
    def __init__(self, codes: NDArray[Any], names: Sequence[str] | None = None) -> None:
        super().__init__(names)
        self.codes = codes

    def codes_at(self, indices: Indices) -> Indices:
        return per_sample.values_at(self.codes, indices)

    def describe(self) -> dict[str, Any]:
        digest = per_sample.spaced_digest(self.codes, self.meaning)
        return {"groups": len(self.codes), "groups_digest": digest}

    def coded(self, name: str, sizes: dict[Label, int]) -> list[tuple[int, int]]:
        if self._names is None:  # The packer finds a missing one, so that nothing is read here.
            return [((int(label) + 2**63) % 2**64 - 2**63, size) for label, size in sizes.items()]
        missing = [code for code, label in enumerate(self._names) if label not in sizes]
        # A name can be listed for rows that a selection has left out.
        for row in np.flatnonzero(np.isin(self.codes, missing))[:1] if missing else ():
            raise ValueError(
                f"groups[{row}] is {self._names[self.codes[row]]!r}, which {name} lacks"
            )
        return [(code, sizes[label]) for code, label in enumerate(self._names) if label in sizes]

    def before_remix(self, described: object) -> Labels:
        earlier = copy.copy(self)
        earlier.codes = self.codes[:described] if type(described) is int else self.codes
        return earlier

    def thorough_digest(self) -> str:
        return per_sample.thorough_digest(self.codes, self.meaning)


class _Sources(Labels):
    def __init__(self, sources: Sources) -> None:
        super().__init__(sources.names)
        self._sources = sources

    def codes_at(self, indices: Indices) -> Indices:
        return self._sources.table.numbers_at(indices)

    def describe(self) -> dict[str, Any]:
        return {"groups": "source", "groups_digest": None}

    def coded(self, name: str, sizes: dict[Label, int]) -> list[tuple[int, int]]:
        sources: Sequence[Label] = self._names or range(len(self._sources.sizes))
        for label in sorted(sizes.keys() - set(sources))[:1]:
            raise ValueError(f"{name} has the key {label!r}, but the sources are {show(sources)}")
        for label in sorted(set(sources) - sizes.keys())[:1]:
            raise ValueError(f"{name} has no size for the source {label!r}")
        return [(code, sizes[label]) for code, label in enumerate(sources)]


def labels_of(groups: Any, order: Order) -> Labels:
    """An array of integers is neither copied nor read. Strings are read once."""
    if not isinstance(groups, str):
        labels = _read(groups)
        per_sample.check_count("groups", labels.codes, order)
        return labels
    if groups != "source":
        raise ValueError(f"groups must be each sample's label, or 'source', got {show(groups)}")
    if order.sources is None:
        raise ValueError("groups='source' needs a MixtureSampler: pass each sample's label instead")
    return _Sources(order.sources)


def _read(groups: Any) -> _Column:
    column = arrow.column("groups", groups)
    if column is not None and column.holds_text:
        return _Column(*column.coded_text())
    groups = groups if column is None else column.numbers()
    # A dict or a data frame would give its keys, and a set has no order.
    has_rows = isinstance(groups, Sequence) or len(getattr(groups, "shape", ())) == 1
    first = next(iter(groups), None) if has_rows else None
    if isinstance(first, str):
        return _code_text(groups)
    if isinstance(first, bool) or "bool" in str(getattr(first, "dtype", "")):
        flags = checks.vector("groups", groups, integers=False)
        groups = flags.view(np.uint8) if flags.dtype == bool else flags
    hint = ". A label is an integer or a string, such as a bucket's number"
    return _Column(checks.vector("groups", groups, integers=True, hint=hint))


def _code_text(groups: Any) -> _Column:
    places: dict[str, int] = {}

    def code(row: int, label: Any) -> int:
        if not isinstance(label, str):
            raise TypeError(f"groups[{row}] must be a string, as groups[0] is, got {show(label)}")
        return places.setdefault(label, len(places))

    codes = np.fromiter(map(code, range(len(groups)), groups), np.uint32, len(groups))
    return _Column(codes.astype(np.min_scalar_type(len(places))), list(map(str, places)))


def _hash(name: str) -> int:
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
