"""What a packer knows of each sample: its length, or its group.

It sees only numbers. An integer label is its own *code*, and a name's is its place in a list.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import Indices, arrow, changed, checks, digest, show
from shardeck._orders import Order, Sources

# How many evenly spaced values the saved state fingerprints. All of them would take a pass.
_DIGEST_SAMPLES = 256
# `verify` can afford a run of this many at each of those places.
_THOROUGH_RUN = 2**16


class Column:
    """The argument `name`, which may be too long to read whole. With `names`, it holds codes."""

    def __init__(
        self, name: str, values: NDArray[Any], order: Order, names: Sequence[str] | None = None
    ) -> None:
        if len(values) != order.dataset_size:
            raise ValueError(f"{name} has {len(values)} entries, for {order.dataset_size} samples")
        self.name, self.values, self.names, self._hashes = name, values, names, _hashes(names)

    def at(self, indices: Indices) -> Indices:
        found = _core.values_at(self.values, indices)
        return np.asarray(self.values[indices]).astype(np.int64) if found is None else found

    def varies_in(self, indices: range) -> bool:
        values = self.values[indices.start : indices.stop]
        return bool(values.min() != values.max())

    def describe(self) -> dict[str, Any]:
        spaced = self._meaning(self.values[:: len(self.values) // _DIGEST_SAMPLES + 1])
        return {self.name: len(self.values), f"{self.name}_digest": digest(spaced)}

    def thorough_digest(self, *, is_whole: bool = False) -> str | None:
        size = len(self.values)
        apart = 0 if is_whole else size // _DIGEST_SAMPLES + 1
        starts = range(0, size, max(apart, _THOROUGH_RUN))
        runs = [self.fingerprint(self.values[at : at + _THOROUGH_RUN]) for at in starts]
        return digest(np.array(runs, np.int64))

    def fingerprint(self, values: NDArray[Any]) -> int:
        """63 bits, so that a bookmark can hold it."""
        return _core.digest(self._meaning(values).view(np.uint64)) >> 1

    def before_remix(self, saved_count: object) -> "Column":
        """As it was in a saved run, which may have had fewer sources."""
        return changed(self, values=self.values[:saved_count]) if type(saved_count) is int else self

    def _meaning(self, values: NDArray[Any]) -> Indices:
        """Numbers that do not depend on how the names came to be listed."""
        return np.asarray(values).astype(np.int64) if self._hashes is None else self._hashes[values]


class SourceNumbers(Column):
    """Groups that are a mixture's sources, and so need no array."""

    def __init__(self, sources: Sources) -> None:
        self.name, self.sources, self.values = "groups", sources, np.empty(0)
        self.names, self._hashes = sources.names, _hashes(sources.names)

    def at(self, indices: Indices) -> Indices:
        return self.sources.table.numbers_at(indices)

    def varies_in(self, indices: range) -> bool:
        return False  # The mixture itself tells its sources apart.

    def describe(self) -> dict[str, Any]:
        return {"groups": "source", "groups_digest": None}

    def thorough_digest(self, *, is_whole: bool = False) -> None:
        return None

    def before_remix(self, saved_count: object) -> Column:
        return self


def _hashes(names: Sequence[str] | None) -> Indices | None:
    if names is None:
        return None
    digests = (hashlib.sha256(name.encode(errors="surrogatepass")).digest() for name in names)
    return np.fromiter((int.from_bytes(d[:8], "little", signed=True) for d in digests), np.int64)


def groups_column(groups: Any, order: Order) -> Column:
    """An array of integers is neither copied nor read. Strings are read once."""
    if not isinstance(groups, str):
        codes, names = _coded(groups)
        return Column("groups", codes, order, names)
    if groups != "source":
        raise ValueError(f"groups must be each sample's label, or 'source', got {show(groups)}")
    if order.sources is None:
        raise ValueError("groups='source' needs a MixtureSampler: pass each sample's label instead")
    return SourceNumbers(order.sources)


def _coded(groups: Any) -> tuple[NDArray[Any], Sequence[str] | None]:
    column = arrow.column("groups", groups)
    if column is not None and column.holds_text:
        return column.coded_text()
    groups = groups if column is None else column.numbers()
    # A dict or a data frame would give its keys, and a set has no order.
    has_rows = isinstance(groups, Sequence) or len(getattr(groups, "shape", ())) == 1
    first = next(iter(groups), None) if has_rows else None
    if isinstance(first, str):
        return _coded_text(groups)
    if isinstance(first, bool) or "bool" in str(getattr(first, "dtype", "")):
        flags = checks.vector("groups", groups, integers=False)
        groups = flags.view(np.uint8) if flags.dtype == bool else flags
    hint = ". A label is an integer or a string, such as a bucket's number"
    return checks.vector("groups", groups, integers=True, hint=hint), None


def _coded_text(groups: Any) -> tuple[NDArray[Any], Sequence[str]]:
    places: dict[str, int] = {}

    def code(row: int, label: Any) -> int:
        if not isinstance(label, str):
            raise TypeError(f"groups[{row}] must be a string, as groups[0] is, got {show(label)}")
        return places.setdefault(label, len(places))

    codes = np.fromiter(map(code, range(len(groups)), groups), np.uint32, len(groups))
    return codes.astype(np.min_scalar_type(len(places))), list(map(str, places))
