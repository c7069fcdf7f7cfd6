"""The sampler for a weighted blend of datasets."""

from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple, cast

import numpy as np
import torch.utils.data
from torch.utils.data import ConcatDataset

from shardeck import _core
from shardeck._base import MAX_SIZE, checks, format_table, show
from shardeck._orders import Blend, Mixture, SourceUse, UnshuffledMixture, label, labelled, schedule
from shardeck._run import DatasetRange, Run, Topology, refuse_shared
from shardeck._sources import Draw
from shardeck._torch.datasets import Concat
from shardeck._torch.samplers import Sampler, run_of


class MixtureSampler(Sampler):
    """Blends sources by weight. Each is read in shuffled laps that run on across epochs.

    Args:
        sources: A `ConcatDataset`, a sequence of datasets or sizes, or a dict of them by name.
            Indices point into their concatenation. A source may also be a shardeck sampler, whose
            epochs are then its laps.
        weights: One for each source, as a sequence or a dict by name; or a schedule, a list of
            `(position, weights)` from position 0, where position = epoch x `epoch_size` + offset.
        epoch_size: Draws in an epoch, over all ranks together. By default, a lap of each source
            added up. It only cuts one endless stream, so it may change at a resume.
        max_laps: How often a source may be read: one number, or one for each source. A pass that
            would go further is refused before its first batch.
        shuffle: If False, every epoch is the same, and reads each source in its own order from its
            start. That suits a blend of validation sets.
        chunk: As for `DistributedSampler`, in each source that is not a sampler.

    The other arguments are `DistributedSampler`'s.
    """

    def __init__(
        self,
        sources: Any,
        weights: Any,
        epoch_size: int | None = None,
        *,
        max_laps: Any = None,
        shuffle: bool = True,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = checks.DEFAULT_SEED,
        drop_last: bool = False,
        pad: bool = True,
        group: Any = None,
        chunk: int = 1,
    ) -> None:
        given = _unpack(sources)
        orders = {number: run.order for number, run in given.runs.items()}
        kind = Mixture if checks.flag("shuffle", shuffle) else UnshuffledMixture
        order = kind(
            given.sizes,
            given.names,
            weights,
            epoch_size,
            seed,
            orders,
            max_laps,
            given.labels,
            chunk,
        )
        given.check_laps_are_counted(order)
        whole = sources if isinstance(sources, ConcatDataset) and not orders else None
        topology = Topology(num_replicas, rank, group)
        super().__init__(order, topology, drop_last, pad, whole, [*given.datasets()])

    @property
    def _order(self) -> Blend:
        return cast(Blend, self._run.order)

    @property
    def names(self) -> list[str | int]:
        """Each source's name, or else its number, at the number that `concat`'s items carry."""
        return list(map(self._key, self._order.sources.ranges()))

    @staticmethod
    def weights_from_sizes(
        sources: Any, temperature: float = 1.0
    ) -> list[float] | dict[str, float]:
        """Weights proportional to `size ** (1 / temperature)`; by name, if the sources have names.

        A temperature of 1 reads every source equally often, and higher ones favour small sources.
        """
        given = _unpack(sources)
        for number, run in given.runs.items():
            given.sizes[number] = run.order.size
        weights = schedule.from_sizes(given.sizes, temperature)
        return weights if given.names is None else dict(zip(given.names, weights, strict=True))

    def concat(self, source_key: str | None = None) -> Concat:
        """The sources as the one dataset that this sampler's indices point into.

        With a `source_key`, each item, which must be a dict, gets its source's number under it.
        """
        if source_key is not None and not isinstance(source_key, str):
            raise TypeError(f"source_key must be a string or None, got {show(source_key)}")
        sources = self._order.sources
        pieces: list[list[Any]] = [[] for _ in sources.sizes]
        for each in self._run.datasets.of_sources:
            if each.size:
                pieces[sources.table.locate(each.first)[0]].append(each.dataset)
        self._run.datasets.check_sources_unchanged()
        for number, (own, size) in enumerate(zip(pieces, sources.sizes, strict=True)):
            if sum(map(len, own)) != size:
                raise TypeError(
                    f"{label(sources.names, number)} has a size but no dataset: pass the dataset "
                    "in its place, or set a sampler's `dataset` before it becomes a source"
                )
        datasets = [Concat(own) if len(own) > 1 else own[0] if own else () for own in pieces]
        return Concat(datasets, source_key)

    def source_of(self, index: int) -> tuple[str | int, int]:
        """An index's source, by name or else by number, and its row there, in the index's lap."""
        order = self._order
        name, row = order.sources.source_of(checks.subscript("index", index, order.dataset_size))
        return self._key(name), Draw(row, index.lap) if isinstance(index, Draw) else row

    def consumed(self) -> dict[str | int, int]:
        """Each source's draws over all ranks, by name or else by number, up to where state stands.

        Sources that a remix has dropped come last.
        """
        position = self._dealer.position()
        if position.bookmark is not None:
            raise ValueError(
                f"consumed() needs a position in samples, but this one counts {position.unit}"
            )
        offset = position.offset - position.into_update
        draws = self._order.draws_before(position.epoch * self._order.size + offset)
        return {self._key(name): count for name, count in draws.items()}

    def summary(self, epochs: int | None = None) -> str:
        """A table of each source's size, weight, draws and laps over the first `epochs` epochs.

        By default it covers the scheduled run that is built on this sampler, or else one epoch.
        """
        size, end = self._order.size, self._run.run_length
        if epochs is not None or end is None:
            epochs = 1 if epochs is None else checks.integer("epochs", epochs, 1, MAX_SIZE // size)
            end = size * epochs
        return format_table(SourceUse._fields, self._order.usage_before(end))

    def _key(self, name: str) -> str | int:
        return int(name) if self._order.names is None else name


class _Given(NamedTuple):
    sources: list[Any]
    sizes: list[int]
    names: list[str] | None
    #: A container's own labels, such as a Series has. They match weights, but state lacks them.
    labels: list[Any] | None
    #: Of the sources that are samplers, by number.
    runs: dict[int, Run]

    def datasets(self) -> Iterator[DatasetRange]:
        """The datasets that are known, which do not overlap."""
        firsts = _core.SourceTable(self.sizes).starts
        for number, (source, first) in enumerate(zip(self.sources, firsts, strict=False)):
            if number in self.runs:
                name, datasets = label(self.names, number), self.runs[number].datasets
                if _is_dataset(datasets.whole.dataset):
                    yield datasets.whole._replace(name=name, first=first)
                    continue
                for each in datasets.of_sources:
                    yield each._replace(name=f"{each.name} of {name}", first=first + each.first)
            elif _is_dataset(source):
                yield DatasetRange(label(self.names, number), source, first, self.sizes[number])

    def check_laps_are_counted(self, order: Blend) -> None:
        """Raises if one dataset is two sources, and `max_laps` limits either."""
        seen: dict[int, DatasetRange] = {}
        for each in (each for each in self.datasets() if each.size):
            other = seen.setdefault(id(each.dataset), each)
            if other is not each and any(map(order.is_limited, (other.first, each.first))):
                refuse_shared(other.name, each.name)


def _is_dataset(source: Any) -> bool:
    return hasattr(source, "__len__") and getattr(source, "ndim", 1) != 0


def _unpack(sources: Any) -> _Given:
    names = labels = None
    if isinstance(sources, ConcatDataset):
        sources = sources.datasets
    elif isinstance(sources, Mapping):
        names, sources = list(sources), list(sources.values())
        for name in (name for name in names if not isinstance(name, str)):
            raise TypeError(f"a source's name must be a string, got {show(name)}")
    elif (pairs := labelled(sources)) is not None:
        labels, sources = [key for key, _ in pairs], [source for _, source in pairs]
    elif isinstance(sources, np.ndarray) and sources.ndim == 1:
        sources = sources.tolist()
    # A set is refused because its order, and so the indices, can differ between ranks.
    if not isinstance(sources, Iterable) or isinstance(sources, str | bytes | Set):
        raise TypeError(
            f"sources must be a ConcatDataset, a sequence or a dict, got {show(sources)}"
        )
    listed = list(sources)
    given = _Given(listed, list(listed), names, labels, {})
    for number, source in enumerate(listed):
        if type(source) is int and 0 <= source <= MAX_SIZE:
            continue
        if isinstance(source, torch.utils.data.Sampler | torch.utils.data.DataLoader):
            run = given.runs[number] = run_of(label(names, number), source)
            given.sizes[number] = run.order.dataset_size
        else:
            given.sizes[number] = checks.size_of(label(names, number), source)
    return given
