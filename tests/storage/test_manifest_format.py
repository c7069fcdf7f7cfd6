"""Version 1 of the manifest. Nothing in `fixtures/manifest_v1` ever changes."""

import shutil
from pathlib import Path

import pytest
from support.corpora import as_lists
from support.processes import TESTS

from shardeck import Corpus, Sequences

FIXTURE = TESTS / "fixtures/manifest_v1"
INDEXED = ["megatron/grouped", "megatron/ungrouped", "masked.ds", "rows.npy"]
UNINDEXED = ["llmc.bin", "line.npy", "bare.bin"]
DOCUMENTS = [[1, 2, 3], [], [4, 5], [6], [7, 8], [9, 10, 11], [70_000, 13], [14, 15], [16, 17]]
# name: (how it was made, its documents, its fingerprint)
MANIFESTS = {
    "indexed.corpus": (lambda: Corpus(INDEXED), DOCUMENTS, "de9a48c3b8ec0241"),
    "split.corpus": (lambda: Corpus(INDEXED).split("2,5,2")[1], DOCUMENTS[2:7], "d8c7078da1b69217"),
    "by_file.corpus": (
        lambda: Corpus(INDEXED).split("1,1", by="file")[1],
        [DOCUMENTS[at] for at in (2, 4, 6, 8)],
        "e13f730b400f17de",
    ),
    "selection.corpus": (
        lambda: Corpus("by_file.corpus").select([3, 0, 2, 0]),
        [DOCUMENTS[at] for at in (8, 2, 6, 2)],
        "8c30e3abca94720f",
    ),
    "digested.corpus": (
        lambda: Corpus("by_file.corpus").select([3, 0, 2, 0]),
        [DOCUMENTS[at] for at in (8, 2, 6, 2)],
        "8c30e3abca94720f",
    ),
    "named_masks.corpus": (
        lambda: Corpus(["masked.ds", "rows.npy"], loss_masks=["masks/0.bin", "masks/1.npy"]),
        DOCUMENTS[5:],
        "8eadb8f22d6934f8",
    ),
    "unindexed.corpus": (
        lambda: Corpus(UNINDEXED, dtype="uint16", eos=99, bos=98),
        [[98, 1, 2, 99, 98, 3], [4, 99, 98, 5], [6, 7, 99]],
        "18a3c43821cd68dd",
    ),
}


def check(corpus, name):
    _, documents, fingerprint = MANIFESTS[name]
    assert as_lists(corpus) == documents
    # The first is only repeated from the manifest. The second is computed from the files.
    stated, computed = corpus._contents.fingerprint, corpus._contents.core.fingerprint()
    assert stated == f"{computed:016x}" == fingerprint


@pytest.mark.parametrize("mmap", [None, True, False])
@pytest.mark.parametrize("name", MANIFESTS)
def test_it_opens(name, mmap):
    check(Corpus(FIXTURE / name, mmap=mmap), name)


def test_it_opens_once_uploaded(store):
    bucket = store.bucket()
    bucket.upload(FIXTURE, under="some/folder/")
    bucket.make_public()
    for name in MANIFESTS:
        key = f"some/folder/{name}"
        check(Corpus(bucket.url(key), storage_options=store.storage_options), name)
        check(Corpus(bucket.http_url(key)), name)


@pytest.mark.parametrize("name", [name for name in MANIFESTS if name != "selection.corpus"])
def test_save_writes_the_same_bytes(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    for corpus in (Corpus(name), MANIFESTS[name][0]()):
        own = list(Path().glob(f"{name}*"))  # with a selection's table
        for file in own:
            file.rename(tmp_path / file)
        corpus.save(name)
        assert all(file.read_bytes() == (FIXTURE / file).read_bytes() for file in own)


def test_it_keeps_the_loss_mask():
    data = Sequences(Corpus(FIXTURE / "indexed.corpus"), 16, shuffle=False, isolate_documents=False)
    assert data[0]["targets"].tolist() == [*range(2, 10), -100, 11, 70_000, *range(13, 18)]


def test_it_keeps_the_named_loss_masks():
    data = Sequences(
        Corpus(FIXTURE / "named_masks.corpus"), 8, shuffle=False, isolate_documents=False
    )
    assert data[0]["targets"].tolist() == [10, 11, -100, 13, 14, -100, 16, 17]


def test_it_keeps_the_markers():
    data = Sequences(Corpus(FIXTURE / "unindexed.corpus"), 12, shuffle=False)
    assert data[0]["position_ids"].tolist() == [0, 1, 2, 3] * 3
