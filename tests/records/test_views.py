"""Splits, selections, columns and manifests, and what a saved state knows of them."""

import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.pages import blocks_of
from support.processes import ROOT, TESTS
from support.shards import number_of, numbers_in, record, write_mds, write_tar, write_tars

import shardeck
from shardeck import Corpus, DataLoader, DistributedSampler, MixtureSampler, Records, gather

FIXTURE = TESTS / "fixtures/manifest_v2"
either_kind = pytest.mark.parametrize("write", [write_tars, write_mds])


def state_of(data):
    return DataLoader(data, 2, shuffle=True).state_dict()


@either_kind
def test_views_keep_their_records_and_their_state_when_saved_moved_or_pickled(tmp_path, write):
    written = write(tmp_path / "here/shards", [10, 20, 10])
    records, chosen = Records(tmp_path / "here/shards"), [39, 3, 3, 12, 9]
    train, valid = records.split("9,1", by="file")
    views = [
        (records, range(40)),
        (records.split([3, 1])[1], range(30, 40)),
        (valid, [9, 28, 29, 39]),
        (train.select(np.arange(36) % 9 == 0), [0, 10, 19, 30]),
        (records.select(chosen), chosen),
        (records.select(chosen).split("9,1", by="file")[1], [39, 9]),
        (records.select([5, 4, 3, 2]).split("1,1")[1], [3, 2]),
    ]
    for at, (view, _) in enumerate(views):
        view.save(tmp_path / f"here/{at}.records")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    for at, (view, numbers) in enumerate(views):
        moved = Records(tmp_path / f"there/{at}.records")
        assert moved.origin(0)[0].startswith(f"{tmp_path}/there/")
        for same in (view, moved, pickle.loads(pickle.dumps(view))):
            assert list(same) == [written[number] for number in numbers]
            assert state_of(same) == state_of(view)


@either_kind
def test_state_refuses_other_shards_or_another_order(tmp_path, write):
    write(tmp_path / "a", [5, 5])
    write(tmp_path / "b", [5, 5], first=1)
    paths = sorted((tmp_path / "a").glob("*[0-9].*"))
    records = Records(paths)
    for saved, other in (
        (records, Records(tmp_path / "b")),
        (records, Records(paths[::-1])),
        records.split("1,1"),
        records.split("1,1", by="file")[:1] + records.split("3,2")[:1],
        (records.select([1, 2]), records.select([1, 3])),
    ):
        with pytest.raises(
            ValueError, match=r"other data: .* Its shards, their order|another order"
        ):
            DataLoader(other, 2, shuffle=True).load_state_dict(state_of(saved))
    DataLoader(Records(paths, ["txt"]), 2, shuffle=True).load_state_dict(state_of(records))


def test_a_mixture_resumes_on_other_ranks_with_workers(tmp_path):
    write_tars(tmp_path / "a", [20, 7])
    write_mds(tmp_path / "b", [9, 9], first=100)
    sources = {"tar": Records(tmp_path / "a"), "mds": Records(tmp_path / "b")}

    def loader(ranks, rank=0, **options):
        mix = MixtureSampler(sources, [2, 1], 60, chunk=3, num_replicas=ranks, rank=rank)
        return DataLoader(mix.concat(), 6 // ranks, sampler=mix, **options)

    whole, first = numbers_in(loader(1)), loader(2)
    next(batches := iter(first)), next(batches)
    ranks = [loader(3, rank, num_workers=int(rank == 1)) for rank in range(3)]
    for each in ranks:
        each.load_state_dict(first.state_dict())
    assert [a + b + c for a, b, c in zip(*map(numbers_in, ranks), strict=True)] == whole[2:]


def test_a_mixture_knows_the_same_shards_again(tmp_path):
    write_tars(tmp_path, [6, 6])
    records = Records(tmp_path)
    MixtureSampler(records.split("1,1", by="file"), [1, 1], max_laps=1)
    with pytest.raises(ValueError, match="some of the same data"):
        MixtureSampler([records, Records(tmp_path / "00001.tar")], [1, 1], max_laps=1)
    old = MixtureSampler({"old": records}, [1], 12)
    list(old)
    with pytest.raises(ValueError, match=r"under a new name .* keep the name$"):
        MixtureSampler({"new": records}, [1], 12).load_state_dict(old.state_dict(), remix=True)


def test_unlike_records_of_two_sources_are_not_stacked(tmp_path):
    write_tars(tmp_path / "a", [1])
    bare = Records(write_tar(tmp_path / "b.tar", [("x.jpg", b"")]))
    both = MixtureSampler([bare, Records(tmp_path / "a")], [1, 1]).concat()
    with pytest.raises(ValueError, match=r"b.tar has jpg, but .*00000.tar has jpg, txt, so"):
        DataLoader(both, 2).peek()


def test_gather_gives_each_key_once(tmp_path):
    written = write_tars(tmp_path, [7])
    loader = DataLoader(Records(tmp_path), 3, shuffle=True)
    keys = [key for batch in loader for key in batch["__key__"]]
    assert gather(keys, loader) == [each["__key__"] for each in written]


def write_parquet(path, numbers, failed=(), name="score"):
    status = ["failed_to_download" if number in failed else "success" for number in numbers]
    keys, scores = [f"{n:06}" for n in numbers], [n / 10 for n in numbers]
    pq.write_table(pa.table({"key": keys, "status": status, name: scores}), path)


def test_columns_are_joined_by_key(tmp_path):
    write_tars(tmp_path, [4, 0, 4])
    write_parquet(tmp_path / "00000.parquet", [0, 77, 1, 2, 3], failed=[77])
    write_parquet(tmp_path / "00002.parquet", [7, 5, 99, 4, 6])
    records = Records(tmp_path)
    train, valid = records.split("3,1", by="file")
    for view in (records, valid, train.select([5, 0, 0]), train.select([5, 1, 3]).split("1,2")[1]):
        assert view.column("score").tolist() == [int(each["txt"]) / 10 for each in view]
    with pytest.raises(KeyError, match="no column 'size', only key, status, score"):
        records.column("size")
    for numbers, words in (([4, 5, 7], "no row for the record '000006'"), ([4, 4], "two rows")):
        write_parquet(tmp_path / "00002.parquet", numbers)
        with pytest.raises(ValueError, match=f"00002.parquet has {words}"):
            records.column("score")
    (tmp_path / "00002.parquet").unlink()
    with pytest.raises(FileNotFoundError, match=r"00002.parquet"):
        records.column("score")


def test_the_readmes_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tars(tmp_path, [100])
    write_parquet(tmp_path / "00000.parquet", range(100), name="similarity")
    Records(tmp_path).save("laion.records")
    (code,) = (code for _, code in blocks_of(ROOT / "README.md") if "Records(" in code)
    given = {"shardeck": shardeck, "decode": number_of, "device": "cpu"}
    exec(code.replace("num_workers=8", "num_workers=1"), given)
    assert sorted(n for batch in given["loader"] for n in batch.tolist()) == list(range(4, 99))


def test_a_manifest_has_one_table_and_refuses_changed_shards(tmp_path):
    write_tars(tmp_path, [3, 3])
    for part in (tmp_path / "00000.tar", tmp_path):
        Records(part).save(tmp_path / "a.records")
    (table,) = tmp_path.glob("a.records.*")
    assert table.stat().st_size == 64 + 4 * 6
    with pytest.raises(ValueError, match=r"manifest of shards: open it with shardeck.Records"):
        Corpus(tmp_path / "a.records")
    with pytest.raises(ValueError, match="path must be a new file or an earlier manifest"):
        Records(tmp_path).save(tmp_path / "00000.tar")
    write_tars(tmp_path, [3, 3], first=1)
    with pytest.raises(ValueError, match=r"00001.tar has changed"):
        Records(tmp_path / "a.records")[4]
    table.unlink()
    with pytest.raises(FileNotFoundError, match=table.name):
        Records(tmp_path / "a.records")[1]


def test_the_stored_format(tmp_path):
    """The fixture must never change."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    states = json.loads((FIXTURE / "states.json").read_text())
    for name, numbers in (("tar", range(3)), ("good", [2, 0]), ("mds", range(3))):
        records = Records(tmp_path / f"{name}.records")
        assert [each["jpg"] for each in records] == [record(n)["jpg"] for n in numbers]
        sampler = DistributedSampler(records, chunk=2)
        sampler.load_state_dict(states[name])
        assert sampler.state_dict() == states[name]
    assert [each.tolist() for each in Corpus(tmp_path / "flat.corpus")] == [[5, 6, 0], [7, 0], [8]]
    for path in tmp_path.glob("*.records*"):
        path.unlink()
    Records(tmp_path / "tar").save(tmp_path / "tar.records")
    Records(tmp_path / "tar").select([2, 0]).save(tmp_path / "good.records")
    Records(tmp_path / "mds").save(tmp_path / "mds.records")
    for path in FIXTURE.glob("*.records*"):
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()
