"""The command says which rank had each sample of a balanced run."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import recipes
from support.command import ask, refusal
from support.corpora import npy

import shardeck
from shardeck import DistributedSampler, ScheduledBatchSampler

STEP = "step {} --state run.json -w 4 -b 1 {}".format


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = recipes.small(tmp_path)
    for stage in recipe["stages"][::2]:
        stage["balance"] = True
    recipes.saved(recipe, Path("recipe.yaml"))
    return recipe


def told(update, flags):
    answer = ask(STEP(update, flags))
    return answer["assumed_balanced"], [
        (r["rank"], r["batch"], r["index"]) for r in answer["samples"]
    ]


def test_a_recipe_says_which_stages_were_balanced_and_keeps_its_updates(recipe):
    plain = recipe | {"stages": [stage | {"balance": None} for stage in recipe["stages"]]}
    runs = [recipes.updates(each, ranks=4, batch_size=1) for each in (recipe, plain)]
    Path("run.json").write_text(json.dumps(runs[0][-1].state))
    for ours, theirs in zip(*runs, strict=True):
        assert ours.state == theirs.state
        assert sorted(ours.inputs.tolist()) == sorted(theirs.inputs.tolist())
        assert (ours == theirs) == (ours.stage == "anneal")
    for update in (runs[0][at] for at in (0, 23, 24, 31, 32, 39)):
        answer, firsts = ask(STEP(update.number, "--recipe recipe.yaml")), {}
        assert answer["assumed_balanced"] == (update.stage != "anneal")
        for span in answer["documents"]:
            token = shardeck.Corpus(span["file"])[span["row_in_file"]][span["start"]]
            firsts.setdefault(span["batch"] * 4 + span["rank"], token)
        assert [firsts[at] for at in sorted(firsts)] == update.inputs[:, 0].tolist()
    span = answer["documents"][0]
    question = STEP(f"{span['corpus']}:{span['document']}", "--recipe recipe.yaml")
    seen = ask(question.replace("step", "document"))["seen"]
    assert (39, span["rank"], span["batch"]) in [(s["update"], s["rank"], s["batch"]) for s in seen]
    assert told(39, "--recipe recipe.yaml --no-balance") == told(39, "")
    assert [each["balanced"] for each in ask("plan recipe.yaml")["stages"]] == [True, False, True]


def test_a_stage_that_cannot_be_balanced_is_refused_before_the_run(recipe):
    recipe["sources"]["wiki"]["isolate_documents"] = False
    assert len(shardeck.Recipe(recipe).stages()) == 3
    recipe["stages"][1]["balance"] = "yes"
    with pytest.raises(ValueError, match=r"anneal.balance cannot apply, .*'wiki' does not keep"):
        shardeck.Recipe(recipe)
    recipe["sources"]["wiki"] = str(npy(Path("flat"), [range(9000)]))
    recipes.saved(recipe, Path("recipe.yaml"))
    assert "'wiki' has no document index" in refusal("plan recipe.yaml")
    recipe["stages"][1]["balance"] = "attention"
    with pytest.raises(ValueError, match="balance cannot be 'attention'"):
        shardeck.Recipe(recipe)


def test_the_flags_say_how_another_run_was_balanced(recipe):
    sources = {
        name: shardeck.Sequences(shardeck.Corpus(name), 16, shuffle=False)
        for name in ("web", "code")
    }
    np.save("costs.npy", costs := np.random.default_rng(0).random(sum(map(len, sources.values()))))
    corpora = "--balance --corpus web --corpus code"
    seen = []
    for balance, flags in [(True, corpora), (costs, "--costs costs.npy"), (False, "")]:
        mixes = [shardeck.MixtureSampler(sources, [1, 1], num_replicas=4, rank=r) for r in range(4)]
        runs = [ScheduledBatchSampler(mix, 1, 12, 30, balance=balance) for mix in mixes]
        Path("run.json").write_text(json.dumps(runs[0].state_dict()))
        expected = [(r, at, *run[75 + at]) for r, run in enumerate(runs) for at in range(3)]
        assert told(25, flags) == (balance is not False, expected)
        for rank, batch, index in expected[::5]:
            found = ask(STEP(index, flags).replace("step", "sample"))["seen"]
            assert (25, rank, batch) in [(at["update"], at["rank"], at["batch"]) for at in found]
        assert expected not in seen
        seen.append(expected)
    assert {at["rank"] for at in ask(f"sample {index} --state run.json -w 5")["seen"]} == {
        "unknown"
    }
    assert "was not given: pass it too" in refusal(STEP(25, "--balance --corpus web"))
    assert "pass --corpus" in refusal(STEP(25, "--balance"))
    assert "--costs needs --world-size" in refusal("step 0 --state run.json --costs costs.npy")
    assert "not allowed with" in refusal(STEP(0, "--balance --costs costs.npy"))
    assert "--costs no.npy: No such file" in refusal(STEP(0, "--costs no.npy"))
    Path("run.json").write_text(
        json.dumps(ScheduledBatchSampler(DistributedSampler(9), 1, 4, 2).state_dict())
    )
    assert "pass this one's array as --costs" in refusal(STEP(0, "--balance"))
    Path("run.json").write_text(json.dumps(DistributedSampler(9).state_dict()))
    assert "--balance does not apply" in refusal(STEP(0, "--balance"))
