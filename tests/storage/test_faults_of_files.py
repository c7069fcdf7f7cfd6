"""A file that changes in mid-run never gives a token of its new content."""

import os
import pickle
from contextlib import ExitStack

import numpy as np
import pytest
from support import stored
from support.mount import NoFuse, slow_mount

from shardeck import Corpus, Sequences

CHANGED = r"changed|truncated"
# A check of a file's size and start cannot tell the first of these.
START = 50_000
CHANGES = {
    "same size": lambda old: old[:START] + (np.frombuffer(old[START:], "u1") ^ 4).tobytes(),
    "truncated": lambda old: old[: len(old) // 4],
    "emptied": lambda old: b"",
    "longer": lambda old: old + bytes(8),
}


def read_until_refused(right, items, name):
    """What was read before the change may still arrive."""
    seen = []
    with pytest.raises((ValueError, OSError), match=CHANGED) as caught:
        seen.extend(items)
    assert name in str(caught.value)
    assert seen == right[: len(seen)]


def further(batches, count):
    return (stored.taken(batches, 1)[0] for _ in range(count))


def edit(file, change):
    before = file.stat().st_mtime_ns
    file.write_bytes(change(file.read_bytes()))
    os.utime(file, ns=(before + 10**9,) * 2)  # a file system's clock may not have moved


@pytest.mark.parametrize("read_ahead", [0, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_tokens_replaced_in_a_bucket(store, web_folder, change, read_ahead):
    bucket, right = store.bucket(web_folder), stored.right_batches(web_folder, 10)
    batches = iter(stored.loader(stored.opened(store, bucket.url("web")), read_ahead=read_ahead))
    assert stored.taken(batches, 2) == right[:2]
    bucket.put("web.bin", CHANGES[change]((web_folder / "web.bin").read_bytes()))
    read_until_refused(right[2:], further(batches, 8), bucket.url("web.bin"))


@pytest.mark.parametrize("change", CHANGES)
def test_an_index_replaced_in_a_bucket(store, web_folder, change):
    bucket = store.bucket(web_folder)
    corpus = stored.opened(store, bucket.url("web"))
    bucket.put("web.idx", CHANGES[change]((web_folder / "web.idx").read_bytes()))
    documents = (corpus[number].tolist() for number in stored.DOCUMENTS)
    read_until_refused(stored.right_documents(), documents, bucket.url("web.idx"))


@pytest.mark.parametrize("read_ahead", [0, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_tokens_edited_on_a_disk(web_folder, tmp_path, change, read_ahead):
    corpus = Corpus(stored.write(tmp_path) / "web", mmap=False)
    right = stored.right_batches(web_folder, 10)
    batches = iter(stored.loader(corpus, read_ahead=read_ahead))
    assert stored.taken(batches, 2) == right[:2]
    edit(tmp_path / "web.bin", CHANGES[change])
    read_until_refused(right[2:], further(batches, 8), str(tmp_path / "web.bin"))


@pytest.mark.parametrize("name", ["web.bin", "web.idx"])
@pytest.mark.parametrize("change", ["same size", "truncated"])
def test_documents_edited_on_a_disk(tmp_path, change, name):
    corpus = Corpus(stored.write(tmp_path) / "web", mmap=False)
    corpus[0]
    edit(tmp_path / name, CHANGES[change])
    documents = (corpus[number].tolist() for number in stored.DOCUMENTS)
    read_until_refused(stored.right_documents(), documents, str(tmp_path / name))


def test_a_file_that_is_open_outlives_its_replacement(web_folder, tmp_path):
    batches = iter(stored.loader(Corpus(stored.write(tmp_path) / "web", mmap=False)))
    seen = stored.taken(batches, 2)
    (tmp_path / "new").write_bytes(CHANGES["same size"]((tmp_path / "web.bin").read_bytes()))
    os.replace(tmp_path / "new", tmp_path / "web.bin")
    assert seen + stored.taken(batches, 50) == stored.right_batches(web_folder, 52)


def test_a_mount_that_goes_away(web_folder):
    with ExitStack() as mounted:
        try:
            point = mounted.enter_context(slow_mount(web_folder))
        except NoFuse as error:
            pytest.skip(str(error))
        corpus = Corpus(f"{point}/web", mmap=False, storage_options={"retry_seconds": 0.2})
        batches = iter(stored.loader(corpus, read_ahead=2))
        assert stored.taken(batches, 4) == stored.right_batches(web_folder, 4)
    with pytest.raises(OSError, match=r"not connected|abort|missing") as caught:
        stored.taken(batches, 50)
    assert f"{point}/web." in str(caught.value)


@pytest.mark.parametrize("in_a_bucket", [True, False])
def test_a_pickle_notices_a_file_with_the_same_size_and_start(store, tmp_path, in_a_bucket):
    bucket, file = store.bucket(stored.write(tmp_path)), tmp_path / "web.bin"
    path = bucket.url("web") if in_a_bucket else tmp_path / "web"
    saved = pickle.dumps(Corpus(path, mmap=False, storage_options=store.storage_options))
    edit(file, CHANGES["same size"])
    bucket.put("web.bin", file.read_bytes())
    with pytest.raises(ValueError, match=r"web\.bin has changed"):
        stored.documents(pickle.loads(saved))


@pytest.mark.parametrize("mmap", [None, False])
def test_a_pickle_from_another_machine_reads_this_ones_copy(tmp_path, monkeypatch, mmap):
    saved = pickle.dumps(Corpus(stored.write(tmp_path), mmap=mmap))
    edit(tmp_path / "web.bin", bytes)
    monkeypatch.setattr("platform.node", lambda: "another")
    assert stored.documents(pickle.loads(saved)) == stored.right_documents()


@pytest.mark.parametrize("mmap", [None, False])
def test_a_file_is_read_once_it_is_restored(tmp_path, mmap):
    Corpus(stored.write(tmp_path)).save(tmp_path / "web.corpus")
    corpus, right = Corpus(tmp_path / "web.corpus", mmap=mmap), tmp_path / "right"
    (tmp_path / "web.bin").rename(right)
    (tmp_path / "web.bin").write_bytes(right.read_bytes()[::-1])
    with pytest.raises(ValueError, match=r"web\.bin has changed"):
        stored.documents(corpus)
    right.replace(tmp_path / "web.bin")
    assert stored.documents(corpus) == stored.right_documents()


def test_with_maps_a_pickle_tells_a_touched_file_from_a_replaced_one(tmp_path):
    saved = pickle.dumps(Corpus(stored.write(tmp_path)))
    edit(tmp_path / "web.bin", bytes)
    assert stored.documents(pickle.loads(saved)) == stored.right_documents()
    edit(tmp_path / "web.bin", CHANGES["same size"])
    with pytest.raises(ValueError, match=r"web\.bin has changed"):
        stored.documents(pickle.loads(saved))


@pytest.mark.parametrize("mmap", [None, False])
@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_manifests_file_replaced_between_two_epochs_workers(tmp_path, context, mmap):
    Corpus(stored.write(tmp_path, stored.LENGTHS[:1000])).save(tmp_path / "web.corpus")
    corpus = Corpus(tmp_path / "web.corpus", mmap=mmap)
    loader = stored.loader(corpus, num_workers=1, multiprocessing_context=context)
    assert len(list(loader)) == len(loader)
    tokens = np.fromfile(tmp_path / "web.bin", "int32")
    tokens[1024:] += 1
    tokens.tofile(tmp_path / "new")
    os.replace(tmp_path / "new", tmp_path / "web.bin")
    with pytest.raises((OSError, ValueError), match=r"web\.bin.* has changed"):
        next(iter(loader))


@pytest.mark.parametrize("mmap", [True, False])
def test_one_moved_offset_in_a_large_index(tmp_path, mmap):
    count, document = len(stored.LENGTHS), 100_000
    stored.write(tmp_path)
    np.memmap(tmp_path / "web.idx", "int64", "r+", 34 + 4 * count, (count,))[document] += 4
    data = Sequences(Corpus(tmp_path, mmap=mmap), 16, shuffle=False)
    assert data[0]["input_ids"].tolist() == list(range(16))
    with pytest.raises(ValueError, match=r"offsets of document (99999|100000) disagree"):
        data[int(stored.LENGTHS[:document].sum()) // 16]
