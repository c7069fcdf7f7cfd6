"""Token batches and grouped batches."""

from collections.abc import Iterator
from itertools import islice

import datasets
import numpy as np
from transformers.trainer_pt_utils import LengthGroupedSampler

import shardeck
from benches.harness import Row, cores, drain, fresh_process, seconds

N, BUDGET = 2_000_000, 16_384
LENGTHS = np.random.default_rng(0).lognormal(5.5, 1, N).clip(1, 4096).astype(np.int32)


def batches(cost: str, replicas: int = 1) -> shardeck.TokenBatchSampler:
    sampler = shardeck.DistributedSampler(N, replicas, 0)
    return shardeck.TokenBatchSampler(sampler, LENGTHS, BUDGET, cost=cost)


def quality() -> Iterator[Row]:
    grouped = LENGTHS[list(LengthGroupedSampler(32, lengths=LENGTHS.tolist()))].reshape(-1, 32)
    their_costs = grouped.max(1) * 32
    padded = np.array([LENGTHS[batch].max() * len(batch) for batch in batches("padded")])
    summed = np.array([LENGTHS[batch].sum() for batch in batches("sum")])
    tokens, peer = LENGTHS.sum(), "`LengthGroupedSampler`, B = 32"
    assert summed.sum() == tokens
    real = (100 * tokens / costs.sum() for costs in (padded, their_costs))
    yield Row('Real tokens, `cost="padded"`', *real, "%", peer)
    yield Row('Budget filled, `cost="sum"`', 100 * summed.mean() / BUDGET, 100, "%", "all of it")

    def idle(costs: np.ndarray) -> float:
        steps = costs[: len(costs) // 8 * 8].reshape(-1, 8)
        return 100 * (1 - steps.mean(1).sum() / steps.max(1).sum())

    for name, costs in (("padded", padded), ("sum", summed)):
        measure = f"Mean rank's cost below the step's highest, W = 8, `\"{name}\"`"
        yield Row(measure, idle(costs), idle(their_costs), "%", peer)


def speed() -> Iterator[Row]:
    theirs = LengthGroupedSampler(32, lengths=LENGTHS.tolist())
    *ours, their_time = seconds(
        lambda: drain(batches("padded")), lambda: drain(batches("sum")), lambda: drain(theirs)
    )
    for cost, time in zip(("padded", "sum"), ours, strict=True):
        yield Row(
            f'Token batches, `cost="{cost}"`',
            time / N * 1e9,
            their_time / N * 1e9,
            "ns/sample",
            "`LengthGroupedSampler`",
            faster=10,
        )


STEP = """
import itertools, time, numpy as np, shardeck
lengths = np.random.default_rng(0).lognormal(5.5, 1, 2_200_000).clip(1, 4096).astype(np.int32)
def once():
    sampler = shardeck.DistributedSampler(len(lengths), 16_384, 8192)
    source = shardeck.TokenBatchSampler(sampler, lengths, 16_384, cost={cost!r})
    started = time.perf_counter()
    assert len(list(itertools.islice(source, 3))) == 3
    return (time.perf_counter() - started) / 3
print(min(once() for _ in range(15)) * 1e3)
"""


def steps() -> Iterator[Row]:
    for cost in ("padded", "sum"):
        one = fresh_process(STEP.format(cost=cost))
        with cores(2):
            two = fresh_process(STEP.format(cost=cost))
        measure = f'A step of token batches on two cores, W = 16,384, `"{cost}"`'
        yield Row(measure, two, one, "ms", "on one")


def counts() -> Iterator[Row]:
    first = batches("padded", 8)
    first.seek(len(first) // 2)
    loader = shardeck.DataLoader(range(N), batch_sampler=batches("padded", 8))
    loader.load_state_dict(first.state_dict())
    fresh, again, truth = seconds(
        lambda: len(batches("padded", 8)), lambda: loader.remaining, lambda: bool(loader)
    )
    yield Row("`len` of token batches", fresh / N * 1e9, 0, "ns/sample")
    for measure, time in (("A second `remaining`", again), ("`bool(loader)`", truth)):
        yield Row(f"{measure}, after a resume", time * 1e6, fresh * 1e6, "µs", "`len`, N = 2e6")


def groups() -> Iterator[Row]:
    shares = np.random.default_rng(0).dirichlet(np.full(30, 2.0))
    labels = np.random.default_rng(0).choice(30, N, p=shares).astype(np.int32)

    def grouped() -> shardeck.GroupedBatchSampler:
        return shardeck.GroupedBatchSampler(shardeck.DistributedSampler(N, 1, 0), labels, 32)

    times = seconds(lambda: drain(grouped()), lambda: drain(batches("padded")), repeats=9)
    measure, each = "Grouped batches, 30 groups, B = 32", (time / N * 1e9 for time in times)
    yield Row(measure, *each, "ns/sample", "our token batches", at_most=1)
    short = 100 * np.mean([len(batch) < 32 for batch in grouped()])
    yield Row("Short batches among those", short, 2, "%", at_most=1)


def columns() -> Iterator[Row]:
    count, few = 300_000, 10_000
    dataset = datasets.Dataset.from_dict({"length": LENGTHS[:count]}).shuffle(seed=0)
    sampler = shardeck.DistributedSampler(count)
    ours, by_rows = seconds(
        lambda: shardeck.TokenBatchSampler(sampler, dataset["length"], BUDGET),
        lambda: list(islice(dataset["length"], few)),
        repeats=3,
    )
    measure = "Lengths from a shuffled `datasets` column of 300,000"
    yield Row(measure, ours / count * 1e9, by_rows / few * 1e9, "ns/row", "iterating it")


def rows() -> Iterator[Row]:
    for part in (speed, steps, counts, groups, columns, quality):
        yield from part()
