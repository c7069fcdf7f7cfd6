"""Resume, batching and the loader."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch.utils.data
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import shardeck
from benches.harness import Row, drain, seconds


def first_index(size: int, state: dict[str, Any] | None = None) -> int:
    sampler = shardeck.DistributedSampler(size, 8, 0)
    if state:
        sampler.load_state_dict(state)
    return next(iter(sampler))


def late_state(size: int) -> dict[str, Any]:
    state = shardeck.DistributedSampler(size, 8, 0).state_dict() | {"position": size // 10 * 9}
    assert first_index(size, state) == shardeck.Permutation(size)[state["position"]]
    return state


def resume() -> Iterator[Row]:
    huge, small = 10**12, 10**7
    resumed, fresh, resumed_small = seconds(
        partial(first_index, huge, late_state(huge)),
        partial(first_index, huge),
        partial(first_index, small, late_state(small)),
        repeats=2000,
    )
    yield Row(
        "Resume at 90% of N = 1e12", resumed * 1e6, fresh * 1e6, "µs", "a fresh start", at_most=2
    )

    def torchdata() -> None:
        sampler = StatefulDistributedSampler(range(small), 8, 0)
        sampler.load_state_dict({"yielded": len(sampler) // 10 * 9})
        next(iter(sampler))

    (theirs,) = seconds(torchdata, repeats=2)
    yield Row(
        "Resume at 90% of N = 1e7", resumed_small * 1e6, theirs * 1e6, "µs", "torchdata's sampler"
    )


def batch_cost() -> Iterator[Row]:
    steps = 100_000

    def run(replicas: int) -> None:
        sampler = shardeck.DistributedSampler(10**12, replicas, replicas - 1)
        drain(islice(shardeck.DistributedBatchSampler(sampler, 32), steps))

    many, one = (
        time / steps * 1e9 for time in seconds(lambda: run(4096), lambda: run(1), repeats=9)
    )
    yield Row("A batch of 32, W = 4,096", many, one, "ns", "W = 1", at_most=1.1)


def loader() -> Iterator[Row]:
    for size in (32, 256):
        steps = 2_000
        dataset = range(size * steps)  # the cheapest dataset, so that nothing hides our cost
        ours = shardeck.DataLoader(dataset, size, shuffle=True)
        theirs = torch.utils.data.DataLoader(dataset, batch_sampler=list(ours.batch_sampler))
        times = seconds(partial(drain, ours), partial(drain, theirs), repeats=50)
        peer = "torch's, over a ready-made list"
        yield Row(
            f"Loader, B = {size}",
            *(time / steps * 1e6 for time in times),
            "µs/batch",
            peer,
            at_most=1.1,
        )


def rows() -> Iterator[Row]:
    for part in (resume, batch_cost, loader):
        yield from part()
