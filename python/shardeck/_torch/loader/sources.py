"""Checks of a loader's dataset, and of the sources that its sampler has."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset

from shardeck._base import show
from shardeck._corpus import Corpus
from shardeck._run import Run

_ADVICE = "build the loader on the sampler's concat()"


def check_sources(run: Run, dataset: Any) -> None:
    """Raises if a `ConcatDataset` has the sources in another order. It may cut them otherwise."""
    sources = run.order.sources
    if sources is None or not isinstance(dataset, ConcatDataset):
        return
    firsts: dict[int, set[int]] = {}
    for part, first in _nested_parts(dataset, 0):
        firsts.setdefault(id(part), set()).add(first)
    for name, part, first, size in run.datasets.of_sources:
        found = firsts.get(id(part), ()) if size else ()
        if found and first not in found:
            raise ValueError(
                f"{name} starts at index {first} in the sampler, but at {min(found)} in the "
                f"ConcatDataset: {_ADVICE}"
            )
    expected = [size for size in sources.sizes if size]
    leaves = (p for p, _ in _nested_parts(dataset, 0) if not isinstance(p, ConcatDataset))
    for parts in (dataset.datasets, leaves):
        sizes = [size for size in map(len, parts) if size]  # type: ignore[arg-type]
        if sizes == expected:
            return
        if sorted(sizes) == sorted(expected):
            raise ValueError(
                f"the ConcatDataset's parts have the sizes {show(sizes)}, but the sampler's "
                f"sources are in another order, {show(expected)}: {_ADVICE}"
            )


def check_can_be_stacked(run: Run, dataset: Any) -> None:
    """For default collation of several rows, which needs items of one shape."""
    named = [(each.name, each.dataset) for each in run.datasets.of_sources]
    for name, part in (("the dataset", dataset), *named):
        if not (isinstance(part, Corpus) and len(part)):
            continue
        if run.gives_laps or part.num_tokens != len(part) * len(part[0]):
            raise TypeError(
                f"{name} is a Corpus, whose items are whole documents of any length, and cannot be "
                "stacked: pass shardeck.Sequences(corpus, seq_len) in its place, or a collate_fn"
            )


def _nested_parts(dataset: ConcatDataset[Any], start: int) -> Iterator[tuple[Any, int]]:
    for part, offset in zip(dataset.datasets, [0, *dataset.cumulative_sizes], strict=False):
        yield part, start + offset
        if isinstance(part, ConcatDataset):
            yield from _nested_parts(part, start + offset)
