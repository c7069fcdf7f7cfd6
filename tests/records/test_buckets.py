import copy
import json
import warnings
import zlib
from itertools import islice

import pytest
from support.command import ask
from support.shards import number_of, numbers_in, write_mds, write_tars

from shardeck import DataLoader, DistributedSampler, MixtureSampler, Records
from shardeck._base import costs
from shardeck._files import manifests
from shardeck._sources import Draws

SIZE = 25_000


@pytest.fixture(scope="module")
def site(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_tars(folder / "tar", [192, 192], size=SIZE)
    write_mds(folder / "mds", [192, 192], first=1000, size=SIZE)
    Records(folder / "tar").save(folder / "tar.records")
    return folder, store.bucket(folder)


@pytest.fixture
def remote(store, site):
    return lambda name, **more: Records(site[1].url(name), None, store.storage_options, **more)


def test_tars_in_a_bucket_are_indexed_once(store, site, remote, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=f"download them all. Run `shardeck index {site[1].url()}"):
        remote("tar")
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    store.proxy.reset_counts()
    size = ask(f"index {site[1].url('tar/')} --save {tmp_path}/a.records")["bytes"]
    assert store.proxy.counts().bytes < 1.01 * size
    assert Records(tmp_path / "a.records")[200] == Records(site[0] / "tar")[200]


@pytest.mark.parametrize("name", ["tar.records", "mds"])
def test_a_bucket_gives_the_same_batches_and_state_through_faults(store, site, remote, name):
    near, far = (DataLoader(r, 32, shuffle=True) for r in (Records(site[0] / name), remote(name)))
    with store.proxy.faults(unavailable=0.02, cut_short=0.02):
        assert list(far) == list(near)
    assert far.state_dict() == near.state_dict()
    assert far.read_stats()["retries"] > 0


def test_spawned_workers_read_ahead(remote):
    data = remote("mds").select(range(64))
    (ticket,) = copy.copy(data._shardeck_source).will_need(Draws.of([0], 1))
    assert not ticket.was_used
    loader = DataLoader(data, 8, num_workers=1, multiprocessing_context="spawn")
    assert numbers_in(loader) == [list(range(n, n + 8)) for n in range(1000, 1064, 8)]


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_large_table_is_read_in_small_pages_unless_they_are_kept(store, tmp_path, has_cache):
    folder, count = tmp_path / "data", 2**18 + 1
    written = write_tars(folder, [3, 1])
    Records(folder).save(path := folder / "a.records")
    facts = json.loads(path.read_text().partition("\n")[2])
    rows, table = facts.pop("files"), folder / facts["table"]["path"]
    rows[1][4:6], facts["bounds"][1] = [count] * 2, 3 + count  # The shard that is never read.
    table.write_bytes(content := table.read_bytes() + bytes(4 * count))
    facts["table"] |= {"size": len(content), "checksum": zlib.crc32(content[:4096])}
    manifests.write(str(path), 2, facts, rows)
    cache = tmp_path / "cache" if has_cache else None
    data = Records(store.bucket(folder).url("a.records"), None, store.storage_options, cache)
    loader = DataLoader(data, 1, read_ahead=0)
    assert loader.peek()["jpg"] == [written[0]["jpg"]]
    # The starts of two files, a page, and the record.
    assert loader.read_stats()["bytes"] == 2 * 4096 + (32768 if has_cache else 1024) + 4096
    assert len(list(tmp_path.glob("cache/*"))) == has_cache


def test_opening_a_manifest_is_one_request(store, remote):
    remote("tar.records")
    assert store.proxy.counts().requests == 1


def test_a_chunk_is_one_request(remote):
    data = remote("tar.records")
    loader = DataLoader(data, 32, sampler=DistributedSampler(data, chunk=16))
    assert sorted(n for batch in numbers_in(loader) for n in batch) == list(range(384))
    # Each of the three files is checked, the table is read, and two chunks may span shards.
    assert loader.read_stats()["requests"] <= 384 // 16 + 3 + 1 + 2


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_mixture_fetches_only_what_it_draws(store, remote, ranks):
    tar_record = 2 * 1536 + 25_088 + 512
    sources, drawn, requests = [remote("tar.records"), remote("mds")], 0, 0
    store.proxy.reset_counts()
    for rank in range(ranks):
        mix = MixtureSampler(sources, [1, 1], 384, chunk=16, num_replicas=ranks, rank=rank)
        loader = DataLoader(mix.concat().map(number_of), 128, sampler=mix)
        drawn += sum(tar_record if n < 1000 else SIZE for batch in loader for n in batch)
        requests += loader.read_stats()["requests"]
    assert drawn < store.proxy.counts().bytes < 1.02 * drawn
    assert requests < 384 / 7


def test_large_batches_wait_for_the_first(remote, monkeypatch):
    events, data = [], remote("mds")
    for name in ("will_need", "fetch"):
        method = getattr(data._shardeck_source, name)
        noting = lambda draws, name=name, method=method: events.append(name) or method(draws)  # noqa: E731
        monkeypatch.setattr(data._shardeck_source, name, noting)
    next(iter(DataLoader(data, 96)))
    assert events == ["will_need"] * 2 + ["fetch"] + ["will_need"] * 2


def test_an_outage_is_never_replaced(store, site):
    options = store.storage_options | {"retry_seconds": 0}
    data = Records(site[1].url("mds"), None, options).map(number_of, on_error="replace")
    loader = DataLoader(data, 4, read_ahead=0)
    batches = iter(loader)
    with store.proxy.faults(unavailable=1), pytest.raises(ConnectionError):
        next(batches)
    assert [batch.tolist() for batch in islice(batches, 1)] == [[1000, 1001, 1002, 1003]]
    assert loader.read_stats()["replaced"] == 0


def test_the_cost_of_a_full_shuffle_is_told_once(site, remote, monkeypatch):
    monkeypatch.setattr(costs, "_DOLLARS_A_REQUEST", 0.01)
    data, mix = (
        remote("mds"),
        MixtureSampler([remote("mds"), remote("tar.records")], [1, 1], chunk=2),
    )
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        DataLoader(data, 2)
        DataLoader(data, 2, sampler=DistributedSampler(data, chunk=16))
        DataLoader(mix.concat(), 2, sampler=mix)
        DataLoader(Records(site[0] / "mds", mmap=False), 2, shuffle=True)
        assert not told
        DataLoader(data, 2, shuffle=True)
        DataLoader(data, 2, shuffle=True)
    (note,) = told
    assert "384 a lap, or $3.84" in str(note.message)
