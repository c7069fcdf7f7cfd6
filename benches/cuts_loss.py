"""What `shuffle="cuts"` costs a tiny model, on a corpus that is sorted by topic.

`python -m benches.cuts_loss` takes a few minutes on one core. The model is that of
examples/pretrain.py. The corpus is lines of Python's library, and then as many bytes of its
manual. Each line is a document, so a sequence holds several, as a real one does: were documents
much longer than a sequence, the two shuffles would hardly differ.
"""

import argparse
import importlib
import random
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, stdev
from typing import Literal

import numpy as np
import torch

import shardeck

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
example = importlib.import_module("pretrain")

SEQ_LEN, BATCH_SIZE, HELD_OUT_EVERY = 256, 8, 20
# name: (whether the documents are shuffled before they are written, the Sequences' shuffle)
WAYS: dict[str, tuple[bool, bool | Literal["cuts"]]] = {
    "the default tape": (False, True),
    '"cuts"': (False, "cuts"),
    '"cuts", shuffled when written': (True, "cuts"),
}


def distinct_lines(texts: Iterable[bytes]) -> list[bytes]:
    """None is longer than the model has positions for."""
    lines = (line.strip()[: example.SEQ_LEN] for text in texts for line in text.splitlines())
    return list(dict.fromkeys(line for line in lines if len(line) > 1))


def code_and_manual() -> tuple[list[bytes], list[bytes]]:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    manual = distinct_lines(page.encode() for page in sorted(set(topics.values())))
    code = distinct_lines(map(Path.read_bytes, modules))
    ends = np.cumsum(list(map(len, code)))
    return code[: np.searchsorted(ends, sum(map(len, manual)))], manual


def written(prefix: Path, lines: Iterable[bytes]) -> shardeck.Corpus:
    return shardeck.Corpus.write(prefix, map(list, lines), "uint8")


def trained(data: shardeck.Sequences, seed: int, updates: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    model: torch.nn.Module = example.GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, updates)
    sampler = shardeck.DistributedSampler(data, seed=seed)
    batches = shardeck.ScheduledBatchSampler(sampler, BATCH_SIZE, [(0, BATCH_SIZE)], updates)
    for batch in shardeck.DataLoader(data, batch_sampler=batches):
        model(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
    return model


@torch.no_grad()
def loss_on(corpus: shardeck.Corpus, model: torch.nn.Module) -> float:
    batches = list(shardeck.DataLoader(shardeck.Sequences(corpus, SEQ_LEN, shuffle=False), 16))
    targets = sum(int((batch["targets"] != -100).sum()) for batch in batches)
    return sum(float(model(batch).sum()) for batch in batches) / targets


def variance_of_share(data: shardeck.Sequences, is_code: list[bool], seed: int) -> float:
    """Of the share of code among a batch's tokens, over the first lap."""
    in_full_batches = len(data) - len(data) % BATCH_SIZE
    shares = [
        sum((stop - start) * is_code[document] for document, start, stop in data.spans(index))
        / (SEQ_LEN + 1)
        for index in islice(shardeck.DistributedSampler(data, seed=seed), in_full_batches)
    ]
    return float(np.reshape(shares, (-1, BATCH_SIZE)).mean(1).var())


def spread(values: list[float]) -> str:
    return f"{mean(values):.4f} ± {stdev(values):.4f}"


def compare(folder: Path, seeds: int, updates: int) -> None:
    code, manual = code_and_manual()
    labelled = [(line, True) for line in code] + [(line, False) for line in manual]
    held_out = written(folder / "held_out", (line for line, _ in labelled[::HELD_OUT_EVERY]))
    del labelled[::HELD_OUT_EVERY]
    tokens = sum(len(line) for line, _ in labelled)
    print(
        f"{len(labelled):,} documents, {tokens:,} tokens, {held_out.num_tokens:,} held out. "
        f"{updates} updates of {BATCH_SIZE} x {SEQ_LEN}. Mean ± deviation over {seeds} seeds.\n\n"
        "| shuffle | held-out loss | above the default, by seed | variance of the share |\n"
        "|---|---|---|---|"
    )
    default: list[float] = []
    for name, (is_shuffled, shuffle) in WAYS.items():
        losses, variances = [], []
        for seed in range(seeds):
            stored = (
                random.Random(seed).sample(labelled, len(labelled)) if is_shuffled else labelled
            )
            corpus = written(folder / "train", (line for line, _ in stored))
            data = shardeck.Sequences(corpus, SEQ_LEN, seed=seed, shuffle=shuffle)
            losses.append(loss_on(held_out, trained(data, seed, updates)))
            variances.append(variance_of_share(data, [is_code for _, is_code in stored], seed))
        default = default or losses
        above = [loss - base for loss, base in zip(losses, default, strict=True)]
        print(f"| {name} | {spread(losses)} | {spread(above)} | {spread(variances)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.cuts_loss", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="two or more")
    parser.add_argument("--updates", type=int, default=250)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), args.seeds, args.updates)


if __name__ == "__main__":
    main()
