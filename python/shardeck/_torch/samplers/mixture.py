"""The sampler for a weighted blend of datasets."""

import itertools
from collections.abc import Iterable, Mapping, Set
from typing import Any, cast

from torch.utils.data import ConcatDataset

from shardeck._base import checks
from shardeck._base.checks import show
from shardeck._base.tables import format_table
from shardeck._orders import schedule
from shardeck._orders.mixture import Mixture, SourceUse
from shardeck._run.datasets import Part
from shardeck._torch.samplers.base import Sampler


class MixtureSampler(Sampler):
    """Blends sources by weight. Each is read in shuffled laps that run on across epochs.

    Args:
        sources: A `ConcatDataset`, a sequence of datasets or sizes, or a dict of them by name.
            Indices point into their concatenation.
        weights: One for each source, as a sequence or a dict by name; or a schedule, a list of
            `(position, weights)` from position 0, where position = epoch x `epoch_size` + offset.
        epoch_size: Draws in an epoch, over all ranks together.

    The other arguments are `DistributedSampler`'s.
    """

    def __init__(
        self,
        sources: Any,
        weights: Any,
        epoch_size: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
        group: Any = None,
    ) -> None:
        parts, sizes, names = _unpack(sources)
        order = Mixture(sizes, names, weights, epoch_size, seed)
        firsts = itertools.accumulate(sizes, initial=0)
        datasets = [
            Part(schedule.label(names, at), part, first, size)
            for at, (part, first, size) in enumerate(zip(parts, firsts, sizes, strict=False))
            if hasattr(part, "__len__")
        ]
        whole = sources if isinstance(sources, ConcatDataset) else None
        super().__init__(order, num_replicas, rank, drop_last, pad, group, whole, datasets)

    @property
    def _order(self) -> Mixture:
        return cast(Mixture, self._stream.order)

    @staticmethod
    def weights_from_sizes(
        sources: Any, temperature: float = 1.0
    ) -> list[float] | dict[str, float]:
        """Weights proportional to `size ** (1 / temperature)`; by name, if the sources have names.

        A temperature of 1 reads every source equally often, and higher ones favour small sources.
        """
        _, sizes, names = _unpack(sources)
        weights = schedule.from_sizes(sizes, temperature)
        return weights if names is None else dict(zip(names, weights, strict=True))

    def summary(self, epochs: int = 1) -> str:
        """A table of each source's size, weight, draws and laps over the first `epochs` epochs."""
        return format_table(SourceUse._fields, self._order.usage(epochs))


def _unpack(sources: Any) -> tuple[list[Any], list[int], list[str] | None]:
    names = None
    if isinstance(sources, ConcatDataset):
        sources = sources.datasets
    elif isinstance(sources, Mapping):
        names, sources = list(sources), list(sources.values())
        for name in (name for name in names if not isinstance(name, str)):
            raise TypeError(f"a source's name must be a string, got {show(name)}")
    # A set is refused because its order, and so the indices, can differ between ranks.
    if not isinstance(sources, Iterable) or isinstance(sources, str | bytes | Set):
        raise TypeError(
            f"sources must be a ConcatDataset, a sequence or a dict, got {show(sources)}"
        )
    parts = list(sources)
    sizes = [checks.size_of(schedule.label(names, at), part) for at, part in enumerate(parts)]
    return parts, sizes, names
