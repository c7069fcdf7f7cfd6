"""`python -m benches [group ...]` prints a Markdown table. It needs Linux."""

import argparse
import gc
import importlib
import platform
from pathlib import Path

import torch

import shardeck
from benches import chart
from benches.harness import cores, figure

GROUPS = ("shuffle", "loading", "orders", "tokens")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--chart", type=Path, help="draw the headline figures to this image")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"unknown group {min(unknown)!r}")
    torch.set_num_threads(1)
    print(f"{shardeck.backend()}, Python {platform.python_version()}, torch {torch.__version__}\n")
    print("| measure | shardeck | peer | ratio | target |\n|---|---|---|---|---|")
    rows = []
    for group in args.groups or GROUPS:
        module = importlib.import_module(f"benches.{group}")
        gc.collect()
        with cores(1):
            for row in module.rows():
                ours, peer = (f"{figure(value)} {row.unit}" for value in (row.ours, row.peer))
                cells = (row.measure, ours, f"{row.peer_name}: {peer}", row.ratio, row.verdict)
                print(f"| {' | '.join(cells)} |", flush=True)
                rows.append(row)
    if args.chart:
        chart.draw(rows, args.chart)


main()
