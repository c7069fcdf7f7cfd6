"""A corpus for the tests of storage's faults, in which every token shows where it came from."""

import traceback
from itertools import islice

import numpy as np

import shardeck

from . import corpora

SEQ_LEN, BATCH = 16, 4
# More documents than opening checks, so that most of the index is read later.
LENGTHS = np.random.default_rng(0).integers(2, 10, 140_000)
#: Some from all over the files.
DOCUMENTS = range(1000, len(LENGTHS), 12_000)


def write(folder, lengths=LENGTHS):
    """`web.idx` and `web.bin`."""
    np.arange(lengths.sum(), dtype="int32").tofile(folder / "web.bin")
    corpora.megatron_index(folder / "web", lengths, "int32")
    return folder


def opened(store, url, cache=None, **options):
    return shardeck.Corpus(url, storage_options=store.storage_options | options, cache=cache)


def loader(corpus, shuffle="cuts", **options):
    data = shardeck.Sequences(corpus, SEQ_LEN, shuffle=shuffle)
    return shardeck.DataLoader(data, BATCH, shuffle=True, **options)


def taken(batches, count):
    return [{name: rows.tolist() for name, rows in b.items()} for b in islice(batches, count)]


def right_batches(folder, count, shuffle="cuts"):
    return taken(loader(shardeck.Corpus(folder / "web", mmap=True), shuffle), count)


def documents(corpus):
    return [corpus[number].tolist() for number in DOCUMENTS]


def right_documents(lengths=LENGTHS):
    ends = lengths.cumsum()
    return [list(range(ends[number - 1], ends[number])) for number in DOCUMENTS]


def shown(error):
    """All that a log or an error tracker would keep of it, its hidden causes included."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception_only(error)) + repr(error) + repr(vars(error))
    return own + shown(error.__cause__ or error.__context__)
