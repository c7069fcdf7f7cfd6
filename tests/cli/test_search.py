"""A search costs by the laps over its source, whatever the epochs' size."""

import cProfile
import json
import pstats
from pathlib import Path

import pytest
from support.command import ask, refusal
from support.corpora import numbered

import shardeck


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(sources, weights, epoch_size, samples):
    mix = shardeck.MixtureSampler(sources, weights, epoch_size)
    run = shardeck.ScheduledBatchSampler(mix, None, 1000, samples // 1000)
    Path("run.json").write_text(json.dumps(run.state_dict()))


def seen_and_searches(question):
    with cProfile.Profile() as profile:
        seen = ask(question)["seen"]
    calls = pstats.Stats(profile).stats.items()
    return seen, sum(counts[0] for (_, _, name), counts in calls if "positions_of" in name)


@pytest.mark.parametrize("epoch_size", [1, 1000, 7 * 10**8])
def test_a_sample_in_a_long_run_of_short_epochs(epoch_size):
    found = []
    for size in (None, epoch_size):
        save({"web": 10**9, "code": 10**8}, [3, 1], size, 4 * 10**9)
        found.append(seen_and_searches("sample code:5 --state run.json"))
    (expected, _), (seen, searches) = found
    assert seen == expected
    assert [row["lap"] for row in seen] == list(range(10))
    assert 0 < searches <= 11


def test_a_document_in_a_long_run_of_short_epochs():
    corpus = shardeck.Corpus.write("rare", numbered([9] * 20), "uint8")
    found = []
    for size in (None, 1000):
        save({"web": 10**9, "rare": shardeck.Sequences(corpus, 8)}, [2e7, 1], size, 4 * 10**9)
        found.append(seen_and_searches("document 5 --state run.json --corpus rare"))
    (expected, _), (seen, searches) = found
    assert seen == expected
    assert {row["lap"] for row in seen} >= set(range(9))
    assert 0 < searches <= 60


def test_a_sample_in_many_epochs():
    flags = "--sources 1e9,1e8 --weights 3,1 --epoch-size 1000 -w 2 -b 3"
    seen, searches = seen_and_searches(f"sample 1:5 {flags} --epochs 4e6")
    assert len(seen) == 10
    assert 0 < searches <= 21
    for row in seen:
        assert ask(f"sample 1:5 {flags} --epoch {row['epoch']}")["seen"] == [row]
        batch = ask(f"step {row['step']} {flags} --rank {row['rank']}")["samples"]
        assert 10**9 + 5 in [sample["index"] for sample in batch]


def test_a_sample_that_is_seen_too_often_to_list_is_refused():
    save({"web": 10**9, "tiny": 1}, [1, 1], None, 4 * 10**9)
    assert "laps to search" in refusal("sample tiny:0 --state run.json")
