"""Saved states of scheduled runs and of corpora. Their fixtures never change."""

import json
import random
from itertools import islice
from pathlib import Path

import pytest
from support.command import run
from support.corpora import numbered
from support.damage import damaged_states
from support.processes import TESTS
from support.released import as_released

from shardeck import (
    Corpus,
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    ScheduledBatchSampler,
    Sequences,
)

FIXTURES = [TESTS / f"fixtures/state_v1_{name}.json" for name in ("runs", "stages", "laps")]
RAMP = [(0, 4), (3, 8)]


def write_corpora():
    documents = numbered([index * 7 % 13 for index in range(60)])
    for at, name in enumerate(("web", "code", "wiki")):
        Corpus.write(name, documents[at * 20 :][:20], "uint16")


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpora()


def sequences(name):
    return Sequences(Corpus(name).split("9,1")[0], 3, seed=5)


def scheduled(schedule=RAMP):
    batches = ScheduledBatchSampler(DistributedSampler(13, seed=2), 2, schedule, 20)
    return DataLoader(range(13), batch_sampler=batches)


def pretraining(*names, nest=False):
    sources = {name: sequences(name) for name in names}
    mix = MixtureSampler(sources, [(0, [1, 2]), (200, [3, 1])])
    if nest:
        mix = MixtureSampler({"both": mix, "wiki": sequences("wiki")}, [2, 1])
    return DataLoader(mix.concat(), batch_sampler=ScheduledBatchSampler(mix, 2, RAMP, 50))


def after(loader, batches, earlier=None, remix=False):
    if earlier is not None:
        loader.load_state_dict(earlier.state_dict(), remix=remix)
    list(islice(loader, batches))
    return loader


def second_stage():
    state = fixture("remixed_corpora")["state"]
    web = Sequences(Corpus("web").split("9,1")[0], 2, after=state)
    mix = MixtureSampler(
        {"web": web, "good": Sequences(Corpus("code").select([9, 3, 9]), 2)}, [1, 9]
    )
    return DataLoader(mix.concat(), batch_sampler=ScheduledBatchSampler(mix, 2, 2, 50))


def later_stage(before, exclude):
    """Its rests run out, and it has all the fields that a state may have."""
    state, corpus = before.state_dict(), Corpus("web").split("9,1")[0]
    sources = {"web": Sequences(corpus, 4, after=state, exclude=exclude)}
    sources["good"] = Sequences(Corpus("code").select([9, 3, 9]), 4, after=state)
    mix = MixtureSampler(sources, [9, 1], max_laps={"web": 40})
    return DataLoader(mix.concat(), batch_sampler=ScheduledBatchSampler(mix, 2, 2, 200))


def fourth_stage(exclude=(2, 5)):
    second = RUNS["rest"][1]()
    third = after(later_stage(second, [2]), 25, second, True)
    return later_stage(third, exclude), third


def whole_laps():
    loader, third = fourth_stage([2])
    return after(fourth_stage()[0], 20, after(loader, 3, third, True))


def with_skips(loader):
    loader.skip([2, 3, 9])
    return loader


def in_epoch_two(loader):
    loader.set_epoch(2)
    return loader


# name: (what loads the state, how it came about)
RUNS = {
    "scheduled": (scheduled, lambda: after(scheduled(), 11)),
    "skips": (scheduled, lambda: after(with_skips(scheduled()), 24)),
    "rescheduled": (
        lambda: scheduled([(0, 6), (9, 2)]),
        lambda: after(scheduled([(0, 6), (9, 2)]), 6, after(scheduled(), 10)),
    ),
    "corpus": (
        lambda: DataLoader(sequences("web"), 2, shuffle=True),
        lambda: after(in_epoch_two(DataLoader(sequences("web"), 2, shuffle=True)), 3),
    ),
    "pretraining": (
        lambda: pretraining("web", "code"),
        lambda: after(pretraining("web", "code"), 98),
    ),
    "nested_corpora": (
        lambda: pretraining("web", "code", nest=True),
        lambda: after(pretraining("web", "code", nest=True), 98),
    ),
    "remixed_corpora": (
        lambda: pretraining("wiki", "web"),
        lambda: after(pretraining("wiki", "web"), 40, after(pretraining("web", "code"), 30), True),
    ),
    "rest": (second_stage, lambda: after(second_stage(), 9, RUNS["remixed_corpora"][1](), True)),
    "whole_laps": (lambda: fourth_stage()[0], whole_laps),
}


def as_saved(name, loader):
    return loader.state_dict() if name == "whole_laps" else as_released(loader.state_dict())


def next_batches(loader):
    return [(b["input_ids"] if isinstance(b, dict) else b).tolist() for b in islice(loader, 5)]


def fixture(name):
    return next(
        runs[name] for runs in map(json.loads, map(Path.read_text, FIXTURES)) if name in runs
    )


@pytest.mark.parametrize("name", RUNS)
def test_the_state_loads_whole(name):
    saved, loader = fixture(name), RUNS[name][0]()
    loader.load_state_dict(saved["state"])
    assert json.dumps(as_saved(name, loader)) == json.dumps(saved["state"])
    assert next_batches(loader) == saved["next"]


@pytest.mark.parametrize("name", RUNS)
def test_the_same_run_saves_the_same_state(name):
    assert json.dumps(as_saved(name, RUNS[name][1]())) == json.dumps(fixture(name)["state"])


@pytest.mark.parametrize(
    "name", ["skips", "nested_corpora", "remixed_corpora", "rest", "whole_laps"]
)
def test_fuzzed_state_is_refused_cleanly_or_works(name):
    loader, refusals = RUNS[name][0](), []
    for damaged in damaged_states(fixture(name)["state"], random.Random(name)):
        before = loader.state_dict()
        try:
            loader.load_state_dict(damaged)
        except (TypeError, ValueError) as error:
            refusals.append(str(error))
            assert loader.state_dict() == before
    assert len(refusals) > 800
    assert [text for text in refusals if "state" not in text or len(text) > 1000] == []


@pytest.mark.parametrize("name", ["rest", "whole_laps"])
def test_a_rest_of_fuzzed_state_is_refused_cleanly_or_works(name):
    corpus, outcomes = Corpus("web").split("9,1")[0], set()
    for damaged in damaged_states(fixture(name)["state"], random.Random(0)):
        try:
            outcomes.add(len(Sequences(corpus, 2, after=damaged, exclude=[2, 5])[-1]["targets"]))
        except (TypeError, ValueError) as error:
            outcomes.add(len(str(error)) < 1000)
    assert outcomes == {2, True}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["remixed_corpora", "rest", "whole_laps"])
def test_the_command_answers_or_refuses_fuzzed_state(name):
    states = islice(damaged_states(fixture(name)["state"], random.Random(0)), 600)
    questions = ("plan", "step 3 --corpus web", "document 1 --corpus web")
    statuses = set()
    for at, damaged in enumerate(states):
        Path("run.json").write_text(json.dumps(damaged))
        status, _, error = run(f"{questions[at // 3 % 3]} --state run.json")
        assert len(error) < 1000
        statuses.add(status)
    assert statuses == {0, 2}
