"""The command, on grouped batches and on token batches with limits."""

import json

import numpy as np
import pytest
from support.command import ask, refusal
from support.streams import GROUPS, LENGTHS, SAMPLERS, SIZE

from shardeck import DataLoader, GroupedBatchSampler, TokenBatchSampler

MIXTURE = "--sources 40,13 --weights 1,2 --epoch-size 71"
# How to batch a mixture; the flags that describe that; and those that its state still needs.
RUNS = {
    "groups": (lambda s: GroupedBatchSampler(s, GROUPS, 4), "-b 4", "--groups groups.npy"),
    "sources": (lambda s: GroupedBatchSampler(s, "source", 4), "-b 4 --group-by-source", ""),
    "steps": (
        lambda s: GroupedBatchSampler(s, GROUPS, global_batch_size=9, steps_per_epoch=12),
        "--global-batch-size 9",
        "--groups groups.npy --steps-per-epoch 12",
    ),
    "sizes": (
        lambda s: GroupedBatchSampler(s, GROUPS, {"wide": 2, "tall": 3, "square": 5}),
        None,
        "--groups groups.npy",
    ),
    "limits": (
        lambda s: TokenBatchSampler(s, LENGTHS, 15, max_rows=2, too_long="alone"),
        "--max-tokens 15 --max-rows 2 --too-long alone",
        "--lengths lengths.npy",
    ),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("groups.npy", GROUPS)
    np.save("lengths.npy", LENGTHS)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_it_answers_as_the_loaders_really_ran(tmp_path, name, drop_last):
    (batched, described, needed), steps = RUNS[name], {}
    for rank in range(3):
        batches = batched(SAMPLERS["mixture"](num_replicas=3, rank=rank, drop_last=drop_last))
        loader = DataLoader(range(SIZE), batch_sampler=batches, collate_fn=list)
        for step, batch in enumerate(batch for _ in range(2) for batch in loader):
            rows = [(rank, index, row >= loader.batch_num_real) for row, index in enumerate(batch)]
            steps.setdefault(step, []).extend(rows)
    (tmp_path / "run.json").write_text(json.dumps(loader.state_dict()))
    seen = {(step, rank) for step, rows in steps.items() for rank, index, _ in rows if index == 44}
    for order in ["--state run.json"] + [f"{MIXTURE} {described}"] * bool(described):
        flags = f"{order} {needed} -w 3" + " --drop-last" * drop_last
        assert ask(f"plan {flags} --epochs 2")["steps"] == len(steps)
        for step, rows in steps.items():
            samples = ask(f"step {step} {flags}")["samples"]
            assert [(row["rank"], row["index"], row["padding"]) for row in samples] == rows
        found = ask(f"sample 44 {flags} --epochs 2")["seen"]
        assert [(at["step"], at["rank"]) for at in found] == sorted(seen)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--state run.json", "pass --groups"),
        ("--state run.json --groups lengths.npy", "groups_digest"),
        ("--state run.json --groups groups.npy -b 5", "batch_size is 4: omit --batch-size 5"),
        ("--state run.json --groups groups.npy --drop-last", "built without it"),
        ("--size 53 --groups groups.npy", "pass --batch-size"),
        ("--size 53 --groups groups.npy --global-batch-size 4", "3 ranks do not divide"),
        ("--size 53 --groups groups.npy -b 4 --full-batches", "do not apply"),
        ("--size 53 --group-by-source -b 4", "needs a MixtureSampler"),
        ("--size 53 -b 4 --max-rows 3", "--max-rows does not apply"),
    ],
)
def test_flags_that_do_not_fit_are_refused(tmp_path, flags, named):
    state = GroupedBatchSampler(SAMPLERS["shuffle"](), GROUPS, 4).state_dict()
    (tmp_path / "run.json").write_text(json.dumps(state))
    assert named in refusal(f"plan {flags} -w 3")
