"""The command line."""

import argparse
from pathlib import Path
from typing import NoReturn

from shardeck import _core
from shardeck._base import printable
from shardeck._cli import corpus, numbers
from shardeck._cli.numbers import whole
from shardeck._cli.orders import ARRAYS, SOURCE_ARRAYS, flag
from shardeck._formats import FORMATS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # It quotes arguments as they are, and a shell's glob may have supplied those.
        super().error(printable(message))


def _add_order_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the order, from a saved state").add_argument
    add("--state", type=Path, metavar="PATH", help="JSON, or a checkpoint's file or folder")
    add("--key", help="which state, if there are several")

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
        shape = "[NAME=]FILE" if name in SOURCE_ARRAYS else "FILE"
        add(flag(name), action="append", metavar=shape, help=summary)


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the job, optional for a run counted in updates").add_argument
    add("-w", "--world-size", type=whole, metavar="W", help="data-parallel ranks")
    add("-b", "--batch-size", type=whole, metavar="B", help="samples in one rank's batch")
    add("--steps-per-epoch", type=whole, metavar="N", help="of token or grouped batches")
    add("--drop-last", action="store_true", help="as drop_last=True")
    add("--full-batches", action="store_true", help="as full_batches=True")
    add("--no-pad", action="store_true", help="as pad=False")
    add("--strided", action="store_true", help="torch's DataLoader batched a bare sampler")


def _add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the corpora, which a state only fingerprints").add_argument
    add("--corpora", action="append", metavar="FOLDER", help="search it for all of them")
    add("--corpus", action="append", metavar="[NAME=]PATH", help="once for each: web='web/*'")
    add("--format", choices=FORMATS, help="by default it is detected")
    add("--dtype", action="append", metavar="[NAME=]TYPE", help="of files with no header: uint16")
    add("--tokenizer", metavar="NAME", help="show text: bytes, a tokenizer.json or a Hub model")


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="shardeck",
        description="Answers questions about a run's data order.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"shardeck {_core.__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        question = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        question.add_argument("--json", action="store_true", help="print JSON instead of tables")
        _add_job_flags(question)
        _add_order_flags(question)
        return question

    epochs_help = "the first N epochs; by default 1, or up to the state's"
    plan = command("plan", "summarise a run: steps, padding, a mixture's laps")
    plan.add_argument("--epochs", type=whole, metavar="N", help=epochs_help)
    plan.add_argument("--plot", type=Path, metavar="FILE", help="draw the run, as .png or .svg")

    step = command("step", "list the samples in a step, or in an update of a scheduled run")
    step.add_argument("step", type=numbers.one_or_several, help="counted from 0: 14, or 14-16")
    step.add_argument("--epoch", type=whole, help="count the step from this epoch's start")
    step.add_argument("--rank", type=whole, help="list one rank's batch only")
    step.add_argument("--documents", action="store_true", help="list each sequence's documents")
    _add_corpus_flags(step)

    sample = command("sample", "list the steps that see a sample")
    sample.add_argument("index", type=numbers.in_source, help="in the dataset, or a source: code:5")
    document = command("document", "list the steps that read a document")
    document.add_argument("document", type=numbers.in_source, help="as web:123, or web/0.bin:45")
    _add_corpus_flags(document)
    for search in (sample, document):
        span = search.add_mutually_exclusive_group()
        span.add_argument("--epoch", type=whole, help="search this epoch only")
        span.add_argument("--epochs", type=whole, metavar="N", help=epochs_help)

    about = "print the state that a checkpoint holds, as JSON"
    state = commands.add_parser("state", help=about, description=about, allow_abbrev=False)
    state.add_argument("path", type=Path, metavar="PATH", help="a checkpoint's file or folder")
    state.add_argument("--key", help="which state, if there are several")
    state.set_defaults(json=True)

    about = corpus.SUMMARY
    files = commands.add_parser("corpus", help=about, description=about, allow_abbrev=False)
    corpus.add_arguments(files)
    return top
