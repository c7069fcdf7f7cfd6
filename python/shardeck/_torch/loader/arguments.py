"""From a loader's arguments to the one batch sampler that they mean."""

from typing import Any, NamedTuple, cast

from torch.utils.data import IterableDataset, SequentialSampler

from shardeck._base import checks, show
from shardeck._corpus import Corpus
from shardeck._implicit import dealer_of
from shardeck._run import Run, given_group
from shardeck._torch.any_sampler import refuse_own_iteration
from shardeck._torch.batch_samplers import BaseBatchSampler, DistributedBatchSampler
from shardeck._torch.samplers import DistributedSampler, Sampler


class Sharding(NamedTuple):
    """The arguments that our loader adds to torch's."""

    seed: int
    num_replicas: int | None
    rank: int | None
    group: Any

    @classmethod
    def of(cls, sampler: Sampler) -> "Sharding":
        topology = dealer_of(sampler).run.topology
        return cls(sampler.seed, topology.num_replicas, topology.rank, topology.group)

    def check_agrees_with(self, sampler: Sampler) -> None:
        for name, ours, theirs in zip(self._fields, self, Sharding.of(sampler), strict=True):
            is_default = ours is None or (name == "seed" and checks.seed(ours) == 0)
            if is_default or ours is theirs:
                continue
            if (ours := given_group(ours)) != (theirs := given_group(theirs)):
                raise ValueError(
                    f"{name}={show(ours)} conflicts with the sampler's {name}={show(theirs)}: "
                    "give it to the sampler alone"
                )


def resolve_batches(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool | None,
    sampler: Any,
    batch_sampler: Any,
    drop_last: bool,
    sharding: Sharding,
) -> BaseBatchSampler:
    if isinstance(dataset, IterableDataset):
        raise TypeError(f"dataset must be map-style, got the IterableDataset {show(dataset)}")
    if batch_sampler is not None:
        _check_batch_sampler(batch_sampler, batch_size, shuffle, sampler, drop_last)
        if not getattr(batch_sampler, "_was_sequential", False):  # a public flag would be permanent
            _check_fits(batch_sampler.sampler, dataset, sharding)
            return cast(BaseBatchSampler, batch_sampler)
        # Its sampler was made without our topology, so make it again.
        batch_size, drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        sampler = SequentialSampler(batch_sampler.sampler.dataset)
    if batch_size is None:
        raise ValueError("batch_size=None is not supported: the loader counts whole batches")
    if sampler is not None and shuffle:
        raise ValueError("shuffle=True cannot be combined with a sampler, which sets the order")
    if sampler is None or type(sampler) is SequentialSampler:
        data = dataset if sampler is None else sampler.data_source
        sampler = DistributedSampler(data, shuffle=shuffle, **sharding._asdict())  # type: ignore[arg-type]
    elif not isinstance(sampler, Sampler):
        raise TypeError(
            f"sampler must be a shardeck sampler, got {show(sampler)}: its order could be "
            "neither sharded nor resumed. A batch sampler goes in batch_sampler="
        )
    _check_fits(sampler, dataset, sharding)
    return DistributedBatchSampler(sampler, batch_size, drop_last)


def _check_batch_sampler(
    batches: Any, batch_size: int | None, shuffle: bool | None, sampler: Any, drop_last: bool
) -> None:
    if not isinstance(batches, BaseBatchSampler):
        raise TypeError(f"batch_sampler must be a shardeck batch sampler, got {show(batches)}")
    refuse_own_iteration(batches, BaseBatchSampler)
    batching = dealer_of(batches).batching
    # Values that agree are let through, for frameworks that rebuild a loader from its attributes.
    conflicts = {
        f"batch_size={show(batch_size)}": batch_size not in (1, batching.batch_size),
        "shuffle=True": shuffle and not batches.sampler.shuffle,
        f"sampler={show(sampler)}": sampler is not None and sampler is not batches.sampler,
        "drop_last=True": drop_last and not (batching.drop_last or batches.sampler.drop_last),
    }
    for argument in (argument for argument, conflict in conflicts.items() if conflict):
        raise ValueError(f"{argument} conflicts with batch_sampler, which already decides that")


def _check_fits(sampler: Sampler, dataset: Any, sharding: Sharding) -> None:
    sharding.check_agrees_with(sampler)
    if not hasattr(dataset, "__getitem__") and not hasattr(dataset, "__getitems__"):
        raise TypeError(f"dataset must support indexing, got {show(dataset)}")
    run = dealer_of(sampler).run
    if run.order.sources is not None:
        run.datasets.check_in_order(dataset, run.order.sources.sizes)
    if hasattr(dataset, "__len__"):
        covered, size = run.order.dataset_size, checks.size_of("dataset", dataset)
        if covered != size:
            part = f". To read only those, pass Subset(dataset, range({covered}))"
            raise ValueError(
                f"the sampler covers {covered} samples, but the dataset has {size}: build both "
                f"from one dataset{part if covered < size else ''}"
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
