"""From a command line to its answer."""

import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import cast

from shardeck._base import checks
from shardeck._base.codec import Place
from shardeck._base.topology import Shard
from shardeck._inspector import corpus, plot, questions, text
from shardeck._inspector.arguments import parser
from shardeck._inspector.epochs import EpochRun
from shardeck._inspector.orders import Flags, batching_from, flag
from shardeck._inspector.printing import for_people
from shardeck._inspector.run import Answer, Run
from shardeck._inspector.shelves import shelves_from
from shardeck._inspector.updates import UpdateRun
from shardeck._plans.base import Batching
from shardeck._plans.scheduled import Scheduled


def _run(args: Namespace, flags: Flags, batching: Batching, saved: Place | None) -> Run:
    layout = None
    if args.world_size is not None:
        shard = Shard(checks.integer("--world-size", args.world_size, 1), 0)
        layout = batching.layout(shard, drop_last=args.drop_last, pad=not args.no_pad)
        batching.check_job(layout, saved, flags)
    if batching.counts_updates and saved is not None:
        for name in ("drop_last", "full_batches", "no_pad", "strided"):
            if flags.get(name):
                raise ValueError(f"{flag(name)} does not apply: this run is counted in updates")
        if layout is None and args.batch_size is not None:
            raise ValueError("--batch-size needs --world-size")
        return UpdateRun(cast(Scheduled, batching), layout, saved)
    if layout is None:
        raise ValueError("steps depend on the number of ranks: pass --world-size")
    return EpochRun(batching, layout._replace(cut="turns") if args.strided else layout, saved)


def _answer(args: Namespace) -> Answer:
    if args.command == "corpus":
        return corpus.answer(args)
    flags = Flags(args)
    batching, saved, data = batching_from(flags)
    run = _run(args, flags, batching, saved)
    if args.command == "plan":
        answer = run.plan(args.epochs)
        if args.plot is not None:
            plot.draw(run, args.epochs, args.plot)
        return answer
    if args.command == "sample":
        return questions.sample(run, args.index, args.epoch, args.epochs)
    reads_corpora = args.command == "document" or args.documents or args.corpus or args.tokenizer
    shelves = shelves_from(args, run.samples, data) if reads_corpora else []
    decode = None if args.tokenizer is None else text.decoder(args.tokenizer)
    if args.command == "step":
        return questions.steps(run, args.step, args.epoch, args.rank, shelves, decode)
    return questions.document(run, args.document, args.epoch, args.epochs, shelves, decode)


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):  # text need not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        answer = _answer(args)
        print(json.dumps(answer) if args.json else for_people(answer), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, TypeError, IndexError, MemoryError, OSError) as error:
        print(f"shardeck: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
