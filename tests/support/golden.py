"""Recomputes the golden vectors, without torch, and prints them as JSON.

`fixtures/golden.json` must never change: a released order is permanent.
"""

import hashlib
import json

import shardeck
from shardeck._core import Budget
from shardeck._orders.blocks import Blocks
from shardeck._orders.mixture import Mixture
from shardeck._orders.schedule import from_sizes
from shardeck._orders.shuffle import Shuffle
from shardeck._plans.tokens import TokenBatches
from shardeck._orders.weighted import Weighted
from shardeck._plans.passes import Layout, plan
from shardeck._base.codec import Place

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


def vectors():
    for n in SIZES:
        for seed, epoch in KEYS:
            order = shardeck.Permutation(n, seed, epoch)
            yield f"shuffle {n} {seed} {epoch}", order[:1000].tolist() + order[-1000:].tolist()
    weights = [(index * 37 % 101) / 7 for index in range(5000)]
    schedule = [(0, [1, 1, 0]), (2500, [0.2, 1e-3, 0.7])]
    orders = {
        "mixture": Mixture([10**10, 7, 5000], None, [0.7, 0.1, 0.2], 10**12, 5),
        "mixture of many": Mixture([1000] * 5000, None, weights, 10**6, 5),
        "mixture schedule": Mixture([100, 7, 5000], None, schedule, 1000, 5),
        "with replacement": Weighted(weights, 10**12, True, 5),
        "without replacement": Weighted(weights, 2000, False, 5),
        "blocks": Blocks([index * 37 % 101 for index in range(300)], 4, 6, 5),
    }
    lengths = [index * index % 499 for index in range(40_000)]
    for cost in ("padded", "sum"):
        orders[f"tokens {cost}"] = TokenBatches(Shuffle(40_000, True, 5), lengths, 1000, cost, None)
    orders["tokens unshuffled"] = TokenBatches(
        Shuffle(40_000, False, 5), lengths, 1000, "sum", None
    )
    orders["tokens wide"] = TokenBatches(Shuffle(40_000, True, 5), lengths, 18_000, "padded", None)
    for name, order in orders.items():
        batches = plan(order, Layout(1, 0), Place(2)).batches()
        yield name, [batch for _, batch in zip(range(10_000), batches, strict=False)]
    yield "token windows", [Budget(limit, True).window_len for limit in (1, 2**14 + 1, 2**40)]
    # A last bit of a weight reaches the mixture's order.
    yield "weights from sizes", [from_sizes([10**10, 7, 5000], heat) for heat in (1, 3.3)]


if __name__ == "__main__":
    print(json.dumps({name: pin(values) for name, values in vectors()}, indent=1))
