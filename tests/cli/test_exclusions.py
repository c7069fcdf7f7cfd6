"""The command says whether a run ever trained on a document that it has excluded."""

import json
from itertools import islice
from pathlib import Path

import pytest
from support.command import ask, refusal
from support.corpora import numbered

import shardeck

RUN = "--state run.json --corpus web --corpus code"


def loader_of(exclude, is_scheduled=True):
    sources = {"web": shardeck.Sequences(shardeck.Corpus("web"), 4, exclude=exclude)}
    sources["code"] = shardeck.Sequences(shardeck.Corpus("code"), 4)
    mix = shardeck.MixtureSampler(sources, [3, 1], 16)
    if not is_scheduled:
        return shardeck.DataLoader(mix.concat(), 8, sampler=mix)
    return shardeck.DataLoader(
        mix.concat(), batch_sampler=shardeck.ScheduledBatchSampler(mix, 8, 8, 8)
    )


def run(is_scheduled=True):
    """Each step's targets. Web's document 1 is excluded from the start, and 4 from step 3."""
    state, steps = None, []
    for exclude in ([1], [1, 4]):
        loader = loader_of(exclude, is_scheduled)
        if state:
            loader.load_state_dict(state)
        batches = islice((batch for _ in range(3) for batch in loader), 3)
        steps += [set(batch["targets"].flatten().tolist()) for batch in batches]
        state = loader.state_dict()
    Path("run.json").write_text(json.dumps(state))
    return steps


@pytest.fixture(autouse=True)
def _corpora(tmp_path, monkeypatch):
    """Each of web's tokens is its document's number."""
    monkeypatch.chdir(tmp_path)
    shardeck.Corpus.write("web", [[number] * 9 for number in range(6)], "uint8")
    shardeck.Corpus.write("code", [[50 + t for t in d] for d in numbered([9, 9])], "uint8")


def test_a_document_was_trained_on_only_before_it_was_excluded():
    steps = run()
    assert [
        any(number in step for step in steps[at:][:3]) for number in (1, 4) for at in (0, 3)
    ] == [False, False, True, False]
    for number, since in ((1, 0), (4, 3), (2, 6)):
        answer = ask(f"document web:{number} {RUN}")
        assert answer["excluded"] is (since < 6)
        assert {row["update"] for row in answer["seen"]} & {0, 1, 2}
        for row in answer["seen"]:
            past = "trained" if row["update"] < since else "excluded"
            assert row["status"] == (past if row["update"] < 6 else "to come")
    assert "excluded" not in ask(f"document code:1 {RUN}")
    assert ask("document web.bin:4 --state run.json --corpus web")["corpora_not_found"] == "code"


@pytest.mark.parametrize(
    ("is_scheduled", "unit", "job"), [(True, "update", ""), (False, "step", "-w 1 -b 8")]
)
def test_a_steps_documents_are_marked(is_scheduled, unit, job):
    run(is_scheduled)
    rows = ask(f"step 0-5 {RUN} {job}")["documents"] + [
        row | {unit: 3} for row in ask(f"step 3 {RUN} {job}")["documents"]
    ]
    if not is_scheduled:
        seen = ask(f"document web:4 {RUN} {job}")["seen"]
        rows += [row | {"corpus": "web", "document": 4} for row in seen]
    for row in rows:
        listed = [1, 4] if row[unit] >= 3 else [1]
        assert row["excluded"] is (row["corpus"] == "web" and row["document"] in listed)
    assert {row["excluded"] for row in rows if row["document"] == 4} == {False, True}


def test_a_dtype_for_no_source_names_the_sources():
    run()
    message = refusal(f"document web:1 {RUN} --dtype text/web=uint8")
    assert "--dtype text/web=uint8 names no source" in message
    assert "['web', 'code']" in message
