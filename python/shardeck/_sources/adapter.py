"""A user's dataset as a source. All that is guessed about one is guessed here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from types import MemberDescriptorType, MethodType
from typing import Any, NoReturn

import numpy as np
from torch.utils.data import Dataset, Subset

from shardeck._base import MAX_SIZE, show
from shardeck._sources.concatenation import Concatenation
from shardeck._sources.draws import Draws
from shardeck._sources.seeding import seed_generators
from shardeck._sources.source import Child, Source, Ticket
from shardeck._sources.watching import EXPECTED, fetch_watched

# Wrappers are a few deep; this ends a search that has strayed into some other object.
_DEPTH = 32
# A list may hold every sample, so its search ends after so many items that hold no source.
_MISSES_IN_A_LIST, _MISSES_IN_ALL = 1000, 50_000
# So many batches in a row that a guess has read ahead for nothing end it.
_WRONG_GUESSES = 3
_DECLARATION = "shardeck_datasets"
#: The attribute in which a dataset of ours keeps its source.
OWN_SOURCE = "_shardeck_source"


class Adapter(Source):
    """Its children are the sources that a search finds inside. Any others are refused when read."""

    keeps_items = True

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.wrong_guesses = dataset, 0

    def __len__(self) -> int:
        return len(self.dataset)

    def children(self) -> Sequence[Child]:
        return self._children

    @cached_property
    def _children(self) -> list[Child]:
        return _Search().inside(self.dataset, _DEPTH)

    def pools(self) -> list[range]:
        wrapped = (each.source for each in self._children if each.is_wrapped)
        # A wrapper of another length changes the indices, so any item could come for any other.
        if any(inner.replaces and _surplus(self, inner) != 0 for inner in wrapped):
            return [range(len(self) if hasattr(self.dataset, "__len__") else MAX_SIZE)]
        return super().pools() if self.replaces else []

    def fetch(self, draws: Draws) -> Any:
        dataset, indices = self.dataset, draws.as_list()
        together = None if draws.is_alone else getattr(dataset, "__getitems__", None)
        if draws.seeds is None:
            return together(indices) if together else [dataset[index] for index in indices]
        has_items = getattr(type(dataset), "__getitem__", None) not in (None, Dataset.__getitem__)
        items = []
        # One at a time, since a sample must not depend on the others in its batch.
        for index, seed in zip(indices, draws.seeds, strict=True):
            seed_generators(seed)
            items.append(dataset[index] if has_items else dataset.__getitems__([index])[0])
        return items

    @cached_property
    def _passed_to(self) -> Source | None:
        """What it seems to give its index to. Found late: `worker_init_fn` may change that."""
        children = Adapter(self.dataset).children()
        if _is_concatenation(self.dataset):
            return Concatenation([child.source for child in children])
        if len(children) != 1:
            return None
        inner = children[0].source
        return inner if isinstance(self.dataset, Subset) or _surplus(self, inner) == 0 else None

    def will_need(self, draws: Draws) -> list[Ticket]:
        if (inner := self._passed_to) is None or self.wrong_guesses >= _WRONG_GUESSES:
            return []
        if isinstance(self.dataset, Subset):
            rows = [int(self.dataset.indices[index]) for index in draws.indices.tolist()]
            counts, draws = draws.counts, Draws(np.array(rows, np.int64) % len(inner))
            draws.counts = counts
        tickets = inner.will_need(draws)
        return [_Guess(self, tickets)] if tickets else []


class _Guess:
    """Reads that were started in the hope that a wrapper will ask for them."""

    def __init__(self, adapter: Adapter, tickets: list[Ticket]) -> None:
        self.adapter, self.tickets = adapter, tickets

    @property
    def is_ready(self) -> bool:
        return all(ticket.is_ready for ticket in self.tickets)

    @property
    def was_used(self) -> bool:
        return any(ticket.was_used for ticket in self.tickets)


def start_reads(source: Source, draws: Draws) -> list[Ticket]:
    with suppress(Exception):  # A bad index fails in its own turn, when it is fetched.
        return source.will_need(draws) if source.reads_by_ranges else []
    return []


def items_at(source: Source, indices: Sequence[int], *, is_alone: bool) -> list[Any]:
    """For indices that come through other code than our loader."""
    draws, expected = Draws.of(indices, len(source)), EXPECTED.get()
    draws.is_alone, draws.counts = is_alone, expected.counts if expected else None
    # Held meanwhile, or each source in it would wait for storage in turn.
    _tickets = () if is_alone else start_reads(source, draws)
    return fetch_watched(source, draws)


def judge_guesses(tickets: list[Ticket]) -> None:
    """Once their batch has been fetched."""
    for guess in (ticket for ticket in tickets if isinstance(ticket, _Guess)):
        judge_guesses(guess.tickets)
        if guess.adapter.wrong_guesses < _WRONG_GUESSES:
            guess.adapter.wrong_guesses = 0 if guess.was_used else guess.adapter.wrong_guesses + 1


def source_of(dataset: Any) -> Source:
    """A subclass of ours that makes its own items is a wrapper like any other."""
    if (own := _own_source(dataset)) is None:
        return Adapter(dataset)
    kind = type(dataset)
    ours = next(cls for cls in kind.__mro__ if cls.__module__.startswith("shardeck."))
    names = ("__getitem__", "__getitems__", "__len__")
    is_ours = all(getattr(kind, n) is getattr(ours, n) and n not in vars(dataset) for n in names)
    return own if is_ours else Adapter(dataset)


class _Search:
    """It looks into each object once."""

    def __init__(self) -> None:
        # The objects are kept, so that no id is used twice.
        self._seen: dict[int, tuple[object, Source]] = {}
        self._misses = 0

    def inside(self, wrapper: Any, depth: int) -> list[Child]:
        if (own := _own_source(wrapper)) is not None:
            return [Child(own, is_wrapped=True)]
        if not (depth and _is_dataset(wrapper)):
            return []
        self._seen[id(wrapper)] = wrapper, Adapter(())  # for whatever points back at it
        if _is_concatenation(wrapper):
            parts = zip(wrapper.datasets, [0, *wrapper.cumulative_sizes], strict=False)
            return [Child(self._source_of(part, depth), first) for part, first in parts]
        if hasattr(type(wrapper), _DECLARATION):
            found = [self._source_of(each, depth) for each in _declared(wrapper)]
        else:
            found = [each for value in _attributes(wrapper) for each in self._among(value, depth)]
        holders = [source for source in dict.fromkeys(found) if source.leaves]
        is_shorter = holders and all((_surplus(wrapper, each) or 0) < 0 for each in holders)
        is_subset = "indices" in getattr(wrapper, "__dict__", {})
        held = len(wrapper) if is_shorter else 0
        if (is_subset or held) and any(source.replaces for source in holders):
            refuse_part(type(wrapper).__name__)
        return [Child(source, 0, True, is_subset, held) for source in holders]

    def _source_of(self, dataset: Any, depth: int) -> Source:
        if id(dataset) not in self._seen:
            if isinstance(source := source_of(dataset), Adapter):
                vars(source).update(_children=self.inside(dataset, depth - 1))
            self._seen[id(dataset)] = dataset, source
        return self._seen[id(dataset)][1]

    def _among(self, value: Any, depth: int) -> Iterator[Source]:
        """The sources in an attribute that hold data."""
        misses, is_many = 0, type(value) in (dict, list, tuple)
        items = value.values() if type(value) is dict else value if is_many else [value]
        for item in map(_owner, items):
            if _is_dataset(item) and (source := self._source_of(item, depth)).leaves:
                yield source
                continue
            misses, self._misses = misses + 1, self._misses + is_many
            if misses == _MISSES_IN_A_LIST or self._misses >= _MISSES_IN_ALL:
                return


def refuse_part(wrapper: str) -> NoReturn:
    raise ValueError(
        f'a {wrapper} takes part of a map with on_error="replace", whose stand-ins could be items '
        "that it holds out: split or select first, and then map"
    )


def _own_source(dataset: Any) -> Source | None:
    return getattr(dataset, "__dict__", {}).get(OWN_SOURCE)


def _is_concatenation(dataset: Any) -> bool:
    held = getattr(dataset, "__dict__", {})
    return "cumulative_sizes" in held and "datasets" in held


def _surplus(wrapper: Any, inner: Source) -> int | None:
    try:
        return len(wrapper) - len(inner)
    except (TypeError, NotImplementedError):  # one has no length
        return None


def _declared(wrapper: Any) -> Sequence[Any]:
    datasets = getattr(wrapper, _DECLARATION)()
    if not isinstance(datasets, list | tuple):
        raise TypeError(
            f"{type(wrapper).__name__}.{_DECLARATION}() must return a list of datasets, "
            f"got {show(datasets)}"
        )
    return datasets


def _attributes(wrapper: Any) -> Iterator[Any]:
    yield from list(getattr(wrapper, "__dict__", {}).values())
    for cls in type(wrapper).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, MemberDescriptorType):
                yield getattr(wrapper, name, None)


def _owner(value: Any) -> Any:
    """The object of a bound method, and otherwise the value itself."""
    value = value.func if type(value) is partial else value
    return value.__self__ if type(value) is MethodType else value


def _is_dataset(value: object) -> bool:
    cls = type(value)
    is_indexed = hasattr(cls, "__getitem__") and not isinstance(value, Mapping)
    has_attributes = is_indexed and (hasattr(value, "__dict__") or hasattr(cls, "__slots__"))
    return has_attributes or hasattr(cls, _DECLARATION)
