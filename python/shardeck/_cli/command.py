"""The command line: its flags, numbers as people type them, and its exit status."""

import io
import json
import os
import re
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from shardeck import _core
from shardeck._base import numerals, printable, show
from shardeck._cli import corpus, index, questions, recipes
from shardeck._cli.orders import ARRAYS, SOURCE_ARRAYS, flag
from shardeck._cli.output import for_people, say, show_warnings_plainly
from shardeck._formats import FORMATS


def number(text: str) -> float:
    if (found := numerals.number(text)) is None or abs(found) > sys.float_info.max:
        raise ArgumentTypeError(f"{show(text)} is not a number such as 1e10 or 10_000_000")
    return float(found)


def whole(text: str) -> int:
    if (found := numerals.whole(text)) is None:
        number(text)
        raise ArgumentTypeError(f"{show(text)} is not a whole number")
    return found


def _values_and_names(text: str) -> tuple[list[str], list[str] | None]:
    """`3,1` or `web=3,code=1`."""
    items = [item.strip().rpartition("=") for item in text.split(",")]
    values = [value for _, _, value in items]
    if any(re.fullmatch(r"0\d\d", value) for value in values[1:]):
        raise ArgumentTypeError(f"commas separate the items in {show(text)}: write 10_000")
    names = [name.strip() for name, equals, _ in items if equals]
    if names and len(set(names)) != len(items):
        raise ArgumentTypeError(f"give every item in {show(text)} its own name, or none a name")
    return values, names or None


def sizes(text: str) -> tuple[list[int], list[str] | None]:
    values, names = _values_and_names(text)
    return list(map(whole, values)), names


def weights(text: str) -> list[float] | dict[str, float]:
    values, names = _values_and_names(text)
    numbers = list(map(number, values))
    return dict(zip(names, numbers, strict=True)) if names else numbers


def one_or_several(text: str) -> int | range:
    """`14`, or `14-16`, which includes 16."""
    ends = re.fullmatch(r"(.*[\d.]) *(?:[-\u2013]|\.\.) *(\d.*)", text.strip())
    if ends is None:
        return whole(text)
    first, last = map(whole, ends.groups())
    if not 0 <= first <= last:
        raise ArgumentTypeError(f"{show(text)} must run upwards from 0 or more, as in 14-16")
    return range(first, last + 1)


def in_source(text: str) -> tuple[str | None, int]:
    """`5`, or `code:5`."""
    name, colon, number = text.rpartition(":")
    return name.strip() if colon else None, whole(number.strip())


def one_of(text: str) -> tuple[int, int]:
    """`3/32`."""
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found or int(found[1]) > int(found[2]) or not int(found[2]):
        raise ArgumentTypeError(f"{show(text)} is not a part such as 3/32")
    return int(found[1]), int(found[2])


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # It quotes arguments as they are, and a shell's glob may have supplied those.
        super().error(printable(message))


def _add_run_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    add = parser.add_argument_group("the job, optional for a run counted in updates").add_argument
    add("-w", "--world-size", type=whole, metavar="W", help="data-parallel ranks")
    add("-b", "--batch-size", type=whole, metavar="B", help="samples in one rank's batch")
    add("--steps-per-epoch", type=whole, metavar="N", help="of token or grouped batches")
    add("--drop-last", action="store_true", help="as drop_last=True")
    add("--full-batches", action="store_true", help="as full_batches=True")
    add("--no-pad", action="store_true", help="as pad=False")
    add("--strided", action="store_true", help="torch's DataLoader batched a bare sampler")

    add = parser.add_argument_group("the order, from a saved state").add_argument
    add("--state", type=Path, metavar="PATH", help="JSON, or a checkpoint's file or folder")
    add("--key", help="which state, if there are several")

    add = parser.add_argument_group("the order, from flags").add_argument
    add("--size", type=whole, metavar="N", help="a DistributedSampler's samples")
    add("--no-shuffle", action="store_true", default=None, help="as shuffle=False")
    add("--chunk", type=whole, metavar="N", help="as chunk=N")
    add("--seed", type=whole, help="default 0")
    add("--sources", type=sizes, metavar="SIZES", help="a mixture: web=1e9,code=5e7")
    add("--weights", type=weights, help="the mixture's weights: web=3,code=1")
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


def _add_balance_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("balanced steps, which a state does not record")
    add = group.add_mutually_exclusive_group().add_argument
    add("--balance", action=BooleanOptionalAction, help="as balance=True; it needs the corpora")
    add("--costs", metavar="FILE", help="the array that was given as balance, as a .npy file")


def _add_corpus_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the corpora, which a state only fingerprints").add_argument
    add("--recipe", metavar="FILE", help="the run's recipe, which names them all")
    add("--corpora", action="append", metavar="FOLDER", help="search it for all of them")
    add("--corpus", action="append", metavar="[NAME=]PATH", help="once for each: web='web/*'")
    add("--format", choices=FORMATS, help="by default it is detected")
    add("--dtype", action="append", metavar="[NAME=]TYPE", help="of files with no header: uint16")
    add("--tokenizer", metavar="NAME", help="show text: bytes, a tokenizer.json or a Hub model")


def _parser() -> ArgumentParser:
    about = "Answers questions about a run's data order."
    top = _Parser(prog="shardeck", description=about, allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"shardeck {_core.__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    plan = command("plan", "summarise a recipe or a run: steps, padding, a mixture's laps")
    step = command("step", "list the samples in a step, or in an update of a scheduled run")
    sample = command("sample", "list the steps that see a sample")
    document = command("document", "list the steps that read a document")
    for question in (plan, step, sample, document):
        _add_run_flags(question)

    epochs_help = "the first N epochs; by default 1, or up to the state's"
    plan.add_argument("recipe", nargs="?", metavar="RECIPE", help="a recipe's YAML file")
    plan.add_argument("--scale", type=number, help="plan a proxy run of the recipe: 0.01")
    plan.add_argument("--epochs", type=whole, metavar="N", help=epochs_help)
    plan.add_argument("--plot", type=Path, metavar="FILE", help="draw the run, as .png or .svg")

    step.add_argument("step", type=one_or_several, help="counted from 0: 14, or 14-16")
    step.add_argument("--epoch", type=whole, help="count the step from this epoch's start")
    step.add_argument("--rank", type=whole, help="list one rank's batch only")
    step.add_argument("--documents", action="store_true", help="list each sequence's documents")

    sample.add_argument("index", type=in_source, help="in the dataset, or a source: code:5")
    document.add_argument("document", type=in_source, help="as web:123, or web/0.bin:45")
    for question in (step, sample, document):
        _add_balance_flags(question)
        _add_corpus_flags(question)
    for search in (sample, document):
        span = search.add_mutually_exclusive_group()
        span.add_argument("--epoch", type=whole, help="search this epoch only")
        span.add_argument("--epochs", type=whole, metavar="N", help=epochs_help)

    state = command("state", "print the state that a checkpoint holds, as JSON")
    state.add_argument("path", type=Path, metavar="PATH", help="a checkpoint's file or folder")
    state.add_argument("--key", help="which state, if there are several")
    state.set_defaults(json=True)

    add = command("corpus", "describe token files, check them, or save their manifest").add_argument
    add("paths", nargs="+", metavar="PATH", help="a file, a prefix, a folder, a glob or a manifest")
    add("--check", action="store_true", help="read every offset, token and loss mask")
    add("--save", metavar="FILE", help="write a manifest, such as web.corpus")
    add("--no-mmap", action="store_true", help="read by ranges, which suits a network mount")
    add("--seq-len", type=int, metavar="L", help="show what each packing would cut and pad")
    add("--loss-masks", nargs="+", metavar="PATH", help="a mask for each token file, in order")
    add("--format", choices=FORMATS, help="by default it is detected")
    add("--dtype", help="the token type of files with no header, such as uint16")
    add("--eos", type=int, help="the token that ends each document, for the manifest")
    add("--bos", type=int, help="the token that starts each document, likewise")
    add("--json", action="store_true", help="print JSON instead of a table")

    add = command(
        "index", "find the records of tar shards, or the documents of bare tokens"
    ).add_argument
    add("paths", nargs="+", metavar="PATH", help="a file, a folder, a glob or a URL")
    add("--save", required=True, metavar="FILE", help="the manifest: laion.records, dolma.corpus")
    add("--part", type=one_of, metavar="K/N", help="scan one machine's share: 3/32")
    add("--format", choices=FORMATS, help="of bare tokens; by default it is detected")
    add("--dtype", help="the type of bare tokens, such as uint32")
    add("--eos", type=int, help="the token that ends each document, where no .csv.gz lists them")
    add("--loss-masks", nargs="+", metavar="PATH", help="a mask for each token file, in order")
    add("--json", action="store_true", help="print JSON instead of a table")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):  # text need not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            show_warnings_plainly()
            answerers = {"corpus": corpus, "index": index}
            if args.command == "plan" and args.recipe is not None:
                answerers["plan"] = recipes
            answer = answerers.get(args.command, questions).answer(args)
        print(json.dumps(answer) if args.json else for_people(answer), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, TypeError, IndexError, MemoryError, OSError) as error:
        say("error", error)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
