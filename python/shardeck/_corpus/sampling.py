"""A random part of a corpus that has so many tokens. `docs/orders.md` is the specification."""

import numpy as np

from shardeck import _core
from shardeck._corpus import splits
from shardeck._corpus.contents import Contents

# A large sample takes neighbours together, in about so many runs, and so reads little index.
_RUNS = 4096
# So many more documents are tried for the room that the first misfit leaves.
_FILLERS = 1024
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
    step = max(min(expected + _FILLERS, _DOCUMENTS_AT_ONCE) // run, 1)
    chosen, room, tries = [], tokens, _FILLERS
    for first in range(0, runs, step):
        starts = order.slice(first, 1, min(step, runs - first)) * run
        numbers = (starts[:, None] + np.arange(run)).ravel()
        numbers = numbers[numbers < documents]
        lengths = contents.core.lengths(numbers.view(np.uint64))
        fit = int(np.searchsorted(lengths.cumsum(), room, "right")) if tries == _FILLERS else 0
        chosen.append(numbers[:fit])
        room -= int(lengths[:fit].sum())
        for at in range(fit, min(fit + tries, len(numbers))):
            tries -= 1
            if lengths[at] <= room:
                chosen.append(numbers[at : at + 1])
                room -= int(lengths[at])
        if not tries:
            break
    if room == tokens:
        raise ValueError(
            f"tokens is {tokens:,}, but the documents of {contents} are longer than that: they "
            f"have {total / documents:,.0f} on average"
        )
    return contents.select(np.sort(np.concatenate(chosen)))
