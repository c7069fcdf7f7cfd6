"""The datasets under a stream that read laps, and their fingerprints in saved state."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from shardeck._base import codec
from shardeck._base.checks import show, warn
from shardeck._base.lap_readers import LapReader, tokens_of
from shardeck._orders.base import Order

#: For each source by name, the descriptions of the datasets in it.
Data: TypeAlias = dict[str, list[dict[str, Any]]]

# The name under an order that has no sources.
WHOLE = "dataset"
# Wrappers are a few deep; this ends a search that has strayed into some other object.
_DEPTH = 6


class Fingerprints:
    """It never changes, so that a refused load leaves it as it was."""

    def __init__(self, own: Data | None = None, expected: Data | None = None) -> None:
        self.own = own or {}
        #: What a loaded state says. A later loader may show those datasets, or a later remix bring
        #: a dropped source back, so it is saved again.
        self._expected = expected or {}
        known = self.own | {name: self._expected[name] for name in sorted(self._absent())}
        self.json = codec.to_json(known) if known else None

    def _absent(self) -> set[str]:
        return self._expected.keys() - self.own.keys()

    def warn_of_renaming(self) -> None:
        """After a load, for a source that is new by its name alone."""
        for old in self._absent():
            for new in self.own.keys() - self._expected.keys():
                if self.own[new] == self._expected[old]:
                    warn(
                        f"source {new!r} has the data of the saved run's {old!r}, but under a new "
                        "name it starts over, and repeats what was read: keep the old name"
                    )

    def adding(self, order: Order, *datasets: tuple[Any, int]) -> "Fingerprints":
        """With the datasets that read laps inside these, which come with their first indices."""
        found: Data = {}
        inner = (pair for each in datasets for pair in _lap_datasets(*each, _DEPTH))
        for start, dataset in inner if LapReader.__subclasses__() else ():
            if start < order.dataset_size:
                name = WHOLE if order.all_sources is None else order.all_sources.source_of(start)[0]
                found.setdefault(name, []).append(tokens_of(dataset).describe())
        for name, theirs in found.items():
            ours = self.own.get(name, [])
            if all(description in ours for description in theirs):
                found[name] = ours
            elif not all(description in theirs for description in ours):
                _refuse("the dataset is not the sampler's", name, "in the sampler", ours, theirs)
        if not found:
            return self
        return Fingerprints(self.own | found).expecting(self._expected)

    def expecting(self, saved: Data) -> "Fingerprints":
        """Raises for a source that both know, and know differently."""
        for name in (name for name in saved if name in self.own):
            if saved[name] != self.own[name]:
                _refuse("state belongs to other data", name, "in it", saved[name], self.own[name])
        return Fingerprints(self.own, saved) if saved or self._expected else self


def _refuse(
    problem: str, name: str, where: str, theirs: list[dict[str, Any]], ours: list[dict[str, Any]]
) -> None:
    what = "the dataset" if name == WHOLE else f"source {name!r}"
    field, their_value, our_value = "number of corpora", len(theirs), len(ours)
    for at, (their, our) in enumerate(zip(theirs, ours, strict=False)):
        if their != our:
            field = next(key for key in their | our if their.get(key, ...) != our.get(key, ...))
            their_value, our_value = their.get(field), our.get(field)  # type: ignore[assignment]
            what = f"part {at} of {what}" if len(ours) > 1 else what
            break
    raise ValueError(
        f"{problem}: the {field} of {what} is {show(their_value)} {where}, "
        f"but here it is {show(our_value)}"
    )


def _lap_datasets(dataset: Any, first: int, depth: int) -> Iterator[tuple[int, LapReader]]:
    """Each dataset that reads laps, with its first index: this one, or those inside it."""
    if isinstance(dataset, LapReader):
        yield first, dataset
    elif depth and _is_dataset(dataset):
        held = vars(dataset)
        if "cumulative_sizes" in held and "datasets" in held:  # a concatenation
            for start, part in zip([0, *held["cumulative_sizes"]], held["datasets"], strict=False):
                yield from _lap_datasets(part, first + start, depth - 1)
            return
        for value in held.values():
            items = value.values() if type(value) is dict else value
            is_several = type(value) in (dict, list, tuple) and _is_dataset(next(iter(items), None))
            for item in items if is_several else (value,):
                yield from _lap_datasets(item, first, depth - 1)


def _is_dataset(value: object) -> bool:
    is_indexed = hasattr(type(value), "__getitem__") and not isinstance(value, Mapping)
    return is_indexed and hasattr(value, "__dict__")
