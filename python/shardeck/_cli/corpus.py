"""`shardeck corpus`: what a corpus holds, whether its files are sound, and how it would pack."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from shardeck import _core
from shardeck._base import checks
from shardeck._cli.output import Answer, progress_bar, short_path
from shardeck._corpus import MOST, Contents, Cutting, Packing, corpus_of, manifest, open_files
from shardeck._files import Settings
from shardeck._formats import label, loss_masks

# By ranges, each document or span costs a few requests.
_SAMPLED_DOCUMENTS, _SAMPLED_SPANS, _SAMPLED_BY_RANGES = 20_000, 100_000, 1000
_LISTED_FILES = 40
_DOCUMENTS_AT_ONCE = 1 << 20
_TOKENS_AT_ONCE = 1 << 22


def answer(args: Namespace) -> Answer:
    target = None if args.save is None else manifest.target(args.save)
    with progress_bar("opening", is_shown=target is not None) as bar:
        paths = args.paths[0] if len(args.paths) == 1 else args.paths  # A list would insist.
        contents = open_files(
            *(paths, args.format, args.dtype, args.eos, args.bos),
            Settings(mmap=False if args.no_mmap else None),
            loss_masks=args.loss_masks,
            is_thorough=args.check,
            progress=lambda done, total: bar.update(done / total - bar.n),
        )
    if args.seq_len is not None:
        checks.integer("--seq-len", args.seq_len, 1, _core.MAX_PACKED_LEN)
        if not (contents.indexed and contents.core.tokens):
            raise ValueError(
                f"--seq-len compares packings, which need a document index and some tokens, and "
                f"{contents} lacks one of those: leave it out"
            )
    facts = _facts(contents)
    if args.check:
        tokens = sum(end - first for _, first, end in contents.stretches())
        with progress_bar("checking", contents.core.documents + tokens) as bar:
            lengths, highest = _all_lengths(contents, bar), _highest_token(contents, bar)
        _check_fingerprint(contents)
        if contents.opening.has_loss_masks:
            facts["percent_targets"] = round(100 * _targets(contents) / max(tokens, 1), 2)
        facts |= _summary(lengths, contents) | {"highest_token": highest, "check": "passed"}
    else:
        lengths = _sampled_lengths(contents)
        facts |= _summary(lengths, contents)
    if args.seq_len is not None:
        facts |= _packings(contents, args.seq_len, lengths)
    if target is not None:
        manifest.write(target, contents)
        facts["manifest"] = label(args.save)
    files = [
        {"file": short_path(p.path), "format": p.format, "token_type": p.dtype, "tokens": p.tokens}
        for p in contents.parts
    ]
    if len(files) > _LISTED_FILES and not args.json:
        half = _LISTED_FILES // 2
        files = files[:half] + files[-half:]
        facts["listed"] = f"the first and the last {half} files; --json lists them all"
    return facts | {"file_list": files}


def _facts(contents: Contents) -> Answer:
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


def _chunks(first: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, end)) for start in range(first, end, size))


def _all_lengths(contents: Contents, bar: tqdm) -> Counter[int]:
    found: Counter[int] = Counter()
    for start, stop in _chunks(0, contents.core.documents, _DOCUMENTS_AT_ONCE):
        lengths = contents.core.lengths(np.arange(start, stop, dtype=np.uint64))
        values, counts = np.unique(lengths, return_counts=True)
        found.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        bar.update(stop - start)
    return found


def _highest_token(contents: Contents, bar: tqdm) -> int | None:
    highest = None
    for at, first, end in contents.stretches():
        for start, stop in _chunks(first, end, _TOKENS_AT_ONCE):
            tokens = contents.tokens(at, start, stop)
            if (lowest := tokens.min()) < 0:
                name, place = contents.parts[at].name, start + int(tokens.argmin())
                raise ValueError(f"{name}: token {place:,} is negative, {lowest}")
            highest = max(highest or 0, int(tokens.max()))
            bar.update(stop - start)
    return highest


def _targets(contents: Contents) -> int:
    """datatrove takes any value but 0 for 1. A file that the user names may be no mask at all."""
    targets = 0
    for at, first, end in contents.stretches():
        if (part := contents.parts[at]).loss_checksum is None:
            targets += end - first
            continue
        highest = 0
        for start, stop in _chunks(first, end, _TOKENS_AT_ONCE):
            mask = contents.core.read(at, start, stop, True)
            targets, highest = targets + int(np.count_nonzero(mask)), max(highest, int(mask.max()))
        if not highest and end - first == part.tokens:
            raise ValueError(f"the loss mask of {part.path} is all 0. {loss_masks.NO_TARGET}")
        if highest > 1 and part.loss_path:
            raise ValueError(f"{part.loss_path} must hold only 0 and 1, but has {highest}")
    return targets


def _check_fingerprint(contents: Contents) -> None:
    """A manifest only states it, and knows each file only by its size and its first bytes."""
    if (found := f"{contents.core.fingerprint():016x}") != contents.fingerprint:
        raise ValueError(
            f"the manifest is stale: it has the fingerprint {contents.fingerprint}, but that of "
            f"{contents} is now {found}. Restore the files, or save it again from them"
        )


def _summary(lengths: Counter[int], contents: Contents) -> Answer:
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


def _packings(contents: Contents, seq_len: int, lengths: Counter[int]) -> Answer:
    """What each would cut and pad. `lengths` counts those of all documents, or of a sample."""
    corpus, tokens = corpus_of(contents), contents.core.tokens
    best_fit = Cutting(corpus, seq_len, packing=Packing("best_fit", "split"))
    count = _core.Sequences.count_in(tokens, seq_len)
    found = {
        "none": (count, *(_cut(contents, Cutting(corpus, seq_len)) if count else (0, True))),
        "best_fit": (len(best_fit), *_cut(contents, best_fit)),
        "whole": (_whole_rows(contents, seq_len, lengths), 0, lengths.total() == len(corpus)),
    }
    too_long = sum(count for length, count in lengths.items() if length > seq_len)
    table = [
        {
            "packing": name,
            "rows": rows,
            "percent_cut": round(100 * cut, 2),
            "percent_padding": round(100 * max(1 - tokens / (rows * seq_len), 0), 2) if rows else 0,
            "figures": "exact" if is_exact else "estimated",
        }
        for name, (rows, cut, is_exact) in found.items()
    ]
    percent = round(100 * too_long / lengths.total(), 2)
    return {"seq_len": seq_len, "percent_too_long": percent, "packings": table}


def _cut(contents: Contents, data: Cutting) -> tuple[float, bool]:
    """Of the documents that fit, the share that lap 0 cuts; and whether every row was read."""
    most = _SAMPLED_BY_RANGES if contents.opening.reads_by_ranges else _SAMPLED_SPANS
    count = min(len(data), max(int(most / (1 + len(data.corpus) / len(data))), 1))
    heads = []
    for index in np.random.default_rng(0).choice(len(data), count, replace=False).tolist():
        room = data.seq_len
        for document, start, stop in data.spans(index, 0):
            # A document that starts with the last target is counted in the next sequence.
            heads += [(document, stop)] * (start == 0 and room > 0)
            room -= stop - start
    documents, read = np.array(heads, np.int64).reshape(-1, 2).T
    lengths = contents.core.lengths(documents.astype(np.uint64))
    fits = lengths <= data.seq_len
    return int((read < lengths)[fits].sum()) / max(int(fits.sum()), 1), count == len(data)


def _whole_rows(contents: Contents, seq_len: int, lengths: Counter[int]) -> int:
    """With `too_long="split"`. A sample stands for all documents, and so pads as little."""
    times = contents.core.documents // lengths.total()
    counts = {length: count * times for length, count in lengths.items() if length <= MOST}
    tokens = sum(length * count for length, count in counts.items())
    return -(-_core.whole_rows(counts, seq_len) * contents.core.tokens // max(tokens, 1))
