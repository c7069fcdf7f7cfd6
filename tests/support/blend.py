"""A ramped run over a concatenated source and two packed ones, and its rows by the twins."""

from collections import Counter
from functools import cache

import shardeck
from support import packing_twin, tape_twin

SEQ_LEN, UPDATES, RAMP, PAD = 12, 30, [(0, 4), (3, 8), (6, 12)], 7
# Each token shows its source, its document and its place there.
DOCUMENTS = {
    name: [
        [first + 40 * document + at for at in range((5 * document**2 + 3) % period)]
        for document in range(40)
    ]
    for name, first, period in (("web", 1000, 23), ("books", 3000, 31), ("chats", 5000, 11))
}
MASKS = [[token % 4 > 0 for token in document] for document in DOCUMENTS["chats"]]
PACKING = {"web": None, "books": "best_fit", "chats": "whole"}


def write(folder):
    for name, documents in DOCUMENTS.items():
        shardeck.Corpus.write(
            folder / name, documents, "uint16", MASKS if name == "chats" else None
        )
    return folder


def mixture(open_corpus, ranks=1, rank=0, **options):
    sources = {
        name: shardeck.Sequences(
            open_corpus(name), SEQ_LEN, seed=5, packing=packing, pad_token=PAD, **options
        )
        for name, packing in PACKING.items()
    }
    return shardeck.MixtureSampler(sources, [1, 1, 1], num_replicas=ranks, rank=rank)


def loader(mix, batch_size=4, **options):
    batches = shardeck.ScheduledBatchSampler(mix, batch_size, RAMP, UPDATES)
    return shardeck.DataLoader(mix.concat(), batch_sampler=batches, **options)


@cache
def lap_of(name, lap):
    """Each row's spans."""
    lengths = list(map(len, DOCUMENTS[name]))
    if packing := PACKING[name]:
        return getattr(packing_twin, packing)(lengths, SEQ_LEN, 5, lap)
    windows = tape_twin.windows(tape_twin.tape(lengths, SEQ_LEN, 5, lap), SEQ_LEN)
    return list(map(tape_twin.spans, windows))


@cache
def updates():
    """Each row of each update, as its source and its spans. A source's draws count its laps."""
    sizes = {name: len(lap_of(name, 0)) for name in PACKING}
    counts = [next(size for at, size in reversed(RAMP) if at <= each) for each in range(UPDATES)]
    order, drawn, rows = shardeck.MixtureSampler(sizes, [1, 1, 1], sum(counts)), Counter(), []
    for name, row in map(order.source_of, order.indices().tolist()):
        rows.append((name, lap_of(name, drawn[name] // sizes[name])[row]))
        drawn[name] += 1
    assert all(drawn[name] > 2 * sizes[name] for name in sizes)
    return [rows[sum(counts[:at]) :][:count] for at, count in enumerate(counts)]


def item(name, spans, style="plain"):
    documents = DOCUMENTS[name]
    if PACKING[name]:
        masks = MASKS if name == "chats" else None
        found = packing_twin.item(documents, spans, SEQ_LEN, masks=masks, pad_token=PAD)
    else:
        places = [(document, at) for document, start, stop in spans for at in range(start, stop)]
        tokens, plain = [documents[d][at] for d, at in places], tape_twin.item(documents, places)
        counted = [target != -100 for target in plain["targets"]]
        found = tokens[:-1], tokens[1:], counted, plain["position_ids"]
    return packing_twin.styled(found, style)
