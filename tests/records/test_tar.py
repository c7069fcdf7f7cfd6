"""Each trouble that a tar may have gives the right records, or names the shard and the member."""

import gzip
import json
import tarfile
from pathlib import Path

import pytest
from support.shards import members_of, record, special, write_mds, write_tar, write_tars

from shardeck import Corpus, DataLoader, Records, Sequences
from shardeck._files import manifests

TWO = [record(0), record(1)]


@pytest.mark.parametrize("mmap", [None, True, False])
def test_uneven_and_empty_shards(tmp_path, mmap):
    written = write_tars(tmp_path, [7, 0, 1, 30])
    records = Records(tmp_path, mmap=mmap)
    assert list(records) == written
    assert records.__getitems__([37, 0, 7, 7]) == [written[at] for at in (37, 0, 7, 7)]
    assert records[-1] == written[-1]
    assert records.origin(8) == (str(tmp_path / "00003.tar"), 0)


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_names(tmp_path, format):
    long = "d" * 120 + "/" + "é" * 30
    members = [(f"{long}.JPG", b"1"), (f"{long}.seg.png", b""), ("v1.2/a\nb.txt", b"3")]
    members += [("./x.txt", b"4"), ("caf\udce9.txt", b"5" * 512)]
    assert list(Records(write_tar(tmp_path / "a.tar", members, format))) == [
        {"__key__": long, "jpg": b"1", "seg.png": b""},
        {"__key__": "v1.2/a\nb", "txt": b"3"},
        {"__key__": "./x", "txt": b"4"},
        {"__key__": "caf\udce9", "txt": b"5" * 512},
    ]


def test_members_of_no_record_are_passed_over(tmp_path):
    strays = [("README", b"x" * 9000), ("._000000.txt", b"x"), ("d/.DS_Store", b"x")]
    strays += [("__meta__/a.json", b"x"), special("v1.0", tarfile.DIRTYPE)]
    strays += [special("latest", tarfile.SYMTYPE, "v1.0")]
    members = [each for member in members_of(TWO) for each in (*strays, member)] + strays
    assert list(Records(write_tar(tmp_path / "a.tar", members))) == TWO


def test_keys_may_repeat_and_never_join_across_shards(tmp_path):
    write_tar(tmp_path / "0.tar", members_of([*TWO, TWO[0]]))
    write_tar(tmp_path / "1.tar", [("000000.cls", b"7")])
    assert list(Records(tmp_path)) == [*TWO, TWO[0], {"__key__": "000000", "cls": b"7"}]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("a.jpg", b"1"), ("a.JPG", b"2")], '"a.JPG" comes twice'),
        ([("a.jpg", b"1"), ("b.jpg", b"2"), ("a.txt", b"3")], '"a.txt" lies apart'),
        ([*members_of(TWO), ("000000.txt", b"new")], '"000000.txt" lies apart'),
        ([("a.jpg", b"1"), special("b.jpg", tarfile.LNKTYPE, "a.jpg")], '"b.jpg" is a link'),
        ([special("b.jpg", tarfile.SYMTYPE, "/data/b.jpg")], '"b.jpg" is a link'),
        ([(f"im.{n}.jpg", b"") for n in range(4097)], '"im.4096.jpg" is in a record of over'),
    ],
)
def test_members_that_make_no_sound_record(tmp_path, members, words):
    with pytest.raises(ValueError, match=f"in {tmp_path}/a.tar, the member {words}"):
        Records(write_tar(tmp_path / "a.tar", members, tarfile.GNU_FORMAT))


def test_a_shard_that_is_cut_anywhere_is_refused(tmp_path):
    path = write_tar(tmp_path / "a.tar", members_of(TWO))
    whole = path.read_bytes()
    for size in range(0, 4 * 2048 + 512, 128):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"a\.tar.*(empty|was not closed)"):
            Records(path)
    path.write_bytes(whole[: 3 * 2048])
    with pytest.raises(ValueError, match=r'"000001.jpg" is not followed by the archive'):
        Records(path)


def test_what_follows_the_end_is_not_lost(tmp_path):
    path = write_tar(tmp_path / "a.tar", members_of(TWO))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(ValueError, match=r'"000001.txt" is followed by zeros and then more'):
        Records(path)


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
@pytest.mark.parametrize("size", [2**40, 2**64 - 1])
def test_a_huge_size_is_refused(tmp_path, kind, size):
    info = special("a.jpg", kind)
    info.size = size
    (tmp_path / "a.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT) + bytes(4096))
    with pytest.raises(ValueError, match=rf"a\.tar .*claims {size} bytes"):
        Records(tmp_path)


def test_a_compressed_shard_is_refused_with_the_way_to_unpack_it(tmp_path):
    write_tars(tmp_path, [2, 2])
    packed = gzip.compress((plain := tmp_path / "00001.tar").read_bytes())
    (tmp_path / "00001.tar.gz").write_bytes(packed)
    assert len(Records(tmp_path)) == 4
    plain.unlink()
    for given in (tmp_path, tmp_path / "*.tar", tmp_path / "*.gz", f"{plain}.gz"):
        with pytest.raises(ValueError, match=f"with gunzip {plain}.gz$"):
            Records(given)
    plain.write_bytes(packed)
    with pytest.raises(ValueError, match=r"00001.tar is .* compressed with gzip. Unpack it"):
        Records(tmp_path)


def test_ways_to_name_shards(tmp_path):
    written = write_tars(tmp_path, [1] * 12)
    for given in ("*.tar", "*", "0*", "{00000..00011}.tar", "."):
        assert list(Records(f"{tmp_path}/{given}")) == written
    assert list(Records(f"{tmp_path}/0000{{3,1}}.tar")) == [written[3], written[1]]
    with pytest.raises(FileNotFoundError, match=r"00012.tar"):
        Records(f"{tmp_path}/{{00000..00012}}.tar")
    with pytest.raises(ValueError, match="not 100,000,000,000"):
        Records(f"{tmp_path}/{{0..99999999999}}.tar")
    with pytest.raises(ValueError, match="named twice"):
        Records([tmp_path, tmp_path / "00003.tar"])
    with pytest.raises(ValueError, match="open it with Records"):
        Corpus(tmp_path / "00003.tar")


@pytest.mark.parametrize(
    ("name", "words"),
    [("00001.tar.part", "unfinished"), ("00001.bak", "gap"), ("other-1.tar", "differ in more")],
)
def test_a_folder_must_be_one_whole_set(tmp_path, name, words):
    write_tars(tmp_path, [1, 1, 1])
    (tmp_path / "00001.tar").rename(tmp_path / name)
    with pytest.raises(ValueError, match=words):
        Records(tmp_path)
    assert len(Records([tmp_path / "00000.tar", tmp_path / "00002.tar"])) == 2


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_shard_under_two_names_must_be_listed(tmp_path, link):
    written = write_tars(tmp_path, [2, 0])
    link(tmp_path / "00002.tar", tmp_path / "00001.tar")  # which has nothing to repeat
    (tmp_path / "00003.tar").write_bytes((tmp_path / "00000.tar").read_bytes())
    assert list(Records(tmp_path)) == written * 2
    link(tmp_path / "00004.tar", tmp_path / "00000.tar")
    for given in (tmp_path, tmp_path / "*.tar", tmp_path / "{00000..00004}.tar", [tmp_path]):
        with pytest.raises(ValueError, match=r"00004.tar is \S*00000.tar\. .* as a list"):
            Records(given)
    assert list(Records(sorted(tmp_path.iterdir()))) == written * 3


def test_a_folder_under_two_names_is_refused(tmp_path):
    written = write_mds(tmp_path / "a", [3])
    (tmp_path / "b").symlink_to(tmp_path / "a")
    with pytest.raises(ValueError, match="records would be read twice"):
        Records([tmp_path / "a", tmp_path / "b"])
    assert list(Records([tmp_path / name / "shard.00000.mds" for name in "ab"])) == written * 2


def test_a_run_of_records_leaves_no_rest_of_a_corpus(tmp_path):
    write_tars(tmp_path, [3])
    corpus = Corpus.write(tmp_path / "web", [range(20)], "uint16")
    with pytest.raises(ValueError, match=r"knows no corpus\. .* leave after out"):
        Sequences(corpus, 4, after=DataLoader(Records(tmp_path)).state_dict())


def test_a_validation_set_does_not_join_training(tmp_path):
    paths = [write_tar(tmp_path / f"{role}-0.tar", members_of(TWO)) for role in ("train", "val")]
    with pytest.raises(ValueError, match=r"val-0.tar may be held out"):
        Records(paths)


def test_fields(tmp_path):
    path = write_tar(tmp_path / "a.tar", [*members_of(TWO), ("README.md", b"")])
    records = Records(path, fields=["txt", "__key__"])
    assert records[1] == {"__key__": "000001", "txt": b"1"}
    with pytest.raises(ValueError, match=f"'README' of {path} has no field 'txt', only md"):
        records[2]
    with pytest.raises(ValueError, match=r"has jpg, txt, but the record 'README' of .* has md"):
        next(iter(DataLoader(Records(path), 3)))
    with pytest.raises(TypeError, match=r"fields must be a list .* got 'jpg'"):
        Records(path, "jpg")


def test_a_set_that_is_too_large_to_map_is_read_directly(tmp_path):
    written = write_tars(tmp_path, [9, 1], size=70_000)
    Records(tmp_path).save(manifest := tmp_path / "small.records")
    facts = json.loads(manifest.read_text().partition("\n")[2])
    rows = facts.pop("files")
    rows[1][6] = 9 << 30  # The shard that is never read.
    manifests.write(str(tmp_path / "large.records"), 2, facts, rows)
    for name in ("large", "small"):
        records = Records(tmp_path / f"{name}.records")
        for _ in range(2):  # The second time, the file is open.
            assert records.__getitems__(range(9)) == written[:9]
        assert (f"{tmp_path}/00000.tar" in Path("/proc/self/maps").read_text()) == (name == "small")


def test_a_large_set_is_refused_with_the_command(tmp_path):
    write_tars(tmp_path, [1])
    with open(tmp_path / "00000.tar", "ab") as file:
        file.truncate(5 << 30)
    with pytest.raises(ValueError, match=f"5.0 GiB .* `shardeck index {tmp_path} --save"):
        Records(tmp_path)
