"""How the bytes arrive changes no token, span or fingerprint."""

from itertools import islice, pairwise

import numpy as np
import pytest
from support import corpora
from support.corpora import as_lists, numbered

from shardeck import Corpus, DataLoader, Sequences

SEQ_LEN, PACKINGS = 12, ("best_fit", "whole")
# A fifth of them are empty. The last file's index spans from 4 to 10 blocks of 32 KiB.
LENGTHS = np.random.default_rng(0).integers(0, 5, 16_000).tolist()
FILE_ENDS = [0, 40, 1500, len(LENGTHS)]


def grouped(prefix, documents):
    pieces = [piece for document in documents for piece in (document[:1], document[1:]) if piece]
    groups = np.cumsum([0, *(min(len(document), 2) for document in documents)])
    return corpora.megatron(prefix, pieces, "uint16", groups)


def masked(prefix, documents):
    path = corpora.datatrove(prefix, documents)
    (corpora.joined(documents, "int32") % 3 > 0).tofile(f"{path}.loss")
    return path


def rows(prefix, documents):
    tokens = corpora.joined(documents, "int32")
    np.save(prefix, tokens[: len(tokens) // 5 * 5].reshape(-1, 5))
    return prefix.with_suffix(".npy")


# name: (its writer, what Corpus must be told)
FORMATS = {
    "megatron": (corpora.megatron, {}),
    "grouped": (grouped, {}),
    "ungrouped": (lambda prefix, documents: corpora.megatron(prefix, documents, groups=[0]), {}),
    "masked": (masked, {}),
    "rows": (rows, {}),
    "llmc": (corpora.llmc, {}),
    "npy": (corpora.npy, {}),
    "flat": (
        lambda at, documents: corpora.bare(at.with_suffix(".bin"), documents),
        {"dtype": "u2"},
    ),
}


class Stored:
    """Three files of one format, with their manifest, and what they hold when mapped."""

    def __init__(self, folder, write, options):
        documents = numbered(LENGTHS)
        self.folder, self.options = folder, options
        self.names = [
            write(folder / f"{at}", documents[start:stop]).name
            for at, (start, stop) in enumerate(pairwise(FILE_ENDS))
        ]
        corpus = Corpus(folder, mmap=True, **options)
        corpus.save(folder / "all.corpus")
        self.expected = seen_in(corpus)


@pytest.fixture(scope="module", params=FORMATS)
def stored(request, tmp_path_factory):
    return Stored(tmp_path_factory.mktemp(request.param), *FORMATS[request.param])


def options_for(way):
    return {"packing" if way in PACKINGS else "shuffle": way}


def seen_in(whole):
    seen = {}
    views = {"whole": whole, "split": whole.split("1,40,9")[1]}
    views["by file"] = whole.split("1,4,1", by="file")[1]
    if whole._contents.indexed:
        views["selection"] = views["by file"].select(np.arange(500) * 37 % 401 * 9)
    for name, corpus in views.items():
        some = np.linspace(0, len(corpus) - 1, 7).astype(int)
        seen[name] = len(corpus), corpus.num_tokens, [corpus[at].tolist() for at in some]
        seen[name, "fingerprint"] = corpus._contents.core.fingerprint()  # not a manifest's copy
        for way in (True, "cuts", False, *PACKINGS * corpus._contents.indexed):
            data = Sequences(corpus, SEQ_LEN, seed=1, **options_for(way))
            loader = DataLoader(data, 3, shuffle=True, read_ahead=1)
            loader.set_epoch(1)
            seen[name, way] = list(map(as_lists, islice(loader, 2))), loader.state_dict()
            seen[name, way, "spans"] = [data.spans(at, 2) for at in range(0, len(data), 97)]
            if way in (True, "cuts"):
                rest = Sequences(corpus, 3 * SEQ_LEN, after=loader.state_dict())
                seen[name, way, "rest"] = [as_lists(rest[at]) for at in (0, -1)]
    return seen


def test_the_mapped_files_hold_what_was_written(stored):
    tokens = np.concatenate(list(Corpus(stored.folder, mmap=True, **stored.options)))
    assert (np.diff(tokens.astype(int)) > 0).all()
    assert sum(LENGTHS) - 15 < len(tokens) <= sum(LENGTHS)  # Rows leave out a remainder.


@pytest.mark.parametrize("mmap", [None, True, False])
def test_on_a_disk(stored, mmap):
    assert seen_in(Corpus(stored.folder, mmap=mmap, **stored.options)) == stored.expected
    assert seen_in(Corpus(stored.folder / "all.corpus", mmap=mmap)) == stored.expected


def test_from_s3(stored, store):
    bucket, options = store.bucket(stored.folder), {"storage_options": store.storage_options}
    assert seen_in(Corpus(bucket.url(), **options, **stored.options)) == stored.expected
    assert seen_in(Corpus(bucket.url("all.corpus"), **options)) == stored.expected


def test_from_plain_http(stored, store):
    bucket = store.bucket(stored.folder)
    bucket.make_public()
    urls = list(map(bucket.http_url, stored.names))
    assert seen_in(Corpus(urls, **stored.options)) == stored.expected
    assert seen_in(Corpus(bucket.http_url("all.corpus"))) == stored.expected


@pytest.mark.parametrize("stored", ["megatron"], indirect=True)
def test_from_a_disk_and_a_bucket_at_once(stored, store):
    bucket, (first, second, third) = store.bucket(stored.folder), stored.names
    paths = [stored.folder / first, bucket.url(second), stored.folder / third]
    corpus = Corpus(paths, storage_options=store.storage_options, **stored.options)
    assert seen_in(corpus) == stored.expected


@pytest.mark.parametrize("way", [True, "cuts", *PACKINGS])
@pytest.mark.parametrize("name", ["grouped", "masked"])
def test_a_whole_lap_by_ranges_crosses_every_edge_of_a_block(tmp_path, name, way):
    path = FORMATS[name][0](tmp_path / "web", numbered(LENGTHS))
    mapped, by_ranges = (
        list(
            map(
                as_lists,
                DataLoader(Sequences(Corpus(path, mmap=mmap), 200, **options_for(way)), 40),
            )
        )
        for mmap in (True, False)
    )
    assert by_ranges == mapped
