"""`shardeck corpus`: what a corpus holds, and whether its files are sound."""

import argparse
import os
from collections import Counter
from contextlib import closing
from typing import Any

import numpy as np

from shardeck._cli import packings
from shardeck._cli.progress import Bar
from shardeck._corpus import Contents, manifest, open_files
from shardeck._files import Settings
from shardeck._formats import FORMATS, Part, label, loss_masks

SUMMARY = "describe token files, check them, or save their manifest"
# By ranges, each may cost three requests.
_SAMPLED_DOCUMENTS, _SAMPLED_BY_RANGES = 20_000, 1000
_LISTED_FILES = 40
_DOCUMENTS_AT_ONCE = 1 << 20
_TOKENS_AT_ONCE = 1 << 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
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


def answer(args: argparse.Namespace) -> dict[str, Any]:
    target = None if args.save is None else manifest.target(args.save)
    with closing(Bar("opening", is_shown=target is not None)) as bar:
        paths = args.paths[0] if len(args.paths) == 1 else args.paths  # A list would insist.
        contents = open_files(
            *(paths, args.format, args.dtype, args.eos, args.bos),
            Settings(mmap=False if args.no_mmap else None),
            loss_masks=args.loss_masks,
            is_thorough=args.check,
            progress=bar.show,
        )
    if args.seq_len is not None:
        packings.check(contents, args.seq_len)
    facts = _facts(contents)
    if args.check:
        tokens = sum(end - first for _, first, end in contents.stretches())
        with closing(Bar("checking", contents.core.documents + tokens)) as bar:
            lengths, highest = _all_lengths(contents, bar), _highest_token(contents, bar)
        _check_fingerprint(contents)
        if contents.opening.has_loss_masks:
            facts["percent_targets"] = _percent_targets(contents)
        facts |= _summary(lengths, contents) | {"highest_token": highest, "check": "passed"}
    else:
        facts |= _summary(lengths := _sampled_lengths(contents), contents)
    if args.seq_len is not None:
        facts |= packings.compared(contents, args.seq_len, lengths)
    if target is not None:
        manifest.write(target, contents)
        facts["manifest"] = label(args.save)
    files = [_file(part) for part in contents.parts]
    if args.json:
        return facts | {"file_list": files}
    if len(files) > _LISTED_FILES:
        half = _LISTED_FILES // 2
        files = files[:half] + files[-half:]
        facts["listed"] = f"the first and the last {half} files; --json lists them all"
    return facts | {"file_list": files}


def _file(part: Part) -> dict[str, Any]:
    return {
        "file": label(part.path).removeprefix(os.path.join(os.getcwd(), "")),
        "format": part.format,
        "token_type": part.dtype,
        "tokens": part.tokens,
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
    markers = {"eos": contents.eos, "bos": contents.bos}
    facts |= {name: token for name, token in markers.items() if token is not None}
    if masks := sum(part.loss_checksum is not None for part in contents.parts):
        facts["loss_masks"] = masks
    return facts


def _sampled_lengths(contents: Contents) -> Counter[int]:
    count = contents.core.documents
    most = _SAMPLED_BY_RANGES if contents.opening.reads_by_ranges else _SAMPLED_DOCUMENTS
    # Drawn at random, since an even stride could fall in step with a pattern in the files.
    sample = np.random.default_rng(0).choice(count, min(count, most), replace=False)
    return Counter(contents.core.lengths(np.sort(sample).astype(np.uint64)).tolist())


def _all_lengths(contents: Contents, bar: Bar) -> Counter[int]:
    found: Counter[int] = Counter()
    for start, stop in bar.steps(contents.core.documents, _DOCUMENTS_AT_ONCE):
        lengths = contents.core.lengths(np.arange(start, stop, dtype=np.uint64))
        values, counts = np.unique(lengths, return_counts=True)
        found.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    return found


def _highest_token(contents: Contents, bar: Bar) -> int | None:
    highest = None
    for at, first, end in contents.stretches():
        for start, stop in bar.steps(end - first, _TOKENS_AT_ONCE):
            tokens = contents.tokens(at, first + start, first + stop)
            if (lowest := tokens.min()) < 0:
                name, place = contents.parts[at].name, first + start + int(tokens.argmin())
                raise ValueError(f"{name}: token {place:,} is negative, {lowest}")
            highest = max(highest or 0, int(tokens.max()))
    return highest


def _percent_targets(contents: Contents) -> float:
    """datatrove takes any value but 0 for 1. A file that the user names may be no mask at all."""
    targets, stretches = 0, contents.stretches()
    for at, first, end in stretches:
        if (part := contents.parts[at]).loss_checksum is None:
            targets += end - first
            continue
        highest = 0
        for start in range(first, end, _TOKENS_AT_ONCE):
            mask = contents.core.read(at, start, min(start + _TOKENS_AT_ONCE, end), True)
            targets, highest = targets + int(np.count_nonzero(mask)), max(highest, int(mask.max()))
        if not highest and end - first == part.tokens:
            raise ValueError(f"the loss mask of {part.path} is all 0. {loss_masks.NO_TARGET}")
        if highest > 1 and part.loss_path:
            raise ValueError(f"{part.loss_path} must hold only 0 and 1, but has {highest}")
    return round(100 * targets / max(sum(end - first for _, first, end in stretches), 1), 2)


def _check_fingerprint(contents: Contents) -> None:
    """A manifest only states it, and knows each file only by its size and its first bytes."""
    if (found := f"{contents.core.fingerprint():016x}") != contents.fingerprint:
        raise ValueError(
            f"the manifest is stale: it has the fingerprint {contents.fingerprint}, but that of "
            f"{contents} is now {found}. Restore the files, or save it again from them"
        )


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
