"""What 09ac931 saved of views and stages goes on, with the steps that the changelog gives."""

import json
import shutil
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support.command import ask
from support.corpora import as_lists
from support.processes import TESTS
from support.released import as_released
from torch.utils.data import Subset

from shardeck import Corpus, DataLoader, MixtureSampler, ScheduledBatchSampler, Sequences

FIXTURE = TESTS / "fixtures/views_09ac931"
SAVED = json.loads((FIXTURE / "states.json").read_text())
TWO = ["web/0", "web/1"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


def run(name="web", paths="web", seq_len=4, after=None, updates=400, **options):
    corpus = paths if isinstance(paths, Corpus) else Corpus(paths)
    data = Sequences(corpus, seq_len, after=after and SAVED[after]["state"], **options)
    mix = MixtureSampler({name: data}, [1])
    return DataLoader(mix.concat(), batch_sampler=ScheduledBatchSampler(mix, 2, 2, updates))


def epochs(corpus, **options):
    return DataLoader(Sequences(corpus, 4, **options), 2, shuffle=True)


def column():
    documents = as_lists(Corpus("web"))
    whole = Corpus.from_arrow(pa.chunked_array([documents[:30], documents[30:]]))
    return whole.select(SAVED["column"]["rows"])


def train_and_val():
    for name in ("train", "val"):
        Corpus(f"nano/{name}.bin", dtype="uint16").save(f"{name}.corpus")
    return Corpus(["train.corpus", "val.corpus"])


def subset():
    part = Subset(Sequences(Corpus("web"), 4), SAVED["subset"]["indices"])
    return DataLoader(part, 2, shuffle=True)


RESUMES = [
    ("inside the rest", lambda: run(seq_len=8, after="early")),
    ("renamed", lambda: run("pages", TWO)),
    ("excluded", lambda: run(exclude=[3, 7])),
    ("selection", lambda: epochs(Corpus("good.corpus"))),
    ("selection", lambda: epochs(Corpus("web").select(Corpus("web").lengths() > 3))),
    ("selection by file", lambda: epochs(Corpus("part.corpus"))),
    ("split with repeats", lambda: epochs(Corpus("repeats.corpus"))),
    ("column", lambda: epochs(column())),
    ("train and val", lambda: epochs(train_and_val())),
    (
        "whole file excluded",
        lambda: epochs(
            Corpus("nano/train.bin", dtype="uint16", eos=9), exclude={"nano/train.bin": "all"}
        ),
    ),
    ("subset", subset),
]


@pytest.mark.parametrize(("name", "build"), RESUMES, ids=[name for name, _ in RESUMES])
def test_it_resumes_with_the_same_batches(name, build):
    first, second = build(), build()
    first.load_state_dict(SAVED[name]["state"])
    second.load_state_dict(first.state_dict())
    for loader in (first, second):
        assert list(map(as_lists, islice(loader, 2))) == SAVED[name]["next"]


def go_on(name, paths, seq_len, batches):
    loader = run(paths=paths, seq_len=seq_len, after=name, style="megatron")
    loader.load_state_dict(SAVED[name]["state"], remix=True)
    tokens = [t for batch in islice(loader, batches) for t in batch["labels"].flatten().tolist()]
    assert len(tokens) == len(set(tokens)) == 2 * seq_len * batches
    return loader


def test_a_run_that_was_repeating_its_rest_begins_another_stage():
    saved = SAVED["past the rest"]
    with pytest.raises(ValueError, match=r"has been repeating its rest.* give after= this state"):
        run(paths=TWO, seq_len=8, after="early").load_state_dict(saved["state"])
    loader = go_on("past the rest", TWO, 8, (Corpus(TWO).num_tokens - 1) // 8 // 2)
    update = saved["state"]["position"] // 2 - 2
    assert [list(span[1:4]) for span in loader.batch_sampler.documents_of(update)] == [
        span[1:] for span in saved["documents"]
    ]
    Path("run.json").write_text(json.dumps(saved["state"]))
    rows = ask(f"step {update} --state run.json --corpus 'web/[01]'")["documents"]
    assert [[row[key] for key in ("document", "start", "stop")] for row in rows] == [
        span[1:] for span in saved["documents"]
    ]


def test_a_rest_that_was_a_whole_lap_begins_another_stage():
    with pytest.raises(ValueError, match="began it at a lap's end, give after= this state"):
        run(after="lap's end").load_state_dict(SAVED["a whole lap as rest"]["state"])
    go_on("a whole lap as rest", "web", 4, 40)


def test_a_split_that_has_grown():
    train = Corpus("web").split("9,1")[0]
    with pytest.raises(ValueError, match="goes on into what that held out"):
        run(paths=train, after="split")
    go_on("grown split", train, 4, 30)


@pytest.mark.parametrize("by", [None, "file"])
def test_a_selection_from_a_split_that_has_grown(by):
    def chosen(paths):
        train = Corpus(paths).split("1,1", by=by)[0]
        return train.select(train.lengths() > 3)

    next(iter(first := run(paths=chosen(TWO))))
    state = as_released(first.state_dict())
    with nullcontext() if by else pytest.raises(ValueError, match="into what that held out"):
        assert len(Sequences(chosen("web"), 4, after=state)) > len(first.dataset)


def test_exclusions_that_were_only_counted():
    state = SAVED["excluded"]["state"]
    for exclude in ([], [3], [3, 8]):
        with pytest.raises(ValueError, match="excluded 2 documents of source 'web'"):
            run(exclude=exclude).load_state_dict(state)
    (loader := run(exclude=np.array([3, 7, 9]))).load_state_dict(state)
    for each, verdicts in ((state, ["unknown"] * 2), (loader.state_dict(), [True, False])):
        Path("run.json").write_text(json.dumps(each))
        answers = [ask(f"document {number} --state run.json --corpus web") for number in (3, 4)]
        assert [answer["excluded"] for answer in answers] == verdicts
        assert "trained" not in {row["status"] for row in answers[0]["seen"]}
