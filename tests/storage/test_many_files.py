"""More files than a process may map or keep open, and splits that share them."""

import copy
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from support import corpora
from support.corpora import as_lists, numbered
from support.processes import python

from shardeck import Corpus, Sequences

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

# Seven originals, since ext4 allows a file only 65,000 links.
PREFIXES, ORIGINALS = 100_000, 7
READER = """
import glob, json, os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
import numpy as np
from shardeck import Corpus, Sequences

def sequences(corpus):
    ways = (Sequences(corpus, 8, shuffle=shuffle) for shuffle in (True, "cuts"))
    batches = (data.__getitems__(range(0, 49_000, 1000)) for data in ways)
    return [[item["input_ids"].tolist() for item in items] for items in batches]

listed = Corpus(sorted(glob.glob(f"{sys.argv[1]}/*.idx")))  # Links need a list.
first_tokens = [int(listed[at][0]) for at in range(0, len(listed), 2)]
listed.save(sys.argv[2])
assert sequences(Corpus(sys.argv[2], mmap=False)) == sequences(listed)
maps = len(open("/proc/self/maps").readlines())
print(json.dumps([first_tokens, maps, len(os.listdir("/proc/self/fd"))]))
"""


@pytest.fixture
def many_prefixes(tmp_path):
    folder = tmp_path / "many"
    folder.mkdir()
    for at in range(ORIGINALS):
        corpora.megatron(tmp_path / f"{at}", [[at], [7, 8, 9]])
    for at in range(PREFIXES):
        for suffix in ("bin", "idx"):
            os.link(f"{tmp_path}/{at % ORIGINALS}.{suffix}", f"{folder}/{at:06}.{suffix}")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
def test_100_000_prefixes_are_read_within_the_default_limits(tmp_path, many_prefixes):
    output = python("-c", READER, many_prefixes, tmp_path / "many.corpus")
    first_tokens, maps, open_files = json.loads(output)
    assert first_tokens == [at % ORIGINALS for at in range(PREFIXES)]
    # The user's own libraries and connections need room too.
    assert maps < 65_530 * 0.6
    assert open_files < 1024 * 0.55


def holders_of(folder):
    """How many maps and descriptors this process has of the folder's files."""
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    lines = [*Path("/proc/self/maps").read_text().splitlines(), *links]
    return sum(f"{folder}/" in line for line in lines)


DOCUMENTS = numbered([3] * 40)
COPIES = {
    "as they are": lambda splits: splits,
    "deep copies": lambda splits: list(map(copy.deepcopy, splits)),
    "pickled together": lambda splits: pickle.loads(pickle.dumps(splits)),
    "pickled apart": lambda splits: [pickle.loads(pickle.dumps(split)) for split in splits],
    "pickled apart, in Sequences": lambda splits: [
        pickle.loads(pickle.dumps(Sequences(split, 2))).corpus for split in splits
    ],
}


@pytest.mark.parametrize("mmap", [None, False])
@pytest.mark.parametrize("how", COPIES)
def test_splits_share_one_opening(tmp_path, how, mmap):
    for at in range(2):
        corpora.megatron(tmp_path / f"{at}", DOCUMENTS[at * 20 :][:20])
    splits = COPIES[how](Corpus(tmp_path, mmap=mmap).split([1] * 10))
    assert [document for split in splits for document in as_lists(split)] == DOCUMENTS
    assert 0 < holders_of(tmp_path) <= 4
    del splits
    assert holders_of(tmp_path) == 0


def test_a_file_that_is_larger_than_memory_is_not_copied(tmp_path):
    with open(tmp_path / "huge.bin", "wb") as file:
        file.seek(2**40 - 2)
        file.write(b"\7\0")
    assert Corpus(tmp_path, dtype="uint16")[0][-2:].tolist() == [0, 7]
