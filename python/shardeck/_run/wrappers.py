"""Finding the datasets that read laps, inside whatever wraps them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, singledispatch
from types import MemberDescriptorType, MethodType
from typing import Any, TypeAlias

from shardeck._base.checks import show
from shardeck._base.lap_readers import LapReader, Tokens, tokens_of

#: Each with the first of its indices.
Found: TypeAlias = list[tuple[int, Tokens]]

# Wrappers are a few deep; this ends a search that has strayed into some other object.
_DEPTH = 32
# A list may hold every sample, so its search ends after so many items that hold no lap reader.
_MISSES_IN_A_LIST, _MISSES_IN_ALL = 1000, 50_000
_DECLARATION = "shardeck_datasets"


@singledispatch
def pass_laps_through(wrapper: object) -> None:
    """Mends a wrapper of a known class that would drop the lap."""


class Search:
    """It looks into each object once. What it gives up on is warned of when a loader reads it."""

    def __init__(self) -> None:
        # The objects are kept, so that no id is used twice.
        self._seen: dict[int, tuple[object, Found]] = {}
        self._misses = 0
        #: For each wrapper, the datasets right inside it that hold lap readers. All go by id.
        self._holders: dict[int, dict[int, object]] = {}
        #: Those inside a wrapper that has fewer items than what it wraps.
        self.cut_short: set[Tokens] = set()

    def inside(self, dataset: Any, depth: int = _DEPTH) -> Found:
        if isinstance(dataset, LapReader):
            return [(0, tokens_of(dataset))]
        if not (depth and _is_dataset(dataset)):
            return []
        if id(dataset) not in self._seen:
            self._seen[id(dataset)] = dataset, []
            if found := self._unwrap(dataset, depth - 1):
                self._seen[id(dataset)] = dataset, found
                pass_laps_through(dataset)
        return self._seen[id(dataset)][1]

    def passed_through(self, wrapper: Any) -> Any:
        """What a searched wrapper seems to give its index to: its one dataset, if as long."""
        holders = list(self._holders.get(id(wrapper), {}).values())
        return holders[0] if len(holders) == 1 and _surplus(wrapper, holders[0]) == 0 else None

    def _unwrap(self, wrapper: Any, depth: int) -> Found:
        held = getattr(wrapper, "__dict__", {})
        if "cumulative_sizes" in held and "datasets" in held:  # a concatenation
            parts = zip([0, *held["cumulative_sizes"]], held["datasets"], strict=False)
            return [(start + at, own) for start, p in parts for at, own in self.inside(p, depth)]
        if hasattr(type(wrapper), _DECLARATION):
            inner = _declared(wrapper)
        else:
            inner = [each for value in _attributes(wrapper) for each in self._among(value, depth)]
        found: Found = []
        for dataset in inner:
            if not (own := self.inside(dataset, depth)):
                continue
            self._holders.setdefault(id(wrapper), {})[id(dataset)] = dataset
            if (_surplus(wrapper, dataset) or 0) < 0:
                self.cut_short.update(tokens for _, tokens in own)
            found += own
        is_subset = "indices" in held  # whose indices are not those of its dataset's parts
        return list(dict.fromkeys((0 if is_subset else at, own) for at, own in found))

    def _among(self, value: Any, depth: int) -> Iterator[Any]:
        """What an attribute holds that may be a dataset."""
        if type(value) not in (dict, list, tuple):
            yield _owner(value)
            return
        misses = 0
        for item in map(_owner, value.values() if type(value) is dict else value):
            if self.inside(item, depth):
                yield item
                continue
            misses, self._misses = misses + 1, self._misses + 1
            if misses == _MISSES_IN_A_LIST or self._misses >= _MISSES_IN_ALL:
                return


def _surplus(wrapper: Any, dataset: Any) -> int | None:
    try:
        return len(wrapper) - len(dataset)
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
