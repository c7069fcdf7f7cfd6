"""The command line, and the printing of answers."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from shardeck import _core
from shardeck._base import checks
from shardeck._base.tables import format_cell, format_table
from shardeck._base.topology import Shard
from shardeck._inspector import corpus, numbers
from shardeck._inspector.numbers import whole
from shardeck._inspector.orders import ARRAYS, Flags, batching_from, flag
from shardeck._inspector.questions import Answer, Run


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
    add("--max-rows", type=whole, metavar="N", help="the most samples in a token batch")
    add("--too-long", choices=("raise", "alone"), help="default raise")
    add("--group-by-source", action="store_true", default=None, help="as groups='source'")
    add("--global-batch-size", type=whole, metavar="N", help="samples in a step of one group")

    add = parser.add_argument_group("arrays that a state does not hold, as .npy files").add_argument
    for name, summary in ARRAYS.items():
        add(flag(name), type=Path, metavar="FILE", help=summary)


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the job, which a state does not record").add_argument
    add("-w", "--world-size", type=whole, metavar="W", required=True, help="data-parallel ranks")
    add("-b", "--batch-size", type=whole, metavar="B", help="samples in one rank's batch")
    add("--steps-per-epoch", type=whole, metavar="N", help="of token or grouped batches")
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

    about = corpus.SUMMARY
    files = commands.add_parser("corpus", help=about, description=about, allow_abbrev=False)
    corpus.add_arguments(files)
    return parser


def _run(args: argparse.Namespace) -> Run:
    flags = Flags(args)
    batching, saved = batching_from(flags)
    shard = Shard(checks.integer("--world-size", args.world_size, 1), 0)
    layout = batching.layout(shard, drop_last=args.drop_last, pad=not args.no_pad)
    batching.check_job(layout, saved, flags)
    return Run(batching, layout._replace(cut="turns") if args.strided else layout, saved)


def _answer(args: argparse.Namespace) -> Answer:
    if args.command == "corpus":
        return corpus.answer(args)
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
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, TypeError, IndexError, MemoryError, OSError) as error:
        print(f"shardeck: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
