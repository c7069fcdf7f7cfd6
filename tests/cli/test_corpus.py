"""`shardeck corpus`."""

import json

import numpy as np
from support import corpora
from support.corpora import numbered

from shardeck._cli.command import main


def run(capsys, *arguments):
    status = main(["corpus", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_it_describes_and_checks(tmp_path, capsys):
    corpora.megatron(tmp_path / "a", numbered(range(1, 101)), "uint16")
    corpora.datatrove(tmp_path / "b", numbered(range(101, 201)), "uint16")
    facts = json.loads(run(capsys, tmp_path, "--json")[1])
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
    }
    status, out, err = run(capsys, tmp_path / "a", tmp_path / "b.ds", "--check")
    assert (status, out.split()[-5:]) == (0, ["highest", "token", "15,049", "check", "passed"])
    assert err.endswith("#] 100%\n")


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
