"""`shuffle="cuts"`: the tape with the documents left in their stored order."""

import json
import pickle
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import corpora
from support.corpora import as_lists, numbered
from support.processes import TESTS
from support.released import as_released

from shardeck import Corpus, DataLoader, MixtureSampler, ScheduledBatchSampler, Sequences

from .test_tape import LAPS, LENGTHS, SEEDS, check_lap, corpus_of

#: It never changes.
FIXTURE = TESTS / "fixtures/state_v1_cuts.json"
SOME_LENGTHS = [at * 7 % 13 for at in range(60)]


@settings(max_examples=60)
@given(LENGTHS, SEEDS, LAPS, st.booleans(), st.data())
def test_every_lap_is_the_twins(tmp_path_factory, lengths, seed, lap, isolate, data):
    file_ends = data.draw(st.lists(st.integers(0, len(lengths)), max_size=12))
    corpus = corpus_of(tmp_path_factory.mktemp("cuts"), lengths, file_ends)
    seq_len = data.draw(st.integers(1, sum(lengths) - 1))
    exclude = data.draw(st.sets(st.integers(0, len(lengths) - 1), max_size=3))
    check_lap(corpus, seq_len, seed, lap, "cuts", isolate=isolate, exclude=exclude)


@pytest.mark.parametrize("mmap", [None, False])
def test_a_megatron_document_of_several_sequences_is_one_document(tmp_path, mmap):
    pieces, groups = numbered(SOME_LENGTHS), [0, 0, 1, 5, 5, 14, 15, 40, 60, 60]
    corpus = Corpus(corpora.megatron(tmp_path / "web", pieces, groups=groups), mmap=mmap)
    assert list(map(len, corpus)) == [sum(SOME_LENGTHS[a:b]) for a, b in pairwise(groups)]
    for lap in range(4):
        check_lap(corpus, 7, 1, lap, "cuts")


@pytest.mark.parametrize("indexed", [True, False])
def test_a_split_of_many_files_has_cuts_of_its_own(tmp_path, indexed):
    writers = (corpora.megatron,) if indexed else (corpora.npy,)
    corpus = corpus_of(tmp_path, [at % 7 for at in range(300)], range(0, 300, 5), writers)
    for lap, part in enumerate(corpus.split("1,5,2")):
        check_lap(part, 9, 1, lap, "cuts", indexed)
        check_lap(part.split("1,1")[1], 9, 1, lap, "cuts", indexed)


@pytest.mark.parametrize(
    "lengths",
    [[1] * 500 + [3000] + [1] * 500, [0] * 3000 + [15, 15] + [0] * 3000],
    ids=["one giant", "nearly all empty"],
)
def test_uneven_corpora(tmp_path, lengths):
    check_lap(corpus_of(tmp_path, lengths), 7, 3, 1, "cuts")


def test_a_sequence_is_one_stretch_of_the_files_and_its_cuts_move(tmp_path):
    corpus = corpus_of(tmp_path, SOME_LENGTHS, [20])
    data, starts = Sequences(corpus, 16, shuffle="cuts"), set()
    for lap in range(20):
        for index in range(len(data)):
            tokens = np.concatenate([corpus[d][a:b] for d, a, b in data.spans(index, lap)])
            assert set(np.diff(tokens) % corpus.num_tokens) == {1}
        starts.add(tokens[0] % 16)
    assert len(starts) > 8


def loader(corpus, shuffle):
    return DataLoader(Sequences(corpus, 5, seed=3, shuffle=shuffle), 2, shuffle=True)


def taken(batches, count=5):
    return [batch["input_ids"].tolist() for batch in islice(batches, count)]


def test_a_pickle_keeps_it(tmp_path):
    data = Sequences(corpus_of(tmp_path, SOME_LENGTHS), 16, shuffle="cuts")
    copy = pickle.loads(pickle.dumps(data))
    assert [as_lists(copy[at]) for at in range(9)] == [as_lists(data[at]) for at in range(9)]


@pytest.mark.parametrize(
    ("saved", "other"), [("cuts", True), (True, "cuts"), ("cuts", False), (False, "cuts")]
)
def test_state_is_refused_by_another_shuffle(tmp_path, saved, other):
    corpus = corpus_of(tmp_path, SOME_LENGTHS)
    with pytest.raises(ValueError, match=f"shuffle of the dataset is {saved!r} .* is {other!r}"):
        loader(corpus, other).load_state_dict(loader(corpus, saved).state_dict())


@pytest.mark.parametrize(("saved", "other"), [("cuts", True), (True, "cuts")])
def test_with_no_index_it_is_the_default_tape(tmp_path, saved, other):
    corpus = corpus_of(tmp_path, SOME_LENGTHS, [20], (corpora.npy,))
    first, second = loader(corpus, saved), loader(corpus, other)
    taken(first, 3)
    second.load_state_dict(first.state_dict())
    assert taken(second) == taken(loader(corpus, saved), 8)[3:]


def alone(corpus):
    return loader(corpus, "cuts")


def beside_the_default_tape(corpus):
    web, code = corpus.split("2,1")
    sources = {"web": Sequences(web, 5, shuffle="cuts"), "code": Sequences(code, 5)}
    mix = MixtureSampler(sources, [3, 1])
    return DataLoader(mix.concat(), batch_sampler=ScheduledBatchSampler(mix, 2, [(0, 4)], 90))


# Each run, and the batches after which it was saved. The second is then in a later lap.
RUNS = {"cuts": (alone, 4), "cuts_in_a_mixture": (beside_the_default_tape, 80)}


@pytest.mark.parametrize("name", RUNS)
def test_the_released_state_is_saved_and_loads(tmp_path, name):
    (build, batches), saved = RUNS[name], json.loads(FIXTURE.read_text())[name]
    corpus = corpus_of(tmp_path, SOME_LENGTHS)
    first, second = build(corpus), build(corpus)
    taken(first, batches)
    assert json.dumps(as_released(first.state_dict())) == json.dumps(saved["state"])
    second.load_state_dict(saved["state"])
    assert taken(second) == saved["next"]
