"""Two real processes read a huge dataset, a small one, tokens and records, and check what they get.

python examples/demo.py
"""

import io
import os
import tarfile
import tempfile
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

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


def write_files() -> None:
    """Python's manual as a corpus of bytes, and the digits as four tar shards."""
    paragraphs = dict.fromkeys(text for page in topics.values() for text in page.split("\n\n"))
    shardeck.Corpus.write("manual", (list(text.encode()) for text in paragraphs), "uint8")
    images = load_digits().data.astype("uint8")
    for first in range(0, len(images), 450):
        with tarfile.open(f"digits-{first // 450}.tar", "w") as shard:
            for number, image in enumerate(images[first : first + 450], first):
                member = tarfile.TarInfo(f"{number:04}.pixels")
                member.size = image.nbytes
                shard.addfile(member, io.BytesIO(image))


def tokens() -> None:
    data = shardeck.Sequences(shardeck.Corpus("manual"), 512)

    def loader(batch_size: int, balance: bool = False, **ranks: int) -> shardeck.DataLoader:
        sampler = shardeck.DistributedSampler(data, **ranks)
        batches = shardeck.ScheduledBatchSampler(sampler, batch_size, 16, 21, balance=balance)
        return shardeck.DataLoader(data, batch_sampler=batches)

    rows, attention = [], []
    for run in (loader(1), loader(1, balance=True)):
        batches = list(islice(run, 20 * 8))
        own = torch.cat([batch["input_ids"] for batch in batches]).view(20, 8, 512)
        updates = torch.cat(from_all_ranks(own).chunk(RANKS), 1)
        rows.append([sorted(update) for update in updates.tolist()])
        # A token attends to those before it in its document, and a step waits for every rank.
        costs = torch.stack([batch["position_ids"].sum() for batch in batches])
        attention.append(int(from_all_ranks(costs[None]).amax(0).sum()))
    check(rows[0] == rows[1], "20 updates hold the same sequences with and without balanced steps")
    gain = attention[0] / attention[1]
    check(gain > 1, f"without balancing, the steps wait for {gain:.2f} times as much attention")

    alone = loader(16, num_replicas=1)
    alone.load_state_dict(run.state_dict())
    last = from_all_ranks(torch.cat([batch["input_ids"] for batch in run])).tolist()
    (resumed,) = (batch["input_ids"].tolist() for batch in alone)
    check(sorted(resumed) == sorted(last), "one rank resumes with the next update of the two")


def records() -> None:
    shards = shardeck.Records("digits-{0..3}.tar")
    data = shards.map(lambda record: torch.tensor(list(record["pixels"])))
    loader = shardeck.DataLoader(data, 32, shuffle=True)
    batches = list(loader)
    images = torch.tensor(load_digits().data).long()
    places = [int((images == image).all(1).nonzero()[0]) for image in batches[0]]
    check(len({place // 450 for place in places}) == 4, "one batch has records of all four shards")
    whole = shardeck.gather(torch.cat(batches), loader)
    check(torch.equal(whole, images), "the ranks together read each of the 1,797 records")


def run_rank(rank: int, folder: str) -> None:
    os.chdir(folder)
    dist.init_process_group(
        "gloo", Path(folder, "store").as_uri(), timedelta(seconds=120), RANKS, rank
    )
    if rank == 0:
        write_files()
    dist.barrier()
    for part in (ten_billion_samples, handwritten_digits, tokens, records):
        if rank == 0:
            print(part.__name__.replace("_", " ").capitalize(), flush=True)
        part()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    print(f"shardeck {shardeck.__version__}, {shardeck.backend()} back end, {RANKS} processes")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder,), RANKS)
