"""`python -m benches [group ...]` prints a Markdown table. It needs Linux."""

import argparse
import gc
import importlib
import importlib.metadata
import platform
from pathlib import Path

import torch

import shardeck
from benches import chart
from benches.harness import cores

GROUPS = (
    "shuffle",
    "loading",
    "runs",
    "mixtures",
    "orders",
    "tokens",
    "set_ups",
    "corpus",
    "balance",
    "peers",
    "packing",
    "stages",
    "recipes",
    "storage",
    "records",
    "evaluation",
)
PEERS = (
    "megatron-core",
    "torch",
    "numpy",
    "torchdata",
    "transformers",
    "datasets",
    "grain",
    "trl",
    "boto3",
    "litdata",
    "ai2-olmo-core",
    "zephon",
)


def versions() -> str:
    """Of the peers that are installed, since a single group needs only some."""
    found = (each for name in PEERS for each in importlib.metadata.distributions(name=name))
    return ", ".join(f"{each.name} {each.version}" for each in found)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--chart", type=Path, help="draw the headline figures to this image")
    parser.add_argument("--targets", action="store_true", help="say which targets are met")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"unknown group {min(unknown)!r}")
    torch.set_num_threads(1)
    print(f"{shardeck.backend()}, Python {platform.python_version()}, {versions()}\n")
    header = ["measure", "shardeck", "peer", "ratio", "target"][: 5 if args.targets else 4]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    rows = []
    for group in args.groups or GROUPS:
        module = importlib.import_module(f"benches.{group}")
        gc.collect()
        with cores(1):
            for row in module.rows():
                cells = (*row.cells, row.verdict)[: len(header)]
                print(f"| {' | '.join(cells)} |", flush=True)
                rows.append(row)
    if args.chart:
        chart.draw(rows, args.chart)


main()
