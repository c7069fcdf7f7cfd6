"""Two real processes read a huge virtual dataset, then a small real one, and check what they get.

python examples/demo.py
"""

import tempfile
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import shardeck

RANKS = 2


def check(holds: bool, claim: str) -> None:
    if not holds:
        raise AssertionError(f"not true: {claim}")
    if dist.get_rank() == 0:
        print(f"  ok  {claim}", flush=True)


def from_all_ranks(rows: torch.Tensor) -> torch.Tensor:
    parts = [torch.empty_like(rows) for _ in range(RANKS)]
    dist.all_gather(parts, rows)
    return torch.cat(parts)


def ten_billion_samples() -> None:
    dataset = range(10**10)
    sampler = shardeck.DistributedSampler(dataset)
    started = time.perf_counter()
    batches = iter(DataLoader(dataset, batch_size=1000, sampler=sampler))
    first = next(batches)
    milliseconds = (time.perf_counter() - started) * 1e3
    check(
        len(sampler) == 5 * 10**9, f"each rank has 5e9 samples (first batch: {milliseconds:.0f} ms)"
    )

    seen = from_all_ranks(torch.cat([first, *islice(batches, 99)]))
    check(len(seen.unique()) == 200_000, "the ranks' first 200,000 samples are all different")
    tenths = torch.bincount(seen // 10**9)
    check(bool((abs(tenths - 20_000) < 1000).all()), "they are spread over the whole dataset")

    alone = shardeck.DistributedSampler(dataset, num_replicas=1)
    alone.load_state_dict(sampler.state_dict())
    following = set(from_all_ranks(next(batches)).tolist())
    check(set(islice(alone, 2000)) == following, "state from two ranks continues exactly on one")


def handwritten_digits() -> None:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    dataset, orders = TensorDataset(images, labels, torch.arange(len(labels))), []
    sampler = shardeck.DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        shardeck.verify(sampler)
        rows, _, order = map(torch.cat, zip(*loader, strict=True))
        orders.append(order)
        seen = from_all_ranks(order)
        check(
            len(seen.unique()) == len(seen) - 1 == 1797,
            f"epoch {epoch} sees all 1,797 digits, plus 1 repeat",
        )
    check(not torch.equal(*orders), "the two epochs have different orders")
    check(
        torch.equal(shardeck.gather(rows, loader), images),
        "gather returns each digit once, in dataset order",
    )


def run_rank(rank: int, meeting_place: str) -> None:
    dist.init_process_group("gloo", meeting_place, timedelta(seconds=120), RANKS, rank)
    for part in (ten_billion_samples, handwritten_digits):
        if rank == 0:
            print(part.__name__.replace("_", " ").capitalize(), flush=True)
        part()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    print(f"shardeck {shardeck.__version__}, {shardeck.backend()} back end, {RANKS} processes")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder, "store").as_uri(),), RANKS)
