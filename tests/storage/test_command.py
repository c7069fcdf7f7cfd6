"""The `shardeck` command over manifests, mounts and buckets."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import corpora
from support.command import ask, refusal, run
from support.corpora import as_lists, numbered

from shardeck import Corpus, DataLoader, Sequences

DOCUMENTS = numbered([at * 7 % 13 for at in range(1, 61)])


@pytest.fixture(autouse=True)
def _beside_three_prefixes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("web").mkdir()
    for at in range(3):
        corpora.megatron(Path(f"web/{at}"), DOCUMENTS[at * 20 :][:20])


@pytest.fixture
def bucket(store, monkeypatch):
    """It has the files and their manifest. The command finds its keys in the environment."""
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    Corpus("web").save("web/all.corpus")
    return store.bucket("web")


def facts(arguments):
    answer = ask(f"corpus {arguments}")
    return answer | {"file_list": [Path(file["file"]).name for file in answer["file_list"]]}


@pytest.mark.parametrize("flag", ["", "--no-mmap"])
def test_save_writes_what_python_does_and_shows_its_progress(flag):
    status, out, err = run(f"corpus web --save saved.corpus {flag}")
    assert (status, "saved.corpus" in out) == (0, True)
    assert err.splitlines()[-1] == f"opening [{'#' * 40}] 100%"
    Corpus("web").save("from_python.corpus")
    assert Path("saved.corpus").read_bytes() == Path("from_python.corpus").read_bytes()


def test_save_lists_a_bucket(store, bucket):
    assert ask(f"corpus {bucket.url()} --save saved.corpus")["manifest"] == "saved.corpus"
    assert as_lists(Corpus("saved.corpus")) == DOCUMENTS
    assert store.endpoint not in Path("saved.corpus").read_text()


def test_save_refuses_its_target_before_it_reads(store, bucket):
    assert "must be a new file" in refusal(f"corpus {bucket.url()} --save web/0.bin")
    assert "must be local" in refusal(f"corpus {bucket.url()} --save {bucket.url('new.corpus')}")
    assert store.proxy.counts().requests == 0


@pytest.mark.parametrize("flag", ["", "--check"])
def test_the_answer_is_the_same_from_anywhere(bucket, flag):
    expected = facts(f"web {flag}")
    assert (expected["documents"], expected.get("check")) == (60, "passed" if flag else None)
    for paths in ("web --no-mmap", "web/all.corpus", bucket.url(), bucket.url("all.corpus")):
        assert facts(f"{paths} {flag}") == expected


def test_no_mmap_reads_by_ranges_and_so_samples_fewer_documents():
    corpora.megatron(Path("long"), numbered([1] * 1500))
    assert ask("corpus long")["lengths_from"] == "all documents"
    assert ask("corpus long --no-mmap")["lengths_from"] == "a sample of 1,000"


def test_check_names_a_file_that_the_manifest_no_longer_fits(bucket):
    bucket.put("1.bin", Path("web/1.bin").read_bytes()[::-1])
    assert f"{bucket.url('1.bin')} has changed" in refusal(
        f"corpus {bucket.url('all.corpus')} --check"
    )


def test_check_finds_a_change_that_left_a_files_size_and_start():
    path = corpora.npy(Path("line"), [range(50_000)])
    ask(f"corpus {path} --save line.corpus")
    np.load(path, mmap_mode="r+")[25_000:] = 7
    assert "manifest is stale" in refusal("corpus line.corpus --check --save new.corpus")
    assert not Path("new.corpus").exists()


@pytest.mark.parametrize("shuffle", ["cuts", True])
def test_a_runs_documents_are_found_wherever_its_corpus_lies(bucket, shuffle):
    most = Corpus("web").split("9,1")[0]
    data = Sequences(most, 8, seed=2, shuffle=shuffle, isolate_documents=False)
    loader = DataLoader(data, 3, shuffle=True)
    loader.set_epoch(1)
    *_, batch = islice(loader, 5)
    Path("run.json").write_text(json.dumps(loader.state_dict()))
    got = np.column_stack([batch["input_ids"], batch["targets"][:, -1]]).flatten().tolist()
    most.save("most.corpus")

    for paths in ("web", "web/all.corpus", "most.corpus", bucket.url(), bucket.url("all.corpus")):
        flags = f"--state run.json --corpus {paths} -w 1 -b 3 --epoch 1"
        spans = ask(f"step 4 --documents {flags}")["documents"]
        assert [t for s in spans for t in DOCUMENTS[s["document"]][s["start"] : s["stop"]]] == got
        first = spans[0]
        seen = ask(f"document {first['document']} {flags}")["seen"]
        places = [(each["step_in_epoch"], each["start"], each["stop"]) for each in seen]
        assert (4, first["start"], first["stop"]) in places


def test_a_manifest_keeps_the_marker_that_the_command_was_given():
    corpora.bare(Path("bare.bin"), [[1, 9, 2, 3, 9, 4]])
    ask("corpus bare.bin --dtype uint16 --eos 9 --save bare.corpus")
    assert ask("corpus bare.corpus")["eos"] == 9
    item = Sequences(Corpus("bare.corpus"), 5, shuffle=False)[0]
    assert item["position_ids"].tolist() == [0, 1, 0, 1, 2]


def test_a_loss_mask_that_is_missing_or_came_after_the_manifest():
    Path("code").mkdir()
    for at in range(2):
        corpora.datatrove(Path(f"code/{at}"), [[1, 2, 3]])
    ask("corpus code --save code.corpus")
    Path("code/0.ds.loss").write_bytes(b"\1\0\1")
    assert "loss_checksum was None" in refusal("corpus code.corpus --check")
    assert "code/1.ds.loss. Restore" in refusal("corpus code")
