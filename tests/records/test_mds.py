import json
import pickle
import struct

import pytest
from support.shards import mds_shard, write_mds, write_tars

from shardeck import DistributedSampler, Records


@pytest.mark.parametrize("mmap", [None, True, False])
def test_records_need_no_index_of_ours(tmp_path, mmap):
    written = write_mds(tmp_path, [3, 1, 1500])
    for given in (tmp_path, tmp_path / "index.json", tmp_path / "*.mds"):
        assert Records(given, mmap=mmap).__getitems__(range(1504)) == written


def test_values_are_decoded_and_nothing_is_unpickled(tmp_path):
    columns = [
        ("n", "int", 8),
        ("t", "str", None),
        ("a", "ndarray:int16", None),
        ("p", "pkl", None),
    ]
    row = struct.pack("<q", -5), "é".encode(), b"\x08\x01\x02\x03\x00\x04\x00", pickle.dumps(7)
    (tmp_path / "0.mds").write_bytes(mds_shard(columns, [row, (row[0], b"\xff", *row[2:])]))
    records = Records(tmp_path / "0.mds")
    first = records[0]
    assert first.pop("a").tolist() == [[3, 4]]
    assert first == {"__key__": "0/0", "n": -5, "t": "é", "p": row[3]}
    with pytest.raises(ValueError, match=r"record 1 of .*0\.mds is damaged: its column 't'"):
        records[1]
    assert Records(tmp_path / "0.mds", ["n"])[1] == {"__key__": "0/1", "n": -5}
    with pytest.raises(ValueError, match=r"fields has 'x', but .*0\.mds has only n, t, a, p"):
        Records(tmp_path / "0.mds", ["x"])


def test_shards_may_differ_in_their_columns(tmp_path):
    (tmp_path / "0.mds").write_bytes(mds_shard([("a", "str", None)], [[b"x"]]))
    (tmp_path / "1.mds").write_bytes(mds_shard([("b", "uint8", 1)], [[b"\7"]]))
    Records(tmp_path / "*.mds").save(tmp_path / "both.records")
    records = pickle.loads(pickle.dumps(Records(tmp_path / "both.records")))
    assert list(records) == [{"__key__": "0/0", "a": "x"}, {"__key__": "1/0", "b": 7}]


def test_state_tells_apart_shards_whose_records_all_have_one_size(tmp_path):
    paths = [tmp_path / "0.mds", tmp_path / "1.mds"]
    for number, path in enumerate(paths):
        path.write_bytes(mds_shard([("n", "uint8", 1)], [[bytes([number])]] * 2000))
    state = DistributedSampler(Records(paths)).state_dict()
    with pytest.raises(ValueError, match="Its shards, their order"):
        DistributedSampler(Records(paths[::-1])).load_state_dict(state)


def test_a_lost_or_damaged_index(tmp_path):
    written = write_mds(tmp_path, [2, 2])
    for text in ("", "[]", '{"shards": [{"format": "csv"}]}', '{"shards": [7]}'):
        (tmp_path / "index.json").write_text(text)
        with pytest.raises(ValueError, match=rf"index\.json is not an .* open {tmp_path}/\*\.mds"):
            Records(tmp_path)
    (tmp_path / "index.json").unlink()
    with pytest.raises(ValueError, match=rf"no index\.json, .* open {tmp_path}/\*\.mds"):
        Records(tmp_path)
    assert list(Records(f"{tmp_path}/*.mds")) == written


@pytest.mark.parametrize(
    ("now", "words"),
    [
        ([2], r"lists \S*00001.mds, which is missing"),
        ([2, 2, 2], r"does not list \S*00002.mds"),
        ([2, 3], r"00001.mds is stale: it counts 2 records"),
    ],
)
def test_a_stale_index(tmp_path, now, words):
    write_mds(tmp_path / "then", [2, 2])
    write_mds(tmp_path / "now", now)
    (tmp_path / "then/index.json").replace(tmp_path / "now/index.json")
    with pytest.raises(ValueError, match=words):
        Records(tmp_path / "now")


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    write_mds(tmp_path, [1])
    index = json.loads((tmp_path / "index.json").read_text())
    index["shards"][0]["raw_data"]["basename"] = "../shard.00000.mds"
    (tmp_path / "index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="leaves its folder"):
        Records(tmp_path)


def test_sizes_that_cannot_be(tmp_path):
    write_mds(tmp_path, [3])
    whole = (path := tmp_path / "shard.00000.mds").read_bytes()
    for content, words in (
        (whole[:-1], "is truncated"),
        (b"\xff\xff\xff\x7f" + whole[4:], "claims 2,147,483,647 records"),
        (b"", "it is empty"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"00000.mds .*{words}"):
            Records(path)
    with open(path, "wb") as file:
        file.write(whole)
        file.truncate(2**32 + len(whole))
    with pytest.raises(ValueError, match=r"00000.mds has .* wrapped at 4 GiB"):
        Records(path)


def test_the_two_kinds_are_opened_apart(tmp_path):
    write_mds(tmp_path / "a", [1])
    write_tars(tmp_path / "b", [1])
    with pytest.raises(ValueError, match="open each kind as its own Records"):
        Records([tmp_path / "a", tmp_path / "b"])
