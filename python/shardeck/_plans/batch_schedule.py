"""The global batch size over a run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardeck import _core
from shardeck._base import checks, show
from shardeck._orders import without_repeats


class BatchSchedule:
    """The global batch size of each optimizer update. Updates count from 0.

    Args:
        global_batch_size: One size for the whole run, or a list of `(first update, size)` that
            starts at update 0. The last size holds to the end.
    """

    def __init__(self, global_batch_size: "int | Sequence[Sequence[int]] | BatchSchedule") -> None:
        entries = _entries(global_batch_size)
        self._table = _core.Schedule(entries)
        self._entries = without_repeats(entries)

    def samples_before(self, update: int) -> int:
        """The samples of all earlier updates, and so this one's position in a mixture."""
        return self._table.samples_before(checks.integer("update", update))

    def update_at(self, samples: int) -> int:
        """The update that takes the sample with this many before it."""
        return self._table.update_at(checks.integer("samples", samples))

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Each change, as (first update, size)."""
        return iter(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BatchSchedule) and self._entries == list(other)

    def __hash__(self) -> int:
        return hash(tuple(self._entries))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._entries,)

    def __repr__(self) -> str:
        return f"BatchSchedule({self._entries})"


def _entries(given: Any) -> list[tuple[int, int]]:
    if isinstance(given, BatchSchedule):
        return list(given)
    if hasattr(given, "__index__") and not getattr(given, "ndim", 0):
        return [(0, checks.integer("global_batch_size", given, 1))]
    if not isinstance(given, list | tuple):
        cure = ": pass sorted(global_batch_size.items())" if isinstance(given, Mapping) else ""
        raise TypeError(
            "global_batch_size must be an integer or a list of (first update, size), "
            f"got {show(given)}{cure}"
        )
    entries = []
    for at, entry in enumerate(given):
        name = f"global_batch_size[{at}]"
        if not isinstance(entry, list | tuple) or len(entry) != 2:
            raise ValueError(f"{name} must be (first update, size), got {show(entry)}")
        update = checks.integer(f"{name}'s update", entry[0])
        entries.append((update, checks.integer(f"{name}'s size", entry[1], 1)))
    return entries
