"""A random part of a corpus that has so many tokens. `docs/orders.md` is the specification."""

import numpy as np

from shardeck import _core
from shardeck._corpus import splits
from shardeck._corpus.contents import Contents

# A large sample takes neighbours together, in about so many runs, and so reads little index.
_RUNS = 4096
# It stops once so many documents have been too long for the room that was left.
_MISFITS = 256
_DOCUMENTS_AT_ONCE = 1 << 18


def sample(contents: Contents, tokens: int, seed: int) -> Contents:
    documents, total = contents.core.documents, contents.core.tokens
    if not contents.indexed:
        share = tokens / total
        start = _core.Order.permutation(2**32, seed, 0).at(0) / 2**32 * (1 - share)
        return splits.by_file(contents, [start, start + share])[0]
    expected = documents * tokens // total
    run = max(expected // _RUNS, 1)
    runs = -(-documents // run)
    order = _core.Order.permutation(runs, seed, 0)
    step = max(min(expected + _MISFITS, _DOCUMENTS_AT_ONCE) // run, 1)
    chosen, room, misfits = [], tokens, 0
    for first in range(0, runs, step):
        firsts = order.slice(first, 1, min(step, runs - first)) * run
        numbers = (firsts[:, None] + np.arange(run)).ravel()
        numbers = numbers[numbers < documents]
        starts = np.append(0, contents.core.lengths(numbers.view(np.uint64)).cumsum())
        at = 0
        while at < len(numbers) and misfits < _MISFITS:
            stop = int(starts.searchsorted(starts[at] + room, "right")) - 1
            chosen.append(numbers[at:stop])
            room -= int(starts[stop] - starts[at])
            at, misfits = stop + 1, misfits + (stop < len(numbers))
        if misfits == _MISFITS:
            break
    if room == tokens:
        raise ValueError(
            f"tokens is {tokens:,}, but the documents of {contents} are longer than that: they "
            f"have {total / documents:,.0f} on average"
        )
    return contents.select(np.sort(np.concatenate(chosen)))
