"""The sampler for a weighted blend of datasets."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from torch.utils.data import ConcatDataset

from shardeck._base import checks
from shardeck._base.checks import show
from shardeck._orders import schedule
from shardeck._orders.mixture import Mixture, SourceUse
from shardeck._torch.samplers.base import Sampler, check_size
from shardeck._base.tables import format_table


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

    _order: Mixture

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
        super().__init__(order, num_replicas, rank, drop_last, pad, group)
        self._datasets = {at: part for at, part in enumerate(parts) if hasattr(part, "__len__")}
        if isinstance(sources, ConcatDataset):
            self.dataset = sources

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

    def _check_data_unchanged(self) -> None:
        super()._check_data_unchanged()
        for at, dataset in self._datasets.items():
            check_size(schedule.label(self._order.names, at), dataset, self._order.sizes[at])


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
