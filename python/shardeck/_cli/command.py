"""From a command line to its answer."""

import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence

from shardeck._base import Position, Shard, checks
from shardeck._cli import corpus, files, messages, plot, questions, text
from shardeck._cli.arguments import parser
from shardeck._cli.epochs import EpochRun
from shardeck._cli.orders import Flags, batching_from
from shardeck._cli.printing import for_people
from shardeck._cli.run import Answer, Run
from shardeck._cli.run_corpora import RunCorpus, corpora_from
from shardeck._cli.updates import UpdateRun
from shardeck._plans import Batching, Scheduled
from shardeck._state import codec

#: The kinds of state whose steps are not counted across epochs.
_RUNS: dict[str, Callable[..., Run]] = {Scheduled.kind: UpdateRun}


def _run(args: Namespace, flags: Flags, batching: Batching, saved: Position | None) -> Run:
    layout = None
    if args.world_size is not None:
        shard = Shard(checks.integer("--world-size", args.world_size, 1), 0)
        layout = batching.layout(shard, drop_last=args.drop_last, pad=not args.no_pad)
        batching.check_job(layout, saved, flags)
    return _RUNS.get(batching.describe()["kind"], EpochRun)(batching, layout, saved, flags)


def _answer(args: Namespace) -> Answer:
    if args.command == "corpus":
        return corpus.answer(args)
    if args.command == "state":
        codec.read(state := files.read_state(args.path, args.key))
        return state
    flags = Flags(args)
    batching, saved, data = batching_from(flags)
    run = _run(args, flags, batching, saved)
    if args.command == "plan":
        answer = run.plan(args.epochs, data)
        if args.plot is not None:
            plot.draw(run, args.epochs, args.plot)
        return answer
    if args.command == "sample":
        return questions.sample(run, args.index, args.epoch, args.epochs)
    corpora, missing = list[RunCorpus](), dict[str, str]()
    if args.command == "document" or any(
        (args.documents, args.corpus, args.corpora, args.tokenizer)
    ):
        corpora, missing = corpora_from(args, run.order, data)
    decode = None if args.tokenizer is None else text.decoder(args.tokenizer)
    if args.command == "step":
        answer = questions.steps(run, args.step, args.epoch, args.rank, corpora, decode)
    else:
        answer = questions.document(run, args.document, args.epoch, args.epochs, corpora, decode)
    return answer | missing


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):  # text need not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        with messages.plain_warnings():
            answer = _answer(args)
        print(json.dumps(answer) if args.json else for_people(answer), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, TypeError, IndexError, MemoryError, OSError) as error:
        messages.say("error", error)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
