"""`shardeck corpus`: what a corpus holds, and whether its files are sound."""

import argparse
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from shardeck._cli import messages
from shardeck._corpus.contents import Contents
from shardeck._corpus.files import FORMATS
from shardeck._corpus.names import token_file
from shardeck._corpus.opening import open_files
from shardeck._corpus.parts import Part

SUMMARY = "describe token files, or check them"
_SAMPLED_DOCUMENTS = 20_000
_LISTED_FILES = 40
_DOCUMENTS_AT_ONCE = 1 << 20
_TOKENS_AT_ONCE = 1 << 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a file, a Megatron prefix, a folder or a glob")
    add("--check", action="store_true", help="read every offset and every token")
    add("--format", choices=FORMATS, help="by default it is detected")
    add("--dtype", help="the token type of files with no header, such as uint16")
    add("--json", action="store_true", help="print JSON instead of a table")


def answer(args: argparse.Namespace) -> dict[str, Any]:
    contents, doubts = open_files(args.paths, args.format, args.dtype, sample_every_file=args.check)
    for doubt in doubts:
        messages.say("warning", doubt)
    facts = _facts(contents)
    if args.check:
        with closing(_Bar(contents.core.documents + contents.core.tokens)) as bar:
            lengths, highest = _all_lengths(contents, bar), _highest_token(contents, bar)
        verdict = "readable, but see the warnings" if doubts else "passed"
        facts |= _summary(lengths, contents) | {"highest_token": highest, "check": verdict}
    else:
        facts |= _summary(_sampled_lengths(contents), contents)
    files = [_file(part) for part in contents.parts]
    if args.json:
        return facts | {"file_list": files, "warnings": doubts}
    if len(files) > _LISTED_FILES:
        half = _LISTED_FILES // 2
        files = files[:half] + files[-half:]
        facts["listed"] = f"the first and the last {half} files; --json lists them all"
    return facts | ({"warnings": len(doubts)} if doubts else {}) | {"file_list": files}


def _file(part: Part) -> dict[str, Any]:
    return {
        "file": token_file(part.label).removeprefix(os.path.join(os.getcwd(), "")),
        "format": part.format,
        "token_type": part.tokens.dtype.name,
        "tokens": part.tokens.size,
    }


def _facts(contents: Contents) -> dict[str, Any]:
    facts = {
        "format": ", ".join(sorted({part.format for part in contents.parts})),
        "token_type": contents.dtype.name,
        "files": len(contents.parts),
        "documents": contents.core.documents,
        "tokens": contents.core.tokens,
        "fingerprint": contents.fingerprint,
    }
    if not contents.indexed:
        facts["document_index"] = "none, so each file counts as one document"
    if masks := sum(part.loss is not None for part in contents.parts):
        facts["loss_masks"] = masks
    return facts


def _sampled_lengths(contents: Contents) -> Counter[int]:
    count = contents.core.documents
    # Drawn at random, since an even stride could fall in step with a pattern in the files.
    sample = np.random.default_rng(0).choice(count, min(count, _SAMPLED_DOCUMENTS), replace=False)
    return Counter(contents.core.lengths(np.sort(sample).astype(np.uint64)).tolist())


def _all_lengths(contents: Contents, bar: "_Bar") -> Counter[int]:
    found: Counter[int] = Counter()
    for start, stop in bar.steps(contents.core.documents, _DOCUMENTS_AT_ONCE):
        lengths = contents.core.lengths(np.arange(start, stop, dtype=np.uint64))
        values, counts = np.unique(lengths, return_counts=True)
        found.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    return found


def _highest_token(contents: Contents, bar: "_Bar") -> int | None:
    highest = None
    for part in contents.parts:
        for start, stop in bar.steps(part.tokens.size, _TOKENS_AT_ONCE):
            tokens = part.tokens[start:stop]
            if (lowest := tokens.min()) < 0:
                place = start + int(tokens.argmin())
                raise ValueError(f"{part.name}: token {place:,} is negative, {lowest}")
            highest = max(highest or 0, int(tokens.max()))
    return highest


def _summary(lengths: Counter[int], contents: Contents) -> dict[str, Any]:
    if not lengths:
        return {}
    values, seen = sorted(lengths), lengths.total()
    reached = np.cumsum([lengths[value] for value in values])
    everything = seen == contents.core.documents
    return {
        "mean_length": round(contents.core.tokens / contents.core.documents, 1),
        "lengths_from": "all documents" if everything else f"a sample of {seen:,}",
        "shortest": values[0],
        "median": values[np.searchsorted(reached, 0.5 * seen)],
        "99th_percentile": values[np.searchsorted(reached, 0.99 * seen)],
        "longest": values[-1],
    }


class _Bar:
    """Progress on standard error: redrawn on a terminal, and now and then a line in a log."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._live = max(total, 1), 0, sys.stderr.isatty()
        self._draw()

    def steps(self, count: int, step: int) -> Iterator[tuple[int, int]]:
        for start in range(0, count, step):
            yield start, min(start + step, count)
            self._done += min(step, count - start)
            if self._done == self._total or time.monotonic() >= self._due:
                self._draw()

    def _draw(self) -> None:
        filled, percent = 40 * self._done // self._total, 100 * self._done // self._total
        end = "\r" if self._live else "\n"
        print(f"checking [{'#' * filled:.<40}] {percent:3}%", end=end, file=sys.stderr, flush=True)
        self._due = time.monotonic() + (0.1 if self._live else 30)

    def close(self) -> None:
        if self._live:
            print(file=sys.stderr)
