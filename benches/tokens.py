"""Token batches, beside transformers' LengthGroupedSampler."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from transformers.trainer_pt_utils import LengthGroupedSampler

import shardeck
from benches.harness import Row, drain, seconds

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
            headline="Token batches\nbeside transformers" if cost == "padded" else None,
        )

    def run(replicas: int) -> None:
        drain(islice(batches("padded", replicas), 40_960 // replicas))

    many, few = seconds(partial(run, 512), partial(run, 8))
    yield Row("A step of token batches, W = 512", many / 80 * 1e6, few / 5120 * 1e6, "µs", "W = 8")


def rows() -> Iterator[Row]:
    yield from speed()
    yield from quality()
