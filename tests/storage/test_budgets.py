"""Reads keep within their memory and their descriptors, and neighbours share a request."""

import json
import os
import sys
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest
from support import corpora, stored
from support.processes import python
from support.proxy import running_proxy
from torch.utils.data import Subset

from shardeck import Corpus, DataLoader, Sequences
from shardeck._sources import Draws

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MIB = 2**20


@pytest.mark.parametrize(
    ("rows", "requests"), [([7, 5, 8, 6], 1), ([5, 6, 9, 10], 2), ([5, 5], 1), ([1, 3, 5], 3)]
)
def test_adjacent_ranges_of_a_batch_are_one_request(store, tmp_path, rows, requests):
    path = corpora.npy(tmp_path / "a", [np.arange(10_000)])
    corpus = stored.opened(store, store.bucket(tmp_path).url(path.name))
    loader = DataLoader(Subset(Sequences(corpus, 16, shuffle=False), rows), len(rows))
    (batch,) = loader
    assert batch["targets"].tolist() == [list(range(16 * at + 1, 16 * at + 17)) for at in rows]
    stats = loader.read_stats()
    assert stats["requests"] - stats["retries"] == requests


def test_a_bad_row_that_was_read_ahead_fails_no_other(store, tmp_path):
    count, document = len(stored.LENGTHS), 100_000
    stored.write(tmp_path)
    np.memmap(tmp_path / "web.idx", "int64", "r+", 34 + 4 * count, (count,))[document] += 4
    data = Sequences(stored.opened(store, store.bucket(tmp_path).url("web")), 16, shuffle=False)
    store.proxy.set(delay=0.1)  # so that the reads are still under way
    bad = int(stored.LENGTHS[:document].sum()) // 16

    source = data._shardeck_source
    _tickets = source.will_need(Draws(np.array([1, bad, 2])))
    assert [int(data[row]["input_ids"][0]) for row in (1, 2)] == [16, 32]
    with pytest.raises(ValueError, match="disagree"):
        data[bad]


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory):
    """Two million documents, which are a hole in their file."""
    folder = tmp_path_factory.mktemp("long")
    lengths = np.random.default_rng(0).integers(100, 1200, 2_000_000)
    corpora.megatron_index(folder / "web", lengths, "uint16")
    with open(folder / "web.bin", "wb") as tokens:
        tokens.truncate(2 * int(lengths.sum()))
    return folder / "web"


@pytest.mark.parametrize(("workers", "budget", "ahead"), [(0, 16, 4), (2, 16, 2), (0, 1, 0)])
def test_a_rank_reads_ahead_as_far_as_its_budget_goes(
    long_rows, monkeypatch, workers, budget, ahead
):
    monkeypatch.setenv("SHARDECK_READ_AHEAD_MIB", str(budget))
    data = Sequences(Corpus(f"{long_rows}.bin", mmap=False), MIB, shuffle="cuts")
    loader = DataLoader(data, shuffle=True, num_workers=workers, read_ahead=100)
    assert len(list(islice(loader, 20))) == 20
    # The index is at most 19 rows' worth, and torch's workers prefetch two batches each.
    assert 20 <= loader.read_stats()["bytes"] // (2 * MIB) <= 20 + 19 + 2 * workers + ahead


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "1G", "9" * 30])
def test_a_bad_budget(long_rows, monkeypatch, value):
    monkeypatch.setenv("SHARDECK_READ_AHEAD_MIB", value)
    with pytest.raises(ValueError, match=f"SHARDECK_READ_AHEAD_MIB must be .* got '{value}'"):
        next(iter(DataLoader(Sequences(Corpus(long_rows, mmap=False), 16))))


MEMORY = """
import re, sys, time, shardeck
def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
data = shardeck.Sequences(shardeck.Corpus(sys.argv[1], mmap=False), 2**20, packing="best_fit")
batches = iter(shardeck.DataLoader(data, shuffle=True))
before = status("VmRSS")
for _ in range(120):
    next(batches)
    time.sleep(0.01)
print(status("VmHWM") - before)
"""


@on_linux
@pytest.mark.slow
def test_rows_of_a_million_tokens_stay_within_the_budget(long_rows):
    index, batch = os.path.getsize(f"{long_rows}.idx") // MIB, 3 * 8
    assert int(python("-c", MEMORY, long_rows)) < 256 + index + batch


LIMITED = """
import json, os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, int(sys.argv[1])))
import shardeck
def count():
    return len(os.listdir("/proc/self/fd"))
"""
ENDPOINTS = """
far = [shardeck.Corpus(sys.argv[2], storage_options={"endpoint": url}) for url in sys.argv[3:]]
sources, most, totals = [shardeck.Sequences(corpus, 16, shuffle="cuts") for corpus in far], 0, []
mix = shardeck.MixtureSampler(sources, [1] * 4)
loaders = [shardeck.DataLoader(data, 300, shuffle=True, read_ahead=0) for data in sources]
for loader in [*loaders, shardeck.DataLoader(mix.concat(), 300, sampler=mix, read_ahead=1)]:
    totals.append(int(next(iter(loader))["input_ids"].sum()))
    most = max(most, count())
print(json.dumps([totals[:4], most]))
"""


@on_linux
@pytest.mark.slow
def test_four_endpoints_under_a_limit_of_1024(store, web_folder):
    with ExitStack() as running:
        proxies = [running.enter_context(running_proxy(store.server.port)) for _ in range(4)]
        for proxy in proxies:
            proxy.serve("web", web_folder)
            proxy.set(delay=0.15)
        endpoints = [f"http://127.0.0.1:{proxy.port}" for proxy in proxies]
        output = python("-c", LIMITED + ENDPOINTS, 1024, "s3://web/web", *endpoints)
        assert min(proxy.counts().most_at_once for proxy in proxies) > 128
    data = Sequences(Corpus(web_folder / "web"), 16, shuffle="cuts")
    totals, most = json.loads(output)
    assert totals == [int(next(iter(DataLoader(data, 300, True)))["input_ids"].sum())] * 4
    assert most < 1024 * 0.55


FILES = """
import glob, psutil
paths = sorted(glob.glob(sys.argv[2] + "/*.npy"))
data = shardeck.Sequences(shardeck.Corpus(paths, mmap=False), 16)
first = [batch["input_ids"].tolist() for batch in shardeck.DataLoader(data, 64)]
kept = {file.path for file in psutil.Process().open_files()} & set(paths)
list(map(os.remove, paths))
assert [batch["input_ids"].tolist() for batch in shardeck.DataLoader(data, 64)] == first
print(len(kept), max(os.open(os.devnull, os.O_RDONLY) for _ in range(400)))
"""


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(("files", "hard_limit"), [(444, 1024), (2000, 4096)])
def test_files_stay_open_where_the_hard_limit_allows(tmp_path, files, hard_limit):
    for number in range(files):
        corpora.npy(tmp_path / f"{number:04}", [np.arange(40) + number])
    kept, highest = map(int, python("-c", LIMITED + FILES, hard_limit, tmp_path).split())
    assert kept == files
    assert highest < 1024  # The program's own descriptors still suit select.
