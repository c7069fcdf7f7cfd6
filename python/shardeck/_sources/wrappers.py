"""Finding the datasets that read laps, inside whatever wraps them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import MemberDescriptorType, MethodType
from typing import Any, NamedTuple, TypeAlias

from shardeck._base import show
from shardeck._corpus import LapReader, Tokens, tokens_of


class Place(NamedTuple):
    """Where some tokens lie in a dataset."""

    first: int
    tokens: Tokens
    #: Whether they lie in a class that is free to change an index, and whether that is a `Subset`.
    is_wrapped: bool = False
    is_subset: bool = False
    #: The length of a wrapper that has only some of their items. In another lap those would hold
    #: other tokens, which may have been held out, so it stays in lap 0.
    held: int = 0


Found: TypeAlias = list[Place]

# Wrappers are a few deep; this ends a search that has strayed into some other object.
_DEPTH = 32
# A list may hold every sample, so its search ends after so many items that hold no lap reader.
_MISSES_IN_A_LIST, _MISSES_IN_ALL = 1000, 50_000
_DECLARATION = "shardeck_datasets"


class Search:
    """It looks into each object once. What it gives up on is refused when a loader reads it."""

    def __init__(self) -> None:
        # The objects are kept, so that no id is used twice.
        self._seen: dict[int, tuple[object, Found]] = {}
        self._misses = 0
        #: For each wrapper, the datasets right inside it that hold lap readers. All go by id.
        self._holders: dict[int, dict[int, object]] = {}

    def inside(self, dataset: Any, depth: int = _DEPTH) -> Found:
        if isinstance(dataset, LapReader):
            return [
                Place(0, tokens_of(dataset), not type(dataset).__module__.startswith("shardeck."))
            ]
        if not (depth and _is_dataset(dataset)):
            return []
        if id(dataset) not in self._seen:
            self._seen[id(dataset)] = dataset, []
            self._seen[id(dataset)] = dataset, self._unwrap(dataset, depth - 1)
        return self._seen[id(dataset)][1]

    def passed_through(self, wrapper: Any) -> Any:
        """What a searched wrapper seems to give its index to: its one dataset, if as long."""
        holders = list(self._holders.get(id(wrapper), {}).values())
        return holders[0] if len(holders) == 1 and _surplus(wrapper, holders[0]) == 0 else None

    def _unwrap(self, wrapper: Any, depth: int) -> Found:
        held = getattr(wrapper, "__dict__", {})
        if "cumulative_sizes" in held and "datasets" in held:  # a concatenation
            parts = zip([0, *held["cumulative_sizes"]], held["datasets"], strict=False)
            return [
                place._replace(first=start + place.first)
                for start, part in parts
                for place in self.inside(part, depth)
            ]
        if hasattr(type(wrapper), _DECLARATION):
            inner = _declared(wrapper)
        else:
            inner = [each for value in _attributes(wrapper) for each in self._among(value, depth)]
        holders = {id(dataset): dataset for dataset in inner if self.inside(dataset, depth)}
        if not holders:
            return []
        self._holders[id(wrapper)] = holders
        changes: dict[str, Any] = {"is_wrapped": True}
        if "indices" in held:  # which are not those of its dataset's parts
            changes |= {"first": 0, "is_subset": True}
        if all((_surplus(wrapper, dataset) or 0) < 0 for dataset in holders.values()):
            changes |= {"first": 0, "held": len(wrapper)}
        places = (place for each in holders.values() for place in self.inside(each, depth))
        return list(dict.fromkeys(place._replace(**changes) for place in places))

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
