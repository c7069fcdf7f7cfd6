"""Balanced steps: the gain in a model of a large job, the gain on two real ranks, and the cost."""

import gc
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

import shardeck
from benches.harness import ALL_CORES, Row, cores, drain, on_two_ranks, seconds
from tests.support.corpora import sparse

#: Each source's share of the tokens, its documents, and the mu of their log-normal lengths.
SOURCES = {"web": (0.6, 10**7, 6), "long": (0.4, 10**5, 10)}
STEPS = 4
LARGE_WIDTH, SMALL_WIDTH = 4096, 32
REAL_LENGTH, REAL_UPDATES = 8192, 40
PLAIN = "plain steps"


def write(folder: Path) -> None:
    random = np.random.default_rng(0)
    for name, (_, documents, mu) in SOURCES.items():
        sparse(folder / name, random.lognormal(mu, 1, documents).astype(np.int64) + 1)


def sources_in(folder: Path, seq_len: int, copies: int = 0) -> dict[str, Any]:
    sources = {}
    for name in SOURCES:
        paths = [folder / f"{name}-{copy:03}" for copy in range(copies)] or folder / name
        sources[name] = shardeck.Sequences(shardeck.Corpus(paths), seq_len)
    return sources


def loader(sources: dict[str, Any], ranks: int, rank: int, balance: bool) -> Any:
    weights = [share for share, _, _ in SOURCES.values()]
    mix = shardeck.MixtureSampler(sources, weights, num_replicas=ranks, rank=rank)
    batches = shardeck.ScheduledBatchSampler(mix, 1, ranks * STEPS, 10**4, balance=balance)
    return shardeck.DataLoader(mix.concat(), batch_sampler=batches)


def pieces(batch: dict[str, torch.Tensor]) -> np.ndarray:
    positions = batch["position_ids"][0].numpy()
    return np.diff(np.flatnonzero(positions == 0), append=len(positions))


def modelled(folder: Path, seq_len: int, ranks: int, updates: int, width: int) -> np.ndarray:
    """Each row's time, by whether it was balanced, and by rank, update and step.

    A layer takes 24 x width**2 operations a token, and 2 x width x length**2 for a document.
    """
    sources = sources_in(folder, seq_len)
    times = [
        12 * width * seq_len + (pieces(batch) ** 2).sum()
        for balance in (False, True)
        for rank in range(ranks)
        for batch in islice(loader(sources, ranks, rank, balance), updates * STEPS)
    ]
    return np.reshape(times, (2, ranks, updates, STEPS))


def gains(folder: Path) -> Iterator[Row]:
    for seq_len, target in ((2**12, None), (2**15, 1.22), (2**17, 1.8)):
        times, size = modelled(folder, seq_len, 64, 100, LARGE_WIDTH), f"L = {seq_len >> 10}K"
        for waits, (plain, balanced) in {
            "at each step": times.max(1).sum((1, 2)),
            "once an update": times.sum(3).max(1).sum(1),
        }.items():
            measure = f"Modelled time on 64 ranks that wait {waits}, {size}"
            row = Row(measure, balanced / plain, 1, "s/s", PLAIN, is_modelled=True)
            if waits == "at each step" and target:
                row = row._replace(faster=target, headline=f"Balanced steps\n64 ranks, {size}")
            yield row


def cost(sources: dict[str, Any], size: str) -> Row:
    runs = [iter(loader(sources, ranks, 5, True).batch_sampler) for ranks in (16_384, 64)]
    times = seconds(*(partial(lambda run: drain(islice(run, 20 * STEPS)), run) for run in runs))
    measure = f"A rank's time to balance an update, W = 16,384, {size}"
    return Row(measure, *(each / 20 * 1e3 for each in times), "ms", "W = 64")


def costs(folder: Path) -> Iterator[Row]:
    """Over hard links. The larger corpus has 20 GB of indexes, which is too much to map."""
    for name, copy, suffix in product(SOURCES, range(100), (".bin", ".idx")):
        os.link(folder / f"{name}{suffix}", folder / f"{name}-{copy:03}{suffix}")
    for seq_len, copies in ((2**12, 100), (2**17, 10), (2**17, 100)):
        gc.collect()  # Earlier maps would count against the budget.
        size = f"L = {seq_len >> 10}K, 1e{11 if copies == 10 else 12} tokens"
        yield (row := cost(sources_in(folder, seq_len, copies), size))
        yield Row("The same, beside its limit", row.ours, 20, "ms", at_most=1)


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        linear, width = torch.nn.Linear, SMALL_WIDTH
        self.embed, self.project = torch.nn.Embedding(256, width), linear(width, 3 * width)
        self.rest = torch.nn.Sequential(
            linear(width, width),
            linear(width, 4 * width),
            torch.nn.GELU(),
            linear(4 * width, width),
        )

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        documents = self.project(self.embed(batch["input_ids"][None])).split(list(pieces(batch)), 2)
        attend = partial(functional.scaled_dot_product_attention, is_causal=True)
        attended = torch.cat([attend(*each.chunk(3, 3)) for each in documents], 2)
        return self.rest(attended).square().sum()


def train(folder: Path, rank: int) -> list[float]:
    """The seconds of a plain run and of a balanced one, which take turns. Each step syncs."""
    os.sched_setaffinity(0, [ALL_CORES[rank]])
    torch.set_num_threads(1)
    model = torch.nn.parallel.DistributedDataParallel(Layer())
    runs = [iter(loader(sources_in(folder, REAL_LENGTH), 2, rank, each)) for each in (False, True)]
    times = [0.0, 0.0]
    for _ in range(REAL_UPDATES):
        for at, run in enumerate(runs):
            started = time.perf_counter()
            for batch in islice(run, STEPS):
                model(batch).backward()
            times[at] += time.perf_counter() - started
    return times


def real(folder: Path) -> Iterator[Row]:
    with cores(2):
        report = on_two_ranks(__name__, folder)[0].split()
    plain, balanced = (float(each) / REAL_UPDATES * 1e3 for each in report)
    yield Row("An update of a small model on two CPU ranks, L = 8K", balanced, plain, "ms", PLAIN)
    times = modelled(folder, REAL_LENGTH, 2, REAL_UPDATES, SMALL_WIDTH)
    plain, balanced = times.max(1).sum((1, 2))
    yield Row("Modelled time of that", balanced / plain, 1, "s/s", PLAIN, is_modelled=True)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for part in (gains, real, costs):
            yield from part(Path(folder))


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=300), 2, rank)
    print(*train(folder, rank))
    dist.barrier()
    dist.destroy_process_group()
