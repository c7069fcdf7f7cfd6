"""What `chunk=` costs a toy classifier, on shards that are sorted by class.

`python -m benches.chunks_loss` takes about a minute on one core.
"""

from collections.abc import Callable
from statistics import mean, stdev
from typing import Any

import torch
from torch.utils.data import TensorDataset

import shardeck

CLASSES, A_CLASS, WIDTH, NOISE = 100, 2000, 64, 2.2
SIZE, A_SHARD, BATCH_SIZE, SEEDS = CLASSES * A_CLASS, 1000, 128, 5
SHARDS = [A_SHARD] * (SIZE // A_SHARD)
ORDERS: dict[str, Callable[[int], Any]] = {
    "the full shuffle": lambda seed: shardeck.DistributedSampler(SIZE, seed=seed),
    "`chunk=16`": lambda seed: shardeck.DistributedSampler(SIZE, seed=seed, chunk=16),
    "`chunk=128`, a whole batch": lambda seed: shardeck.DistributedSampler(
        SIZE, seed=seed, chunk=128
    ),
    "a window of 20 whole shards": lambda seed: shardeck.BlockShuffleSampler(
        SHARDS, open_blocks=20, seed=seed
    ),
}


def points(centres: torch.Tensor, a_class: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.arange(CLASSES).repeat_interleave(a_class)
    return centres[labels] + NOISE * torch.randn(len(labels), WIDTH), labels


def accuracy(sampler: Any, is_sorted: bool, seed: int) -> float:
    torch.manual_seed(seed)
    centres = torch.randn(CLASSES, WIDTH)
    (inputs, labels), (held_out, truth) = points(centres, A_CLASS), points(centres, 200)
    stored = torch.arange(SIZE) if is_sorted else torch.randperm(SIZE)
    data = TensorDataset(inputs[stored], labels[stored])
    loader = shardeck.DataLoader(data, BATCH_SIZE, sampler=sampler)
    layers = torch.nn.Linear(WIDTH, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(loader))
    for batch, targets in loader:
        torch.nn.functional.cross_entropy(model(batch), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
    return 100 * float((model(held_out).argmax(1) == truth).float().mean())


def main() -> None:
    torch.set_num_threads(1)
    print("| order | sorted by class | shuffled when written |\n|---|---|---|")
    for name, make in ORDERS.items():
        runs = (
            [accuracy(make(s), is_sorted, s) for s in range(SEEDS)] for is_sorted in (True, False)
        )
        cells = " | ".join(f"{mean(each):.1f}% ± {stdev(each):.1f}" for each in runs)
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
