import json
from itertools import islice

import numpy as np
import pytest
import torch
from support.command import ask, run
from support.streams import LENGTHS, SAMPLERS, SIZE, WEIGHTS

import shardeck

# For each kind: the flags that describe it, and those that its state still needs.
FLAGS = {
    "shuffle": ("--size 53", ""),
    "sequence": ("--size 5.3e1 --no-shuffle", ""),
    "mixture": ("--sources 40,13 --weights 1,2 --epoch-size 71", ""),
    "with_replacement": ("--epoch-size 65", "--sample-weights weights.npy"),
    "without_replacement": ("--epoch-size 37 --no-replacement", "--sample-weights weights.npy"),
    "blocks": ("--open-blocks 2 --lanes 6", "--block-sizes blocks.npy"),
    "nested": (None, "--block-sizes inner_blocks.npy"),
    "repeated": (None, ""),
}
TOKENS = "--size 53 --max-tokens 60 --lengths lengths.npy"
STATE = shardeck.DistributedSampler(10**10, seed=3).state_dict() | {"epoch": 1, "position": 2560}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in {
        "weights": WEIGHTS,
        "lengths": LENGTHS,
        "blocks": [9, 0, 14, 3, 20, 7],
        "inner_blocks": [7, 6, 8],
    }.items():
        np.save(f"{name}.npy", values)
    (tmp_path / "state.json").write_text(json.dumps(STATE))
    (tmp_path / "empty").mkdir()


@pytest.mark.parametrize(
    ("kind", "from_state"),
    [(kind, True) for kind in FLAGS] + [(kind, False) for kind in FLAGS if FLAGS[kind][0]],
)
@pytest.mark.parametrize("tokens", [False, True])
def test_it_answers_as_the_loaders_really_ran(tmp_path, kind, tokens, from_state):
    steps = {}
    for rank in range(3):
        sampler = SAMPLERS[kind](num_replicas=3, rank=rank)
        batches = (
            shardeck.TokenBatchSampler(sampler, LENGTHS, 60)
            if tokens
            else shardeck.DistributedBatchSampler(sampler, 4)
        )
        loader = shardeck.DataLoader(range(SIZE), batch_sampler=batches, collate_fn=list)
        for step, batch in enumerate(batch for _ in range(2) for batch in loader):
            steps.setdefault(step, []).extend(
                (rank, index, row >= loader.batch_num_real) for row, index in enumerate(batch)
            )
    (tmp_path / "run.json").write_text(json.dumps(loader.state_dict()))
    order = "--state run.json" if from_state else FLAGS[kind][0] + " --max-tokens 60" * tokens
    flags = f"{order} {FLAGS[kind][1]} -w 3 {'--lengths lengths.npy' if tokens else '-b 4'}"

    assert ask(f"plan {flags} --epochs 2")["steps"] == len(steps)
    for step, rows in steps.items():
        samples = ask(f"step {step} {flags}")["samples"]
        assert [(row["rank"], row["index"], row["padding"]) for row in samples] == rows
    seen = sorted(
        {(step, rank) for step, rows in steps.items() for rank, index, _ in rows if index == 44}
    )
    assert [(at["step"], at["rank"]) for at in ask(f"sample 44 {flags} --epochs 2")["seen"]] == seen


def test_a_bare_sampler_under_torchs_loader():
    sampler = shardeck.DistributedSampler(53, 3, 1)
    for step, batch in enumerate(torch.utils.data.BatchSampler(sampler, 4, False)):
        samples = ask(f"step {step} --size 53 -w 3 -b 4 --strided --rank 1")["samples"]
        assert [row["index"] for row in samples] == batch


def test_numbers_as_people_type_them():
    expected = shardeck.Permutation(10**10, 3)[48_211 * 256]
    for step, size in (
        ("48211", "1e10"),
        ("48_211", "10_000_000_000"),
        ("48,211", "10,000,000,000"),
    ):
        assert (
            ask(f"step {step} --size {size} --seed 3 -w 8 -b 32")["samples"][0]["index"] == expected
        )
    assert ask("plan --size 9.223372036854775807e18 -w 1 -b 1")["steps"] == 2**63 - 1


def test_a_plan():
    plan = ask("plan --state state.json -w 8 -b 32")
    assert (plan["steps_per_epoch"], plan["saved_step"]) == (39_062_500, 39_062_510)
    tails = [
        ask(f"plan --size 21 -w 2 -b 4 {flag}")
        for flag in ("", "--full-batches", "--drop-last", "--no-pad")
    ]
    assert [(tail["padding_per_epoch"], tail["dropped_per_epoch"]) for tail in tails] == [
        (1, 0),
        (3, 0),
        (0, 5),
        (0, 0),
    ]
    _, table, _ = run(
        "plan --sources web=1e9,wiki=1e6 --weights wiki=1,web=3 --epoch-size 1e8 -w 8 -b 32"
    )
    assert table.splitlines()[-1].split() == ["wiki", "1,000,000", "0.25", "25,000,000", "25"]


def test_a_remixed_run_is_told_from_its_state(tmp_path):
    first, second = (shardeck.MixtureSampler({"a": 50, "b": 50}, w, 100) for w in ([1, 1], [9, 1]))
    head = list(islice(first, 60))
    second.load_state_dict(first.state_dict(), remix=True)
    (tmp_path / "run.json").write_text(json.dumps(second.state_dict()))
    samples = ask("step 0 --state run.json -w 1 -b 100")["samples"]
    assert [row["index"] for row in samples] == head + list(second)
    assert all(row["index"] == row["source_index"] + 50 * (row["source"] == "b") for row in samples)


@pytest.mark.parametrize(("saved", "given"), [(None, 3), (3, None), (3, 4)])
def test_an_epoch_length_that_contradicts_the_state_is_refused(tmp_path, saved, given):
    batches = shardeck.TokenBatchSampler(SAMPLERS["shuffle"](), LENGTHS, 60, steps_per_epoch=saved)
    next(iter(batches))
    (tmp_path / "run.json").write_text(json.dumps(batches.state_dict()))
    flag = f"--steps-per-epoch {given}" if given else ""
    status, _, err = run(f"plan --state run.json --lengths lengths.npy -w 1 {flag}")
    assert status == 2
    assert "--steps-per-epoch" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_state_saved_on_windows(tmp_path, encoding):
    (tmp_path / "run.json").write_text(json.dumps(STATE, indent=1), encoding, newline="\r\n")
    assert ask("plan --state run.json -w 8 -b 32") == ask("plan --state state.json -w 8 -b 32")


@pytest.mark.parametrize(
    ("contents", "named"),
    [
        ("", "empty"),
        ("{", "cannot be read as JSON"),
        ("[" * 100_000, "cannot be read as JSON"),
        ('{"epoch": 1}', "holds no shardeck state"),
        (json.dumps(STATE)[:-1] + ', "epoch": 2}', "'epoch' appears twice"),
        (json.dumps(STATE | {"version": 9}), "version 9 is newer"),
        (json.dumps(STATE | {"position": 10**11}), "position"),
        (json.dumps(STATE | {"order": '{"kind": "shuffle"}'}), "missing the field 'size'"),
        (json.dumps(STATE | {"order": '{"kind": "spiral"}'}), "unknown kind 'spiral'"),
        (
            json.dumps(SAMPLERS["blocks"]().state_dict()),
            "state does not hold; save them with numpy.save: pass --block-sizes",
        ),
        (json.dumps(SAMPLERS["with_replacement"]().state_dict()), "pass --sample-weights"),
    ],
    ids=range(11),
)
def test_a_wrong_file_is_explained(tmp_path, contents, named):
    (tmp_path / "run.json").write_text(contents)
    status, out, err = run("plan --state run.json -w 2 -b 4")
    assert (status, out) == (2, "")
    assert named in err


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("plan -w 2 -b 4", "describe the order"),
        ("plan --size 9 -w 2", "--batch-size"),
        ("plan --size 9 -w 0 -b 1", "--world-size must be"),
        ("plan --size 1.5 -w 2 -b 4", "'1.5' is not a whole number"),
        ("plan --size 48.000 -w 2 -b 4", "'48.000' is not a whole number"),
        ("plan --size 10G -w 2 -b 4", "'10G' is not a number"),
        ("plan --size 1e999999999 -w 2 -b 4", "is not a number"),
        ("plan --size 1e19 -w 2 -b 4", "size must be between"),
        ("plan --size 9 --lanes 2 -w 2 -b 4", "--lanes does not apply"),
        ("plan --state state.json --seed 1 -w 2 -b 4", "--seed does not apply"),
        ("plan --state missing.json -w 2 -b 4", "missing.json: No such file"),
        ("plan --state empty -w 2 -b 4", "empty holds no shardeck state"),
        ("plan --block-sizes state.json -w 2 -b 4", "not an array from numpy.save"),
        ("plan --sources 10,000 --weights 1 --epoch-size 9 -w 2 -b 4", "write 10_000"),
        ("plan --sources a=1,a=2 --weights 1,1 --epoch-size 9 -w 2 -b 4", "its own name"),
        ("plan --sources 5,6 -w 2 -b 4", "pass --weights"),
        ("step 2 --epoch 0 --size 9 -w 2 -b 4", "epoch 0 has 2 steps"),
        ("step 0 --rank 2 --size 9 -w 2 -b 4", "--rank must be"),
        ("step 0 --size 3 --drop-last -w 2 -b 4", "no steps"),
        (f"step 1e12 {TOKENS} -w 2", "would take too long"),
        (f"plan {TOKENS} --steps-per-epoch 3 --no-pad -w 2", "--steps-per-epoch cannot apply"),
        ("sample 9 --size 9 -w 2 -b 4", "index 9 is out of range"),
    ],
)
def test_a_wrong_flag_is_explained(command, named):
    status, out, err = run(command)
    assert (status, out) == (2, "")
    assert named in err
