"""The command never says that a run trained on a document whose targets were ignored."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.command import ask, refusal, run
from support.corpora import numbered

import shardeck

RUN = "--state run.json --corpus web --corpus code"
EXCLUDED = [1, 4]


@pytest.fixture(autouse=True)
def targets(tmp_path, monkeypatch):
    """Runs 4 updates, with two of web's documents excluded. Each token is its document's number."""
    monkeypatch.chdir(tmp_path)
    web = shardeck.Corpus.write("web", [[number] * 9 for number in range(6)], "uint8")
    code = shardeck.Corpus.write("code", [[50 + t for t in d] for d in numbered([9, 9])], "uint8")
    sources = {"web": shardeck.Sequences(web, 4, exclude=EXCLUDED)}
    mix = shardeck.MixtureSampler(sources | {"code": shardeck.Sequences(code, 4)}, [3, 1])
    batches = shardeck.ScheduledBatchSampler(mix, 8, 8, 4)
    loader = shardeck.DataLoader(mix.concat(), batch_sampler=batches)
    targets = {token for batch in loader for token in batch["targets"].flatten().tolist()}
    Path("run.json").write_text(json.dumps(loader.state_dict()))
    np.save("seed=1.npy", np.array([4, 1, 4], "uint32"))
    return targets


def verdict(question):
    answer = ask(f"document {question} {RUN}")
    return answer.get("excluded"), {row["status"] for row in answer["seen"]}


@pytest.mark.parametrize(
    "given",
    [
        "web=1,4",
        "'web=[4, 1]'",
        "'web=[1 4]'",
        "web=4,1,",
        "web=seed=1.npy",
        "web=1 --exclude web=4",
    ],
)
def test_only_documents_that_were_targets_are_called_trained(targets, given):
    for number in range(6):
        expected = (False, {"trained"}) if number in targets else (True, {"read"})
        assert verdict(f"web:{number} --exclude {given}") == expected
    assert set(range(6)) - targets == set(EXCLUDED)


def test_one_corpus_needs_no_name():
    for given in ("1,4", "seed=1.npy"):
        answer = ask(f"document 4 --state run.json --corpus web --exclude {given}")
        assert answer["excluded"] is True


def test_a_packed_corpus_may_be_shorter_than_a_row():
    data = shardeck.Sequences(shardeck.Corpus("web"), 64, packing="whole", exclude=EXCLUDED)
    Path("run.json").write_text(json.dumps(shardeck.DataLoader(data).state_dict()))
    assert (
        ask("document 4 --state run.json --corpus web --exclude 1,4 -w 1 -b 1")["excluded"] is True
    )


def test_exclusions_that_were_not_given_are_asked_for():
    assert verdict("web:1") == verdict("web:2") == ("unknown", {"read"})
    assert verdict("code:1") == (None, {"trained"})
    for question in ("document web:1", "step 0"):
        assert "web had 2 when the state was saved: name them" in run(f"{question} {RUN}")[1]


@pytest.mark.parametrize(("flag", "marks"), [("", "unknown"), ("--exclude web=1,4", None)])
def test_a_steps_documents_are_marked(flag, marks):
    rows = ask(f"step 0-3 {RUN} {flag}")["documents"]
    assert {(row["corpus"], row["document"], row["excluded"]) for row in rows} == {
        *(("web", number, marks or number in EXCLUDED) for number in range(6)),
        *(("code", number, False) for number in range(2)),
    }


def test_a_state_that_records_no_exclusions_takes_the_given_ones():
    state = json.loads(Path("run.json").read_text())
    order = json.loads(state["order"])
    del order["data"]["web"][0]["excluded"]
    Path("run.json").write_text(json.dumps(state | {"order": json.dumps(order)}))
    assert verdict("web:1") == (None, {"trained"})
    assert verdict("web:1 --exclude web=1") == (True, {"read"})
    assert "the state records none" in ask(f"step 0 {RUN} --exclude web=1")["exclusions"]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("web=1", "gives 1 documents of web, which are not the 2"),
        ("web=1,3", "gives 2 documents of web, which are not the 2"),
        ("web=", "'' is not a number"),
        ("web=1,6", "exclude has document 6, but the corpus has 6"),
        ("1,4", "must name one of the corpora that --corpus has given, ['web', 'code']"),
        ("wbe=1,4", "must name one of"),
        ("web=1,234", "may mark thousands"),
        ("web=3,1234,000", "may mark thousands"),
        ("web=list.txt", "numbers or a .npy"),
        ("web=none.npy", "none.npy: No such file"),
        ("web=mask.npy", "must hold integers"),
    ],
)
def test_wrong_exclusions_are_refused(given, named):
    np.save("mask.npy", np.isin(np.arange(6), EXCLUDED))
    assert named in refusal(f"document web:1 {RUN} --exclude {given}")


def test_a_dtype_for_no_source_names_the_sources():
    message = refusal(f"document web:1 {RUN} --dtype text/web=uint8")
    assert "--dtype text/web=uint8 names no source" in message
    assert "['web', 'code']" in message
