"""`shardeck corpus --seq-len`: what each packing would cut and pad."""

from collections import Counter
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import checks
from shardeck._corpus import MOST, Contents, Cutting, Packing, corpus_of

# By ranges, each row costs a few requests in turn.
_SAMPLED_SPANS, _SAMPLED_BY_RANGES = 100_000, 1000


def check(contents: Contents, seq_len: int) -> None:
    checks.integer("--seq-len", seq_len, 1, _core.MAX_PACKED_LEN)
    if not (contents.indexed and contents.core.tokens):
        raise ValueError(
            f"--seq-len compares packings, which need a document index and some tokens, and "
            f"{contents} lacks one of those: leave it out"
        )


def compared(contents: Contents, seq_len: int, lengths: Counter[int]) -> dict[str, Any]:
    """`lengths` counts those of all documents, or of a sample."""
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
