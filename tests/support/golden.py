"""Recomputes the golden vectors through the public API alone, and prints them as JSON.

`fixtures/golden.json` must never change: a released order is permanent.
"""

import hashlib
import json
import tempfile
from itertools import islice

import numpy as np

import shardeck

# Both sides of each change in the round count, and of the 32-bit limits.
SIZES = [
    1,
    2,
    3,
    5,
    32,
    33,
    512,
    513,
    65_537,
    2**19,
    2**19 + 1,
    10**9,
    2**32,
    2**32 + 1,
    10**12,
    2**62 + 1,
    2**63 - 1,
]
KEYS = [(0, 0), (-1, 7), (2**63, 2**40)]


def pin(values):
    return f"{values[:4]} {hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]}"


def shuffles():
    for n in SIZES:
        for seed, epoch in KEYS:
            order = shardeck.Permutation(n, seed, epoch)
            yield f"shuffle {n} {seed} {epoch}", order[:1000].tolist() + order[-1000:].tolist()


def token_batches(max_tokens, cost, shuffle=True):
    lengths = [index * index % 499 for index in range(40_000)]
    sampler = shardeck.DistributedSampler(40_000, shuffle=shuffle, seed=5)
    return shardeck.TokenBatchSampler(sampler, lengths, max_tokens, cost=cost)


def window_size(max_tokens):
    """Batches are shuffled within a window, so the samples seen have no gap once it is over."""
    lengths = np.full(2**22 + 10**4, max(max_tokens // 1000, 1))
    in_sequence = shardeck.DistributedSampler(len(lengths), shuffle=False)
    seen = reached = 0
    for batch in shardeck.TokenBatchSampler(in_sequence, lengths, max_tokens):
        seen, reached = seen + len(batch), max(reached, max(batch) + 1)
        if seen == reached:
            break
    return seen


def balanced_by_attention():
    lengths = [index * index % 97 + 1 for index in range(400)]
    with tempfile.TemporaryDirectory() as folder:
        corpus = shardeck.Corpus.write(f"{folder}/web", ([1] * n for n in lengths), "uint8")
        ways = {}, {"shuffle": "cuts"}, {"packing": "best_fit"}, {"packing": "whole"}
        sources = [shardeck.Sequences(corpus, 128, seed=5, **way) for way in ways]
        mix = shardeck.MixtureSampler(sources, [1] * 4, num_replicas=5, rank=3, seed=5)
        return list(shardeck.ScheduledBatchSampler(mix, 2, 30, 50, balance=True))


def vectors():
    yield from shuffles()
    weights = [(index * 37 % 101) / 7 for index in range(5000)]
    schedule = [(0, [1, 1, 0]), (2500, [0.2, 1e-3, 0.7])]
    block_sizes = [index * 37 % 101 for index in range(300)]
    samplers = {
        "mixture": shardeck.MixtureSampler([10**10, 7, 5000], [0.7, 0.1, 0.2], 10**12, seed=5),
        "mixture of many": shardeck.MixtureSampler([1000] * 5000, weights, 10**6, seed=5),
        "mixture schedule": shardeck.MixtureSampler([100, 7, 5000], schedule, 1000, seed=5),
        "with replacement": shardeck.WeightedSampler(weights, 10**12, True, seed=5),
        "without replacement": shardeck.WeightedSampler(weights, 2000, False, seed=5),
        "blocks": shardeck.BlockShuffleSampler(block_sizes, open_blocks=4, lanes=6, seed=5),
        "chunks": shardeck.DistributedSampler(5003, seed=5, chunk=16),
        "chunks of many": shardeck.DistributedSampler(10**12 + 1, seed=5, chunk=7),
        "mixture in chunks": shardeck.MixtureSampler([10**10, 7, 500], [7, 1, 2], seed=5, chunk=16),
    }
    streams = {name: shardeck.DistributedBatchSampler(s, 1) for name, s in samplers.items()} | {
        "tokens padded": token_batches(1000, "padded"),
        "tokens sum": token_batches(1000, "sum"),
        "tokens unshuffled": token_batches(1000, "sum", shuffle=False),
        "tokens wide": token_batches(18_000, "padded"),
    }
    for name, batches in streams.items():
        batches.set_epoch(2)
        yield name, list(islice(batches, 10_000))
    costs = [index * index % 499 / 7 for index in range(5003)]
    for ranks, rank in ((3, 1), (40, 27)):
        sampler = shardeck.DistributedSampler(5003, ranks, rank, seed=5)
        run = shardeck.ScheduledBatchSampler(sampler, 2, [(0, 240), (9, 720)], 20, balance=costs)
        yield f"balanced on {ranks} ranks", list(run)
    yield "balanced by attention", balanced_by_attention()
    yield "token windows", [window_size(limit) for limit in (1, 2**14 + 1, 2**40)]
    # A last bit of a weight reaches the mixture's order.
    from_sizes = shardeck.MixtureSampler.weights_from_sizes
    yield "weights from sizes", [from_sizes([10**10, 7, 5000], heat) for heat in (1, 3.3)]


def pinned():
    return {name: pin(values) for name, values in vectors()}


if __name__ == "__main__":
    print(json.dumps(pinned(), indent=1))
