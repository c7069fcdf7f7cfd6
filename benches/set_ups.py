"""How soon long set-ups answer Ctrl-C."""

import signal
import time
from collections.abc import Callable, Iterator

import numpy as np

import shardeck
from benches.harness import Row


def longest_wait(make: Callable[[], shardeck.DistributedSampler]) -> float:
    """The longest time, up to the first index, for which a signal's handler could not run."""
    answers = [time.perf_counter()]
    before = signal.signal(signal.SIGALRM, lambda *_: answers.append(time.perf_counter()))
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    try:
        next(iter(make()))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    return float(np.diff([*answers, time.perf_counter()]).max())


def rows() -> Iterator[Row]:
    weights = np.random.default_rng(0).random(5 * 10**7)
    sizes = np.random.default_rng(0).integers(0, 20_000, 10**7)
    for name, make in {
        "5e7 weights": lambda: shardeck.WeightedSampler(weights, 10**6),
        "2e7 distinct draws from them": lambda: shardeck.WeightedSampler(weights, 2 * 10**7, False),
        "1e7 blocks": lambda: shardeck.BlockShuffleSampler(sizes, lanes=16),
    }.items():
        wait = min(longest_wait(make) for _ in range(2))
        yield Row(f"Longest wait for Ctrl-C, {name}", wait * 1e3, 200, "ms", at_most=1)
