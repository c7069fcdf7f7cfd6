"""The tape in plain Python, written from docs/orders.md and laid out in full. It is the oracle."""

from itertools import groupby, pairwise

from support.twin import absorb, key, permute


def document_order(lengths, seq_len, k):
    n = len(lengths)
    m = min(n, max(32, min(4 * seq_len * n // sum(lengths), 4096)))
    strands, first = [], 0
    for s in range(m):
        strand = list(range(first, first + n // m + (s < n % m)))
        turn = absorb(k, 1, s) * len(strand) >> 64
        strands.append(strand[turn:] + strand[:turn])
        first += len(strand)
    order = []
    for g in range(len(strands[0])):
        row = [strand[g] for strand in strands if g < len(strand)]
        order += [row[permute(len(row), absorb(k, 2, g), i)] for i in range(len(row))]
    return order


def tape(lengths, seq_len, seed=0, lap=0, shuffle=True, indexed=True):
    """The (document, token's number in it) at each place."""
    k = key(10, seed, lap)
    moves_documents = shuffle is True and indexed  # "cuts" moves only the start
    order = document_order(lengths, seq_len, k) if moves_documents else range(len(lengths))
    places = [(document, at) for document in order for at in range(lengths[document])]
    shift = absorb(k, 0) * len(places) >> 64 if shuffle else 0
    return places[shift:] + places[:shift]


def windows(places, seq_len):
    return [places[at : at + seq_len + 1] for at in range(0, len(places) - seq_len, seq_len)]


def rest(places, seq_len, unread):
    """A rest's pieces, from the sequences that were to come."""
    earlier = windows(places, seq_len)
    return [place for index in unread for place in earlier[index][1:]]


def spans(window):
    runs = groupby(enumerate(window), lambda pair: (pair[1][0], pair[1][1] - pair[0]))
    runs = [[place for _, place in run] for _, run in runs]
    return [(run[0][0], run[0][1], run[-1][1] + 1) for run in runs]


def item(documents, window, isolate=True, exclude=()):
    """A plain item, for a corpus with a document index."""
    tokens = [int(documents[document][at]) for document, at in window]
    targets, positions = [], [0]
    for (before, (document, at)), token in zip(pairwise(window), tokens[1:], strict=True):
        jumps = before != (document, at - 1)
        is_join = jumps and (at > 0 or before[1] + 1 < len(documents[before[0]]))  # in a rest
        starts = isolate and jumps
        targets.append(-100 if starts or is_join or document in exclude else token)
        positions.append(0 if starts else positions[-1] + 1)
    return {"input_ids": tokens[:-1], "targets": targets, "position_ids": positions[:-1]}
