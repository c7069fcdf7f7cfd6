"""A blend of concatenated and packed sources, and its rows as worked out from their spans."""

from collections import defaultdict

import numpy as np

import shardeck

#: It ends each document of "text", and each turn of a chat, and it is the chats' padding.
END = 255
PACKINGS = {
    "text": {},
    "books": {"packing": "best_fit"},
    "chats": {"packing": "whole", "pad_token": END},
}


def documents_of(name, seq_len):
    """Each with its loss mask. Books may be longer than a row, and have no end token."""
    draw = np.random.default_rng(list(PACKINGS).index(name))
    for length in draw.integers(4, 2 * seq_len if name == "books" else seq_len, 60):
        tokens, mask = draw.integers(1, END, length), np.ones(length, np.uint8)
        if name != "books":
            tokens[-1] = END
        if name == "chats":
            tokens[length // 2 - 1], mask[: length // 2] = END, 0
        yield tokens, mask


def write(folder, seq_len):
    for name in PACKINGS:
        tokens, masks = zip(*documents_of(name, seq_len), strict=True)
        shardeck.Corpus.write(folder / name, tokens, "uint16", masks if name == "chats" else None)
    return folder


def blend(folder, seq_len, **options):
    sources = {
        name: shardeck.Sequences(shardeck.Corpus(folder / name), seq_len, **packing | options)
        for name, packing in PACKINGS.items()
    }
    return shardeck.MixtureSampler(sources, [1, 1, 1], seed=0)


def expected(folder, seq_len, sizes, steps):
    """By step, counted from 1. A row has its inputs, targets, positions and flags of padding."""
    mix, rows = blend(folder, seq_len), defaultdict(list)
    data = mix.concat()
    firsts = [0, *data.cumulative_sizes]
    documents = [list(documents_of(name, seq_len)) for name in PACKINGS]
    for step, indices in enumerate(shardeck.ScheduledBatchSampler(mix, None, sizes, steps), 1):
        for index in indices:
            source = np.searchsorted(firsts, index, "right") - 1
            spans = data.datasets[source].spans(shardeck.with_lap(index - firsts[source], of=index))
            pad = list(PACKINGS.values())[source].get("pad_token", 0)
            rows[step].append(_row(documents[source], spans, seq_len, pad))
    return dict(rows)


def _row(documents, spans, seq_len, pad):
    places = []
    for number, start, stop in spans:
        tokens, mask = documents[number]
        targets = [*np.where(mask, tokens, -100)[1:].tolist(), -100]
        places += [(int(tokens[at]), targets[at], at - start, False) for at in range(start, stop)]
    places += [(pad, -100, at, True) for at in range(seq_len - len(places))]
    return [list(column) for column in zip(*places[:seq_len], strict=True)]
