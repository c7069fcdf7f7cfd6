"""`shardeck index`."""

import gzip
import shutil
import signal
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from support.command import ask, refusal, run
from support.shards import members_of, record, write_tar, write_tars

from shardeck import Corpus, Records, Sequences

# It dies with three shards committed to its journal, and two more added.
KILLED = """
import os, signal, sys
from shardeck._cli import command, journal
add, added = journal.Journal.add, []
def add_and_die(self, *arguments):
    if len(added) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    added.append(add(self, *arguments))
    if len(added) == 3:
        self._own.commit()
journal.Journal.commit = lambda self: None
journal.Journal.add = add_and_die
command.main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def index_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("a.records*")}


def test_it_lists_the_shapes_of_records(tmp_path):
    written = write_tars(tmp_path / "s", [3, 4])
    write_tar(tmp_path / "s/00002.tar", [("README.md", b""), *members_of([record(7)])])
    answer = ask("index s --save a.records")
    assert (answer["shards"], answer["records"]) == (3, 9)
    assert answer["shapes"] == [
        {"fields": "jpg txt", "records": 8, "first": "000000 in 00000.tar"},
        {"fields": "md", "records": 1, "first": "README in 00002.tar"},
    ]
    assert list(Records("a.records"))[:7] == written
    assert "indexing" in run("index s --save a.records")[2]


def test_a_killed_run_goes_on(tmp_path):
    write_tars(tmp_path / "s", range(8))
    ask("index s --save a.records")
    whole = index_in(tmp_path)
    for name in whole:
        (tmp_path / name).unlink()
    command = [sys.executable, "-c", KILLED, "index", "s", "--save", "a.records"]
    assert subprocess.run(command, timeout=60).returncode == -signal.SIGKILL
    assert not (tmp_path / "a.records").exists()
    assert ask("index s --save a.records")["scanned_now"] == 5
    assert index_in(tmp_path) == whole


@pytest.mark.parametrize("numbers", [(0, 1, 2), (1, 2, 3), (1, 3)])
def test_parts_from_several_machines_join_into_the_same_index(tmp_path, numbers):
    write_tars(tmp_path / "one/s", range(9))
    for machine in ("all", *map(str, numbers)):
        shutil.copytree("one", machine)
    ask("index all/s --save all/a.records")
    for number in numbers:
        shutil.move(
            ask(f"index {number}/s --save {number}/a.records --part {number}/3")["part"], "one"
        )
    assert ask("index one/s --save one/a.records")["scanned_now"] == 9 - 3 * len(numbers)
    assert index_in(tmp_path / "one") == index_in(tmp_path / "all")


def test_a_shard_that_changed_meanwhile_is_scanned_again(tmp_path):
    write_tars(tmp_path / "s", [2, 2])
    ask("index s --save a.records --part 1/1")
    written = write_tars(tmp_path / "s", [2, 3])
    assert ask("index s --save a.records")["scanned_now"] == 1
    assert list(Records("a.records")) == written


def test_a_manifests_shards_are_scanned_again(tmp_path):
    write_tars(tmp_path / "s", [2, 2])
    ask("index s --save a.records")
    assert ask("index a.records --save a.records")["changed_shards"] == 0
    written = write_tars(tmp_path / "s", [2, 3])
    assert ask("index a.records --save a.records")["changed_shards"] == 1
    assert list(Records("a.records")) == written
    Records("a.records").select([1]).save("b.records")
    assert "is a selection from" in refusal("index b.records --save b.records")


def test_a_bad_shard_does_not_waste_the_others(tmp_path):
    write_tars(tmp_path / "s", [2, 2])
    (tmp_path / "s/00001.tar").write_bytes(b"")
    ask("index s --save a.records --part 0/2")
    assert "00001.tar is not a tar shard" in refusal("index s --save a.records")
    write_tars(tmp_path / "s", [2, 2])
    assert ask("index s --save a.records")["scanned_now"] == 1


def test_refusals(tmp_path):
    write_tars(tmp_path / "s", [2, 2])
    assert "not a part such as 3/32" in refusal("index s --save a.records --part 4/3")
    assert "must be a new file" in refusal("index s --save s/00000.tar")
    assert "must be local" in refusal("index s --save s3://b/a.records")
    (tmp_path / "a.records.part-1-of-2").write_text("what an upload left")
    assert "part-1-of-2 cannot be used" in refusal("index s --save a.records")
    (tmp_path / "s/00001.tar").write_bytes(b"<html>Not found</html>")
    assert "00001.tar is not a tar shard: it is a web page" in refusal("index s --save b.records")
    write_tar(tmp_path / "none.tar", [("README", b"")])
    assert "there is no record" in refusal("index none.tar --save c.records")
    assert not list(tmp_path.glob("*.records"))


DOCUMENTS = [[300, 301, 9], [302, 9], [303, 304, 305, 9], [306, 307, 9], [308]]


def write_flat(tmp_path, has_lists):
    for number, documents in enumerate((DOCUMENTS[:2], DOCUMENTS[2:])):
        tokens = np.concatenate(documents).astype(np.uint32)
        tokens.tofile(tmp_path / f"ids_{number}.npy")
        (tokens % 2 == 1).tofile(tmp_path / f"mask_{number}.npy")
        ends = np.cumsum([0, *map(len, documents)])
        rows = "".join(f"{a},{b},id\r\n" for a, b in pairwise(ends))
        if has_lists:
            (tmp_path / f"ids_{number}.csv.gz").write_bytes(gzip.compress(rows.encode()))


@pytest.mark.parametrize("has_lists", [True, False])
def test_bare_tokens_get_documents_with_no_copy(tmp_path, has_lists):
    write_flat(tmp_path, has_lists)
    command = "index 'ids_*.npy' --dtype uint32 --loss-masks 'mask_*' --save a.corpus"
    if not has_lists:
        assert "has no .csv.gz that lists its documents: pass --eos" in refusal(command)
        assert "--eos 8 is not among the tokens" in refusal(f"{command} --eos 8")
    answer = ask(command + " --eos 9" * (not has_lists))
    assert answer["documents_from"] == (".csv.gz" if has_lists else "eos")
    corpus = Corpus("a.corpus")
    assert [each.tolist() for each in corpus] == DOCUMENTS
    assert corpus.origin(3) == (str(tmp_path / "ids_1.npy"), 1)
    corpus.select([2, 0]).save("other/b.corpus")
    (row,) = Sequences(Corpus("other/b.corpus"), 8, packing="whole", shuffle=False)
    assert sorted(row["targets"].tolist()) == [-100] * 4 + [9, 9, 301, 305]
    assert ask("corpus a.corpus --check")["check"] == "passed"
    assert "has a document index already" in refusal("index a.corpus --save b.corpus")
    with pytest.raises(ValueError, match="manifest of token files"):
        Records("a.corpus")


def test_a_list_must_cover_its_tokens(tmp_path):
    write_flat(tmp_path, has_lists=True)
    command = "index 'ids_*.npy' --dtype uint32 --loss-masks 'mask_*' --save a.corpus"
    for rows, words in ((b"0,4\n", "no row follows"), (b"0,4\n7,8\n", "the next row starts")):
        (tmp_path / "ids_1.csv.gz").write_bytes(gzip.compress(rows))
        assert f"Its first 1 get to 4, and {words}" in refusal(command)
    (tmp_path / "ids_1.csv.gz").write_bytes(gzip.compress('"0","4"\r\n4, 8'.encode("utf-8-sig")))
    assert ask(command)["documents"] == 4
