"""The command line, and the printing of answers."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from shardeck import _core
from shardeck._base import checks
from shardeck._inspector import numbers
from shardeck._inspector.numbers import whole
from shardeck._inspector.orders import order_from
from shardeck._inspector.questions import Answer, Run
from shardeck._plans.tokens import TokenBatches
from shardeck._plans.passes import Layout, tail_of
from shardeck._base.tables import format_cell, format_table


def _add_order_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the order, from a saved state").add_argument
    add("--state", type=Path, metavar="FILE", help="JSON or a torch checkpoint that holds a state")
    add("--key", help="which state, if the file holds several")

    add = parser.add_argument_group("the order, from flags").add_argument
    add("--size", type=whole, metavar="N", help="a DistributedSampler's samples")
    add("--no-shuffle", action="store_true", default=None, help="as shuffle=False")
    add("--seed", type=whole, help="default 0")
    add("--sources", type=numbers.sizes, metavar="SIZES", help="a mixture: web=1e9,code=5e7")
    add("--weights", type=numbers.weights, help="the mixture's weights: web=3,code=1")
    add("--epoch-size", type=whole, metavar="N", help="draws in an epoch")
    add("--no-replacement", action="store_true", default=None, help="as replacement=False")
    add("--open-blocks", type=whole, metavar="N", help="default 16")
    add("--lanes", type=whole, metavar="N", help="default 1")
    add("--max-tokens", type=whole, metavar="N", help="batch by a token budget")
    add("--cost", choices=("padded", "sum"), help="default padded")

    add = parser.add_argument_group("arrays that a state does not hold, as .npy files").add_argument
    add("--sample-weights", type=Path, metavar="FILE", help="a WeightedSampler's weights")
    add("--block-sizes", type=Path, metavar="FILE", help="a BlockShuffleSampler's block sizes")
    add("--lengths", type=Path, metavar="FILE", help="a TokenBatchSampler's lengths")


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the job, which a state does not record").add_argument
    add("-w", "--world-size", type=whole, metavar="W", required=True, help="data-parallel ranks")
    add("-b", "--batch-size", type=whole, metavar="B", help="samples in one rank's batch")
    add("--steps-per-epoch", type=whole, metavar="N", help="a TokenBatchSampler's")
    add("--drop-last", action="store_true", help="as drop_last=True")
    add("--full-batches", action="store_true", help="as full_batches=True")
    add("--no-pad", action="store_true", help="as pad=False")
    add("--strided", action="store_true", help="torch's DataLoader batched a bare sampler")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shardeck",
        description="Answers questions about a run's data order.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"shardeck {_core.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        question = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        question.add_argument("--json", action="store_true", help="print JSON instead of tables")
        _add_job_flags(question)
        _add_order_flags(question)
        return question

    epochs_help = "the first N epochs; by default 1, or up to the state's"
    plan = command("plan", "summarise a run: steps, padding, a mixture's laps")
    plan.add_argument("--epochs", type=whole, metavar="N", help=epochs_help)

    step = command("step", "list the samples in a step")
    step.add_argument("step", type=whole, help="counted from 0, across epochs")
    step.add_argument("--epoch", type=whole, help="count the step from this epoch's start")
    step.add_argument("--rank", type=whole, help="list one rank's batch only")

    sample = command("sample", "list the steps that see a sample")
    sample.add_argument("index", type=whole, help="the sample's index in the dataset")
    span = sample.add_mutually_exclusive_group()
    span.add_argument("--epoch", type=whole, help="search this epoch only")
    span.add_argument("--epochs", type=whole, metavar="N", help=epochs_help)
    return parser


def _run(args: argparse.Namespace) -> Run:
    order, saved = order_from(args)
    replicas = checks.integer("--world-size", args.world_size, 1)
    tail = tail_of(drop_last=args.drop_last, pad=not args.no_pad, full_batches=args.full_batches)
    if isinstance(order, TokenBatches):
        if args.batch_size is not None or args.full_batches or args.strided:
            raise ValueError(
                "--batch-size, --full-batches and --strided do not apply to token batches"
            )
        if args.no_pad and order.steps_per_epoch is not None:
            raise ValueError("--no-pad gives each sample once, so --steps-per-epoch cannot apply")
        if saved and saved.bookmark:
            _check_epoch_end(saved.bookmark.end, order.steps_per_epoch, replicas)
        return Run(order, Layout(replicas, 0, 1, tail), saved)
    if args.batch_size is None:
        raise ValueError("steps depend on the batch size: pass --batch-size")
    batch_size = checks.integer("--batch-size", args.batch_size, 1)
    by_turns = order.by_turns or args.strided
    return Run(order, Layout(replicas, 0, batch_size, tail, "turns" if by_turns else "runs"), saved)


def _check_epoch_end(saved: int, steps_per_epoch: int | None, replicas: int) -> None:
    if not saved and steps_per_epoch is not None:
        raise ValueError("this run did not fix the length of its epochs: omit --steps-per-epoch")
    if saved != (steps_per_epoch or 0) * replicas:
        raise ValueError(
            f"this run fixed its epochs at {saved:,} batches: pass --steps-per-epoch and "
            "--world-size with that product"
        )


def _answer(args: argparse.Namespace) -> Answer:
    run = _run(args)
    if args.command == "plan":
        return run.plan(args.epochs)
    if args.command == "step":
        return run.step(args.step, args.epoch, args.rank)
    return run.sample(args.index, args.epoch, args.epochs)


def _for_people(answer: Answer) -> str:
    facts = {name: value for name, value in answer.items() if not isinstance(value, list)}
    width = max(map(len, facts))
    lines = [
        f"{name.replace('_', ' '):{width}}  {format_cell(value)}" for name, value in facts.items()
    ]
    for rows in (value for value in answer.values() if isinstance(value, list)):
        header = [name.replace("_", " ") for name in rows[0]] if rows else []
        lines += [
            "",
            format_table(header, [list(row.values()) for row in rows]) if rows else "none",
        ]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        answer = _answer(args)
        print(json.dumps(answer) if args.json else _for_people(answer), flush=True)
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        print(f"shardeck: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0
