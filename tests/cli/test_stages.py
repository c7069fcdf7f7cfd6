"""The command on a run of two stages, whose corpora it finds in a folder."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from support import corpora
from support.command import ask, refusal, run

from shardeck import Corpus, DataLoader, MixtureSampler, ScheduledBatchSampler, Sequences


def loader_of(sources):
    mix = MixtureSampler(sources, [1] * len(sources))
    return DataLoader(mix.concat(), batch_sampler=ScheduledBatchSampler(mix, 4, 4, 20))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batches():
    """Its sources are a split by file that grows, a selection, a split, and bare tokens."""
    documents = corpora.numbered([index * 7 % 13 + 1 for index in range(300)])
    names = ("web/a/0", "web/b/1", "web/b/2", "mixed/code_0", "mixed/code_1", "mixed/wiki")
    for at, name in enumerate(names):
        (prefix := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        corpora.megatron(prefix, documents[50 * at :][: 30 + 3 * at])
    corpora.bare(Path("data/mixed/bare.bin"), [range(3000, 3200)])
    Path("data/notes.txt").write_text("not tokens")

    def web(count):
        return Corpus([f"data/{name}" for name in names[:count]]).split("8,2", by="file")[0]

    code = Sequences(Corpus("data/mixed/code_*").split("9,1")[0], 4)
    first = loader_of({"web": Sequences(web(2), 4), "code": code})
    list(islice(first, 10))
    Corpus("data/mixed/wiki").select([7, 30, 2, 7, 11, 40]).save("data/good.corpus")
    second = loader_of(
        {
            "web": Sequences(web(3), 8, after=first.state_dict()),
            "good": Sequences(Corpus("data/good.corpus"), 8),
            "bare": Sequences(Corpus("data/mixed/bare.bin", dtype="uint16"), 8),
        }
    )
    second.load_state_dict(first.state_dict(), remix=True)
    Path("run.json").write_text(json.dumps(second.state_dict()))
    return second.batch_sampler


FLAGS = "--state run.json --corpora data --dtype uint16"


def spans_in(rows):
    fields = ("corpus", "document", "start", "stop", "row_in_file")
    return [(*map(row.get, fields), Path(row["file"]).stem) for row in rows]


def test_a_folder_gives_every_corpus_of_every_stage(batches):
    answer = ask(f"step 0-19 {FLAGS}")
    assert "samples_with_no_corpus" not in answer
    assert {row["corpus"] for row in answer["documents"]} == {
        "web@1",
        "code",
        "web",
        "good",
        "bare",
    }
    expected = [span for update in range(10, 20) for span in batches.documents_of(update)]
    found = spans_in(row for row in answer["documents"] if row["update"] >= 10)
    assert found == [(*span[:4], span.row, Path(span.file).stem) for span in expected]


def test_a_folder_in_a_bucket(batches, store, monkeypatch):
    bucket = store.bucket()
    bucket.upload(Path("data"), under="data/")
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    remote = ask(f"step 9-10 --state run.json --corpora {bucket.url('data')} --dtype uint16")
    assert spans_in(remote["documents"]) == spans_in(ask(f"step 9-10 {FLAGS}")["documents"])


def is_last_join(span, spans):
    last = [
        each for each in spans if (each["update"], each["row"]) == (span["update"], span["row"])
    ][-1]
    return span is last and 0 < span["start"] == span["stop"] - 1


@pytest.mark.parametrize("flags", [FLAGS, "--state run.json --corpus 'web=data/web/**/*.bin'"])
def test_a_document_is_followed_through_the_stages(batches, flags):
    rows = [row for row in ask(f"step 0-19 {FLAGS}")["documents"] if row["corpus"][:3] == "web"]
    stages = set()
    for number in range(20, 76, 4):
        answer = ask(f"document web:{number} {flags}")
        found = [(at.get("corpus", "web"), at["update"], at["start"]) for at in answer["seen"]]
        own = [row for row in rows if row["document"] == number]
        # A step also lists the token with which a sequence looks into the next piece.
        own = [at for at in own if at["corpus"] == "web@1" or not is_last_join(at, rows)]
        assert sorted(found) == sorted((at["corpus"], at["update"], at["start"]) for at in own)
        assert Corpus(answer["file"]).lengths()[answer["row_in_file"]] == answer["tokens"]
        stages.add(frozenset(corpus for corpus, _, _ in found))
    assert {"web", "web@1"} in stages


def test_a_document_of_a_selection_leads_to_its_row(batches):
    answer = ask(f"document good:1 {FLAGS}")
    assert (answer["file"], answer["row_in_file"]) == ("data/mixed/wiki.idx", 30)


def test_a_row_of_a_file_is_followed_into_every_corpus_that_holds_it(batches):
    for name in ("data/mixed/wiki.idx:7", "data/mixed/wiki.bin:7", "good:3"):
        assert {at["document"] for at in ask(f"document {name} {FLAGS}")["seen"]} == {0, 3}
    assert ask(f"document data/web/b/1.bin:2 {FLAGS}")["document"] == 24 + 2
    for held_out in ("data/web/a/0.bin:24", "data/mixed/code_1.bin:41", "data/mixed/wiki.bin:8"):
        assert "is in none of the run's corpora" in refusal(f"document {held_out} {FLAGS}")


def test_the_state_of_a_checkpoint(batches):
    torch.save({"train": batches.state_dict(), "valid": DataLoader([1]).state_dict()}, "run.pt")
    assert json.loads(run("state run.pt --key train")[1]) == batches.state_dict()
    assert "choose one with --key" in refusal("state run.pt")


def test_what_a_folder_lacks_is_named(batches):
    Path("data/good.corpus").unlink()
    assert ask("step 12 --state run.json --corpora data")["corpora_not_found"] == "good, bare"
    assert "no corpus with the fingerprint" in refusal(
        "step 1 --state run.json --corpora data/web/a"
    )
    assert "is not a folder" in refusal("step 1 --state run.json --corpora data/notes.txt")


def test_the_plan_counts_tokens_and_laps_over_all_stages():
    corpus = Corpus.write("plan", [range(401)], "uint16")

    def stage(seq_len, updates, state=None, max_laps=None):
        sources = {"web": Sequences(corpus, seq_len, after=state)}
        mix = MixtureSampler(sources, [1], max_laps=max_laps)
        batches = ScheduledBatchSampler(mix, 1, 1, updates)
        batches.load_state_dict(state or batches.state_dict(), remix=True)
        batches.seek(update=min(updates, 150))
        Path("plan.json").write_text(json.dumps(batches.state_dict()))
        return batches

    state = stage(4, 150).state_dict()
    second = stage(40, 165, state, max_laps=3.2)
    columns = ("source", "draws", "laps", "tokens", "share_of_tokens")
    assert ask("plan --state plan.json")["sources"] == [
        dict(zip(columns, ("web", 15, 3.1, 600, 0.5), strict=True), size=4),
        dict(zip(columns, ("web@1", 150, 1.5, 600, 0.5), strict=True), size=100),
    ]
    assert second.sampler.summary().splitlines()[1].split()[-2:] == ["15", "3.1"]
    assert second.sampler.summary(50).splitlines()[1].split()[-2:] == ["50", "6.6"]
    seen = ask("document web:0 --state plan.json --corpus plan")["seen"]
    assert {row["update"] for row in seen} == set(range(165))
    stage(40, 167, state, max_laps=3.2)
    assert "would pass its max_laps of 3.2" in refusal("plan --state plan.json")


def test_the_plan_of_epochs_refuses_to_pass_max_laps():
    mix = MixtureSampler([10, 30], [1, 1], 20, max_laps=2)
    Path("plan.json").write_text(json.dumps(mix.state_dict()))
    assert ask("plan --state plan.json -w 1 -b 1 --epochs 2")["sources"][0]["laps"] == 2
    assert "would pass its max_laps of 2" in refusal("plan --state plan.json -w 1 -b 1 --epochs 3")
    MixtureSampler([10, 30], [1, 1], 20).load_state_dict(mix.state_dict())
