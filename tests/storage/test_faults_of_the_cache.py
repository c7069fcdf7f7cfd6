"""Whatever befalls the cache's folder costs only requests."""

import json
import os
import random
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import stored
from support.processes import python

READER = """
import os, resource, sys
from shardeck import Corpus
from support import stored
url, cache, trouble = sys.argv[1:]
if trouble == "full":  # A write then fails part-way, as on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
if trouble == "read-only" and os.geteuid() == 0:  # Root may write anywhere.
    Corpus(url)[0]  # its imports come first
    os.seteuid(65534)
print(stored.documents(Corpus(url, cache=cache)))
"""


def read(store, bucket, cache, lengths=stored.LENGTHS):
    """Checks the documents, and gives the requests for the index that followed the opening."""
    corpus = stored.opened(store, bucket.url("web"), cache)
    store.proxy.reset_counts()
    assert stored.documents(corpus) == stored.right_documents(lengths)
    return store.proxy.counts().keys.get(f"{bucket.name}/web.idx", 0)


def read_in_another_process(store, bucket, cache, trouble=""):
    printed = python("-c", READER, bucket.url("web"), cache, trouble, **store.environment)
    assert json.loads(printed) == stored.right_documents()


def flip_bits(file):
    content, draws = bytearray(file.read_bytes()), random.Random(0)
    for _ in range(len(content) // 100):
        content[draws.randrange(len(content))] ^= 4
    file.write_bytes(content)


def put_in_its_place(make):
    def damage(file):
        file.unlink()
        make(file)

    return damage


MENDABLE = {
    "bits": flip_bits,
    "zeros": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "shifted": lambda file: file.write_bytes(file.read_bytes()[8:]),
    "no folder": lambda file: shutil.rmtree(file.parent),
}
LASTING = {"a folder": put_in_its_place(os.mkdir), "a pipe": put_in_its_place(os.mkfifo)}


@pytest.mark.timeout(60, method="thread")  # a pipe can block where no signal reaches
@pytest.mark.parametrize("damage", MENDABLE | LASTING)
def test_a_damaged_cache(store, web_bucket, tmp_path, damage):
    assert read(store, web_bucket, tmp_path / "cache") > 0
    for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
        (MENDABLE | LASTING)[damage](file)
    assert read(store, web_bucket, tmp_path / "cache") > 0
    if damage in MENDABLE:
        assert read(store, web_bucket, tmp_path / "cache") == 0


def test_a_cache_that_cannot_be_made(store, web_bucket, tmp_path):
    (tmp_path / "file").touch()
    assert read(store, web_bucket, tmp_path / "file/cache") > 0


def test_a_full_cache(store, web_bucket, tmp_path):
    read_in_another_process(store, web_bucket, tmp_path, "full")
    assert 0 < read(store, web_bucket, tmp_path) < read(store, web_bucket, None)


def test_a_read_only_cache(store, web_bucket):
    with tempfile.TemporaryDirectory() as cache:  # another user cannot enter tmp_path
        os.chmod(cache, 0o555)
        read_in_another_process(store, web_bucket, cache, "read-only")
        assert os.listdir(cache) == []


def test_two_processes_fill_a_cache_for_a_third(store, web_bucket, tmp_path):
    store.proxy.set(delay=0.01)  # so that they overlap
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: read_in_another_process(store, web_bucket, tmp_path), range(2)))
    assert read(store, web_bucket, tmp_path) == 0


def with_other_middle():
    """Their index has the same size, start and end, and fits the same tokens."""
    lengths = stored.LENGTHS.copy()
    lengths[5000:-5000] = lengths[5000:-5000][::-1].copy()
    return lengths


def test_a_replaced_index_is_not_served_from_the_cache(store, web_folder, tmp_path):
    bucket, lengths = store.bucket(web_folder), with_other_middle()
    read(store, bucket, tmp_path / "cache")
    bucket.put("web.idx", (stored.write(tmp_path, lengths) / "web.idx").read_bytes())
    assert read(store, bucket, tmp_path / "cache", lengths) > 0


def test_an_index_of_the_same_name_in_another_bucket_is_not_served(store, web_bucket, tmp_path):
    lengths = with_other_middle()
    other = store.bucket(stored.write(tmp_path, lengths))
    read(store, web_bucket, tmp_path / "cache")
    read(store, other, tmp_path / "cache", lengths)
