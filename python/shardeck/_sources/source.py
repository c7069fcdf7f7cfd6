"""The protocol. It is all that a loader, saved state, reading ahead and a look-up know of data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from torch.utils.data import default_collate

from shardeck import _core
from shardeck._base import is_starting_a_worker, without_caches
from shardeck._sources.draws import Draws
from shardeck._state import Description, Stretch

#: Where a record has its key, beside its fields.
KEY = "__key__"


class Ticket(Protocol):
    """Keeps reads that were started early, and their bytes. Dropping it cancels them."""

    @property
    def is_ready(self) -> bool: ...

    @property
    def was_used(self) -> bool:
        """Whether a fetch has asked for any of them."""


class BadItem(ValueError):
    """An item is unfit, though its bytes were read. A map may replace it."""


class Child(NamedTuple):
    """A source inside another, and the index there of its first item."""

    source: "Source"
    first: int = 0
    #: Whether a user's class stands between, which is free to change an index; and if a `Subset`.
    is_wrapped: bool = False
    is_subset: bool = False
    #: The length of a wrapper that has only some of its items. In another lap those would hold
    #: other data, which may have been held out, so it stays in lap 0.
    held: int = 0


class Source(ABC):
    """Items by index and lap. Those that hold data describe it; the others have children."""

    #: Whether no code but ours makes its items, so that they need no seeds and no watching.
    is_pure = False
    #: Whether an index has another item in another lap.
    varies_by_lap = True
    #: Whether it may hand out an item that it keeps, which a map must then not change.
    keeps_items = False
    #: How many maps an item may pass through.
    maps = 0
    #: Set by `watch`.
    seen: Any = None

    @abstractmethod
    def __len__(self) -> int: ...

    def describe(self) -> dict[str, Any]:
        """All that decides its items, as JSON data. It is part of the state format."""
        raise NotImplementedError

    def children(self) -> Sequence[Child]:
        return ()

    def will_need(self, draws: Draws) -> list[Ticket]:
        """Starts the reads of a later `fetch`, in which any error of theirs is raised."""
        return []

    @abstractmethod
    def fetch(self, draws: Draws) -> list[Any]:
        """A whole batch's items."""

    # A source may know better than these.

    def fetch_stacked(self, draws: Draws) -> Any:
        items = self.fetch(draws)
        # torch would keep only the keys of the first.
        keys = [item.keys() if type(item) is dict else None for item in items]
        for slot in (slot for slot, own in enumerate(keys) if own != keys[0]):
            one, other = (self._with_keys(int(draws.indices[at]), keys[at]) for at in (0, slot))
            raise ValueError(
                f"{one}, but {other}, so they cannot be stacked: pass fields=, a map that makes "
                "them alike, or a collate_fn"
            )
        return default_collate(items)

    def _with_keys(self, index: int, keys: Iterable[Any] | None) -> str:
        fields = ", ".join(str(key) for key in keys or () if key != KEY) or "no field"
        return f"{self.name_of(index) or f'item {index}'} has {fields}"

    def join(self, sources: list["Source"], table: _core.SourceTable) -> "Source | None":
        """One source that reads all of these, of which it is the first, in one call."""
        return None

    def part_at(self, index: int) -> Child:
        """The innermost source that an index is known to lie in."""
        return Child(self)

    def name_of(self, index: int) -> str | None:
        """Where a user finds an item, for errors."""
        part = self.part_at(index)
        return None if part.source is self else part.source.name_of(index - part.first)

    def cost_of_shuffle(self) -> str | None:
        """What a full shuffle would cost, if that is worth telling, and has not been told."""
        return None

    def mend(self, item: Any) -> Any:
        """One of its items, after a map has changed it."""
        return item

    def stretches(self) -> list[Stretch]:
        """Where its data lies, which tells whether another source has some of it too."""
        return [Stretch(self.description.identity, 0, 1)]

    def starts_with(self, saved: Description) -> bool:
        """Whether described data is its own, or the start of that."""
        return saved.is_same(self.description)

    @cached_property
    def reads_by_ranges(self) -> bool:
        """Whether a fetch waits for storage, so that `will_need` pays."""
        return any(leaf.source.reads_by_ranges for leaf in self._leaves_of_children)

    @cached_property
    def replaces(self) -> bool:
        """Whether a map in it may give one item for another."""
        vars(self)["replaces"] = False  # meanwhile, since a wrapper may point back here
        return any(child.source.replaces for child in self.children())

    def pools(self) -> list[range]:
        """Each range of its indices whose items may stand in for one another."""
        found = ((each.first, pool) for each in self.children() for pool in each.source.pools())
        return [range(first + pool.start, first + pool.stop) for first, pool in found]

    # The rest follows from those.

    @property
    def holds_data(self) -> bool:
        return type(self).describe is not Source.describe

    @cached_property
    def description(self) -> Description:
        return Description.of(len(self), self.describe())

    @property
    def leaves(self) -> list[Child]:
        """The sources in it that hold data. This is the only walk over a dataset."""
        return [Child(self)] if self.holds_data else self._leaves_of_children

    @cached_property
    def _leaves_of_children(self) -> list[Child]:
        vars(self)["_leaves_of_children"] = []  # meanwhile, since a wrapper may point back here
        try:
            found = (_under(each, leaf) for each in self.children() for leaf in each.source.leaves)
            return list(dict.fromkeys(found))
        finally:
            del self._leaves_of_children

    def __getstate__(self) -> dict[str, Any]:
        return without_caches(self) | ({} if is_starting_a_worker() else {"seen": None})


def _under(child: Child, leaf: Child) -> Child:
    keeps_places = not (child.is_subset or child.held)
    return Child(
        leaf.source,
        child.first + leaf.first * keeps_places,
        child.is_wrapped or leaf.is_wrapped,
        child.is_subset or leaf.is_subset,
        child.held or leaf.held,
    )
