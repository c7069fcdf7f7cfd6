"""Scheduled runs, and what the loader adds or saves for each sample."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch.utils.data

import shardeck
from benches.harness import Row, drain, seconds

RAMP = [(1000 * at, 64 * (at + 1)) for at in range(1000)]


def first_batch(step: int = 0, state: dict[str, Any] | None = None) -> Any:
    sampler = shardeck.DistributedSampler(10**12, 64, 0)
    batches = shardeck.ScheduledBatchSampler(sampler, None, RAMP, 2 * 10**6)
    if step:
        batches.seek(step)
    if state:
        batches.load_state_dict(state)
    next(iter(batches))
    return batches


def seeks() -> Iterator[Row]:
    state = first_batch(10**6 - 1).state_dict()
    jobs = (partial(first_batch, 10**6), partial(first_batch, state=state), first_batch)
    *times, fresh = (time * 1e6 for time in seconds(*jobs, repeats=100))
    for how, time in zip(("Seek to", "Resume at"), times, strict=True):
        measure = f"{how} update 1e6 of a 1,000-entry schedule"
        yield Row(measure, time, fresh, "µs", "a fresh start", at_most=3)


def batch_cost() -> Iterator[Row]:
    steps = 100_000

    def run(replicas: int) -> None:
        sampler = shardeck.DistributedSampler(10**12, replicas, replicas - 1)
        drain(islice(shardeck.ScheduledBatchSampler(sampler, 32, 32 * 16_384, 10**6), steps))

    times = seconds(partial(run, 16_384), partial(run, 1), repeats=9)
    many, one = (time / steps * 1e9 for time in times)
    yield Row("A scheduled batch of 32, W = 16,384", many, one, "ns", "W = 1", at_most=1.1)


def tensors() -> Iterator[Row]:
    steps, size = 200, 256
    dataset = torch.utils.data.TensorDataset(torch.rand(steps * size, 64))
    ours = shardeck.DataLoader(dataset, size, shuffle=True)
    theirs = torch.utils.data.DataLoader(dataset, size, shuffle=True)
    times = seconds(partial(drain, ours), partial(drain, theirs), repeats=15)
    yield Row(
        "Loader over a TensorDataset of 64 floats a row, B = 256",
        *(time / steps * 1e6 for time in times),
        "µs/batch",
        "torch's",
        faster=20,
    )


def seeding() -> Iterator[Row]:
    dataset = range(32 * 300)

    def bare() -> None:
        for seed in dataset:
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)

    loaders = [shardeck.DataLoader(dataset, 32, seed_samples=flag) for flag in (True, False)]
    times = seconds(*(partial(drain, loader) for loader in loaders), bare, repeats=15)
    on, off, theirs = (time / len(dataset) * 1e6 for time in times)
    measure = "What seed_samples adds, B = 32, no workers"
    yield Row(measure, on - off, theirs, "µs/sample", "three bare seedings", at_most=2)


def rows() -> Iterator[Row]:
    for part in (seeks, batch_cost, tensors, seeding):
        yield from part()
