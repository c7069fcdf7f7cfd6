"""Three small corpora, and the rows that shardeck's own classes give for a blend of them."""

import numpy as np

import shardeck
from hosts.pretraining.megatron_jobs import END, GLOBAL_BATCH, SEED, SEQ_LEN, STEPS
from hosts.pretraining.records import in_order

FIRST_TOKEN = {"web": 1, "code": 1400, "math": 2800}
WEIGHTS = {"web": 3, "code": 1}
BLEND = "--data-path 3 web 1 code --split 80,10,10"


def write(folder, name, documents=150):
    """Each token but the one that ends a document appears once."""
    ends = np.cumsum(np.random.default_rng(0).integers(2, 14, documents))
    texts = np.split(FIRST_TOKEN[name] + np.arange(ends[-1]), ends[:-1])
    shardeck.Corpus.write(folder / name, ([*text, END] for text in texts), "uint16")


def write_all(folder):
    for name in FIRST_TOKEN:
        write(folder, name)
    return folder


def sequences(path, part=None, **options):
    corpus = shardeck.Corpus(path)
    corpus = corpus if part is None else corpus.split("80,10,10")[part]
    usual = {"seed": SEED, "shuffle": not part, "isolate_documents": False, "style": "megatron"}
    return shardeck.Sequences(corpus, SEQ_LEN, **usual | options)


def blend(folder, part=0, weights=WEIGHTS, **options):
    sources = {name: sequences(folder / name, part, **options) for name in weights}
    return shardeck.MixtureSampler(sources, weights, seed=SEED)


def unseeded(seq_len):
    return shardeck.MixtureSampler({name: sequences(name, 0) for name in WEIGHTS}, WEIGHTS)


def loader_of(mix, sizes=GLOBAL_BATCH, steps=STEPS):
    batches = shardeck.ScheduledBatchSampler(mix, None, sizes, steps)
    return shardeck.DataLoader(mix.concat(), batch_sampler=batches)


def by_iteration(loader):
    rows = ((loader.update + 1, rows_of(batch)) for batch in loader)
    return dict(rows)


def scheduled(mix, sizes=GLOBAL_BATCH, steps=STEPS):
    return by_iteration(loader_of(mix, sizes, steps))


def rows_of(batch):
    columns = [rows.tolist() for rows in batch.values()]
    return in_order(dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True))
