"""`shardeck corpus`."""

import json

import numpy as np
import pytest
from support import corpora
from support.command import ask, refusal
from support.corpora import numbered

from shardeck import Corpus, Sequences
from shardeck._cli.command import main


def run(capsys, *arguments):
    status = main(["corpus", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_it_describes_and_checks(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpora.megatron(tmp_path / "a", numbered(range(1, 101)), "uint16")
    corpora.datatrove(tmp_path / "b", numbered(range(101, 201)), "uint16")
    facts = json.loads(run(capsys, "a", "b.ds", "--json")[1])
    assert len(facts.pop("fingerprint")) == 16
    assert facts == {
        "format": "datatrove, megatron",
        "token_type": "uint16",
        "files": 2,
        "documents": 200,
        "tokens": 20_100,
        "mean_length": 100.5,
        "lengths_from": "all documents",
        "shortest": 1,
        "median": 100,
        "99th_percentile": 198,
        "longest": 200,
        "file_list": [
            {"file": "a.bin", "format": "megatron", "token_type": "uint16", "tokens": 5050},
            {"file": "b.ds", "format": "datatrove", "token_type": "uint16", "tokens": 15_050},
        ],
    }
    status, out, err = run(capsys, tmp_path / "a", tmp_path / "b.ds", "--check")
    summary, files = out.split("\n\n")
    assert (status, summary.split()[-5:]) == (0, ["highest", "token", "15,049", "check", "passed"])
    assert [line.split()[0] for line in files.splitlines()] == ["file", "a.bin", "b.ds"]
    assert err.endswith("#] 100%\n")


def test_check_does_not_pass_a_mask_beside_the_tokens(tmp_path, capsys):
    corpora.bare(tmp_path / "input_ids.npy", numbered([200]))
    (np.arange(200) >= 50).tofile(tmp_path / "label_mask.npy")
    status, out, err = run(capsys, tmp_path, "--dtype", "uint16", "--check")
    assert (status, out, "differ in more than their numbers" in err) == (2, "", True)
    files = tmp_path / "input_ids.npy", tmp_path / "label_mask.npy"
    status, _, err = run(capsys, *files, "--dtype", "uint16", "--check")
    assert (status, "label_mask.npy does not look like tokens" in err) == (2, True)


def test_check_samples_every_one_of_many_files(tmp_path, capsys):
    for number in range(200):
        dtype = "uint32" if number == 1 else "uint16"
        corpora.bare(tmp_path / f"{number:03}.bin", numbered([50]), dtype)
    status, _, err = run(capsys, tmp_path, "--dtype", "uint16", "--check")
    assert (status, "001.bin does not look like tokens of dtype uint16" in err) == (2, True)
    _, out, _ = run(capsys, tmp_path, "--dtype", "uint16")
    assert (out.count(".bin"), "199.bin" in out, "--json lists them all" in out) == (40, True, True)
    facts = json.loads(run(capsys, tmp_path, "--dtype", "uint16", "--json")[1])
    assert len(facts["file_list"]) == 200


def test_bare_and_empty_files(tmp_path, capsys):
    path = corpora.bare(tmp_path / "c.bin", [[1, 2, 3]])
    assert "pass dtype" in run(capsys, path)[2]
    assert json.loads(run(capsys, path, "--dtype", "uint16", "--json")[1])["tokens"] == 3
    assert run(capsys, corpora.megatron(tmp_path / "empty", []), "--check")[0] == 0


def test_check_finds_what_opening_does_not(tmp_path, capsys):
    ends = np.arange(1, 200_001, dtype=np.uint64)
    ends[150_000] = 7
    ends.tofile(tmp_path / "c.ds.index")
    np.zeros(200_000, np.uint16).tofile(tmp_path / "c.ds")
    for path, cause in {
        tmp_path / "c.ds": "c.ds.index is damaged: its offsets go backwards at document 150000",
        corpora.npy(tmp_path / "d", [[1, -100]]): "d.npy: token 1 is negative, -100",
        tmp_path / "*.bin": "this glob matches no file",
    }.items():
        status, out, err = run(capsys, path, "--check")
        assert (status, out) == (2, "")
        assert cause in err


def packings(answer):
    return {row.pop("packing"): tuple(row.values()) for row in answer["packings"]}


def test_it_shows_what_each_packing_would_cut_and_pad(tmp_path):
    corpora.megatron(tmp_path / "a", numbered([6] * 9 + [13]))
    answer = ask(f"corpus {tmp_path}/a --seq-len 10")
    assert (answer["seq_len"], answer["percent_too_long"]) == (10, 10)
    found = packings(answer)
    assert found["whole"] == (10, 0, 33, "exact")
    assert found["best_fit"][::2] == (7, 4.29)
    corpus = Corpus(tmp_path / "a")
    for name, packing in (("none", None), ("best_fit", "best_fit")):
        data = Sequences(corpus, 10, packing=packing)
        spans = {span for index in range(len(data)) for span in data.spans(index)}
        started = [d for d in range(9) if any(span[:2] == (d, 0) for span in spans)]
        cut = sum((d, 0, 6) not in spans for d in started)
        assert 0 < found[name][1] == round(100 * cut / len(started), 2)
    assert packings(ask(f"corpus {tmp_path}/a --seq-len 100"))["none"] == (0, 0, 0, "exact")


@pytest.mark.parametrize("flag", ["", "--no-mmap"])
def test_it_estimates_those_for_a_large_corpus(tmp_path, flag):
    lengths = np.random.default_rng(0).lognormal(6, 1, 310_000).astype(int) + 1
    corpus = Corpus(corpora.sparse(tmp_path / "a", lengths))
    found = packings(ask(f"corpus {tmp_path}/a --seq-len 4096 {flag}"))
    assert {row[3] for row in found.values()} == {"estimated"}
    assert found["none"][1] == pytest.approx(14.8, abs=3 if flag else 0.5)
    assert found["best_fit"][1:3] == pytest.approx((0.36, 0.5), abs=0.5 if flag else 0.1)
    rows = len(Sequences(corpus, 4096, packing="whole", too_long="split"))
    assert found["whole"][0] == pytest.approx(rows, rel=0.005)
    if not flag:
        checked = packings(ask(f"corpus {tmp_path}/a --seq-len 4096 --check"))
        assert checked["whole"][::3] == (rows, "exact")


def test_it_refuses_what_cannot_be_packed(tmp_path):
    assert "which need a document index" in refusal(
        f"corpus {corpora.npy(tmp_path / 'a', [[1]])} --seq-len 4"
    )
    path = corpora.megatron(tmp_path / "b", [[1]])
    assert "--seq-len must be between 1 and" in refusal(f"corpus {path} --seq-len 0")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_bar_is_redrawn_only_on_a_terminal(tmp_path, capsys, monkeypatch, is_terminal):
    for number in range(50):
        corpora.megatron(tmp_path / str(number), numbered([5]))
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    _, _, err = run(capsys, tmp_path, "--check")
    first, last = f"checking [{'.' * 40}]   0%", f"checking [{'#' * 40}] 100%"
    if is_terminal:
        assert (err.startswith(f"\r{first}\r"), err.endswith(f"\r{last}\n")) == (True, True)
        assert err.count("\n") == 1
    else:
        assert err == f"{first}\n{last}\n"
