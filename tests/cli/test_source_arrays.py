"""Each source of a mixture can be given its own array."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support.command import ask, refusal

from shardeck import BlockShuffleSampler, MixtureSampler, WeightedSampler

ARRAYS = {"a": [4, 5, 3], "b": [6, 2, 4], "c": [2, 9], "v": [1, 0, 3], "w": [5, 1, 1]}
STEP = "step 0 --state run.json -w 1 -b 60"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in ARRAYS.items():
        np.save(f"{name}.npy", values)


def blocks(name):
    return BlockShuffleSampler(ARRAYS[name], open_blocks=1)


def blend(sources):
    return MixtureSampler(sources, [1] * len(sources), 60)


def saved(sampler):
    Path("run.json").write_text(json.dumps(sampler.state_dict()))
    return list(sampler)


def told(flags):
    return [row["index"] for row in ask(f"{STEP} {flags}")["samples"]]


def test_two_block_shuffled_sources():
    drawn = saved(blend({"web": blocks("a"), "code": blocks("b")}))
    assert told("--block-sizes web=a.npy --block-sizes code=b.npy") == drawn
    assert told("--block-sizes code=b.npy --block-sizes a.npy") == drawn


def test_a_nest_with_sources_that_have_no_names():
    inner = blend([blocks("b"), WeightedSampler(ARRAYS["w"], 9), blocks("c")])
    drawn = saved(blend({"web": blocks("a"), "qa": WeightedSampler(ARRAYS["v"], 9), "rest": inner}))
    sizes = "--block-sizes web=a.npy --block-sizes rest/0=b.npy --block-sizes rest/2=c.npy"
    weights = "--sample-weights qa=v.npy --sample-weights rest/1=w.npy"
    assert told(f"{sizes} {weights}") == drawn
    assert "pass --sample-weights rest/1=FILE" in refusal(
        f"{STEP} {sizes} {weights.split(' --')[0]}"
    )


def test_one_file_serves_equal_sources_and_the_last_one_given_counts():
    drawn = saved(blend({"web": blocks("a"), "code": blocks("a")}))
    np.save("seed=1.npy", ARRAYS["a"])
    assert told("--block-sizes b.npy --block-sizes seed=1.npy") == drawn


def test_a_dropped_sources_array_is_checked_too():
    before, after = blend({"web": blocks("a"), "code": blocks("b")}), blend({"web": blocks("a")})
    drawn = list(islice(before, 30))
    after.load_state_dict(before.state_dict(), remix=True)
    drawn += saved(after)
    assert told("--block-sizes a.npy --block-sizes code=b.npy") == drawn
    assert "not the array that source 'code' had" in refusal(f"{STEP} --block-sizes a.npy")


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("a.npy", "a.npy is not the array that source 'code' had: pass its own as --block-sizes"),
        ("web=b.npy code=a.npy", "web=b.npy is not the array that source 'web' had"),
        ("web=a.npy", "pass --block-sizes code=FILE"),
        ("web=a.npy cdoe=b.npy", "code=FILE, where you passed ['web=a.npy', 'cdoe=b.npy']"),
        ("web=a.npy code=b.npy x=c.npy", "x=c.npy is not used: give one file for each of the"),
        ("web=a.npy code=none.npy", "none.npy: No such file"),
    ],
)
def test_a_wrong_file_is_blamed(given, named):
    saved(blend({"web": blocks("a"), "code": blocks("b")}))
    assert named in refusal(STEP + "".join(f" --block-sizes {each}" for each in given.split()))


def test_a_wrong_file_is_blamed_where_there_are_no_sources():
    saved(blocks("a"))
    assert "Pass the run's own --block-sizes" in refusal(f"{STEP} --block-sizes b.npy")
    assert "NAME=FILE is only for" in refusal(f"{STEP} --block-sizes web=a.npy")
