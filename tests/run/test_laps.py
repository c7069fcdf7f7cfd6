"""The lap reaches a dataset of sequences, and saved state recognises its corpus."""

import json
import shutil

import pytest
import torch
from support.corpora import megatron, numbered
from support.streams import flatten
from torch.utils.data import ConcatDataset, StackDataset

import shardeck
from shardeck import Corpus, DataLoader, DistributedSampler, MixtureSampler, Permutation, Sequences

LENGTHS = [3 + at * 7 % 11 for at in range(24)]


@pytest.fixture
def data(tmp_path):
    return Sequences(Corpus(megatron(tmp_path / "web", numbered(LENGTHS))), 8)


@pytest.fixture
def other(tmp_path):
    """As many documents and tokens as `data`."""
    documents = [[1000 + token for token in document] for document in numbered(LENGTHS)]
    return Sequences(Corpus(megatron(tmp_path / "code", documents)), 8)


def tokens(data, index, lap):
    spans = data.spans(index, lap)
    return flatten(data.corpus[document][a:b].tolist() for document, a, b in spans)[:-1]


def lap(data, number):
    return [tokens(data, index, number) for index in Permutation(len(data), 0, number)]


def rows(loader):
    return flatten(batch["input_ids"].tolist() for batch in loader)


@pytest.mark.parametrize(
    "context",
    [
        None,
        "fork",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("spawn", "forkserver")),
    ],
)
def test_each_epoch_is_a_lap_under_persistent_workers(data, context):
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(data, 4, shuffle=True, **workers if context else {})
    assert [rows(loader), rows(loader)] == [lap(data, 0), lap(data, 1)]
    assert sorted(lap(data, 0)) != sorted(lap(data, 1))


@pytest.mark.parametrize("batched", [False, True])
def test_a_sampler_built_on_the_dataset_takes_the_lap_through_torchs_loader(data, batched):
    sampler = DistributedSampler(data)
    sampler.set_epoch(3)
    batches = shardeck.DistributedBatchSampler(sampler, 4)
    given = {"batch_sampler": batches} if batched else {"sampler": sampler, "batch_size": 4}
    assert rows(torch.utils.data.DataLoader(data, **given, num_workers=1)) == lap(data, 3)
    assert [data[index]["input_ids"].tolist() for index in batches[1]] == lap(data, 3)[4:8]


def test_without_a_shuffle_every_epoch_is_lap_0(data):
    loader = DataLoader(data, 4)
    assert rows(loader) == rows(loader) == [tokens(data, at, 0) for at in range(len(data))]


def test_a_scheduled_batch_holds_two_laps(data):
    batches = shardeck.ScheduledBatchSampler(DistributedSampler(len(data)), 5, 10, 6)
    expected = flatten(lap(data, number) for number in range(3))[:60]
    assert rows(DataLoader(data, batch_sampler=batches)) == expected
    assert [data[i]["input_ids"].tolist() for i in batches.samples_of(2)] == expected[20:30]


def test_token_batches_carry_the_lap(data):
    batches = shardeck.TokenBatchSampler(DistributedSampler(data), [8] * len(data), 40)
    batches.set_epoch(2)
    assert sorted(rows(DataLoader(data, batch_sampler=batches))) == sorted(lap(data, 2))


def test_a_mixtures_sources_have_their_own_laps(data, other):
    size = len(data)
    sampler = MixtureSampler([size, size], [3, 1], 4 * size)
    read = rows(DataLoader(ConcatDataset([data, other]), 4, sampler=sampler))
    web, code = ([row for row in read if (row[0] >= 1000) == is_code] for is_code in (False, True))
    for number in range(3):
        expected = [tokens(data, at, number) for at in range(size)]
        assert sorted(web[number * size :][:size]) == sorted(expected)
    assert sorted(code) == sorted(tokens(other, at, 0) for at in range(size))


class Wrapped(torch.utils.data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index][0]


def test_wrappers_pass_the_lap_on(data):
    wrapped = DataLoader(Wrapped(StackDataset(data, range(len(data)))), 4, shuffle=True)
    wrapped.set_epoch(2)
    assert rows(wrapped) == lap(data, 2)


def test_other_datasets_get_plain_ints():
    loader = DataLoader(range(8), 4, shuffle=True)
    assert {type(index) for index in [*loader.sampler, *loader.batch_sampler[0]]} == {int}
    assert "data" not in json.loads(loader.state_dict()["order"])


def test_a_corpus_may_move_and_its_exclusions_change(data, tmp_path):
    loader = DataLoader(data, 4, shuffle=True)
    next(iter(loader))
    state = loader.state_dict()
    assert str(tmp_path) not in state["order"]
    for suffix in ("bin", "idx"):
        shutil.copy(tmp_path / f"web.{suffix}", tmp_path / f"moved.{suffix}")
    moved = DataLoader(Sequences(Corpus(tmp_path / "moved"), 8, exclude=[1]), 3, shuffle=True)
    moved.load_state_dict(state)
    assert rows(moved) == lap(data, 0)[4:]


def test_changed_data_is_refused_by_name(data, other):
    def mixed(code):
        sampler = MixtureSampler({"web": data, "code": code}, [1, 1], 100)
        return DataLoader(ConcatDataset([data, code]), 4, sampler=sampler)

    state = mixed(other).state_dict()
    with pytest.raises(ValueError, match=r"other data: the seed of source 'code' is 0 .* it is 1"):
        mixed(Sequences(other.corpus, 8, seed=1)).load_state_dict(state)
    with pytest.raises(ValueError, match=r"other data: the \w+ of source 'code'"):
        mixed(Sequences(other.corpus.split("9,1")[0], 8)).load_state_dict(state)
    with pytest.raises(ValueError, match="the dataset is not the sampler's"):
        DataLoader(other, sampler=DistributedSampler(data))
    sampler = DistributedSampler(len(data))
    sampler.load_state_dict(DistributedSampler(data).state_dict())
    with pytest.raises(ValueError, match=r"other data: the \w+ of the dataset"):
        DataLoader(other, sampler=sampler)


@pytest.mark.parametrize(
    ("field", "marks", "options"),
    [
        ("eos", {}, {}),
        ("bos", {"eos": 9, "bos": 4}, {}),
        ("isolate_documents", {"eos": 9}, {"isolate_documents": False}),
    ],
)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_other_positions_and_targets_need_a_remix(data, tmp_path, field, marks, options, is_mixed):
    def loader(marks, **options):
        own = Sequences(Corpus(tmp_path / "web", **marks), 8, **options)
        sampler = MixtureSampler([own], [1]) if is_mixed else DistributedSampler(own)
        return DataLoader(own, 4, sampler=sampler)

    next(iter(first := loader({"eos": 9})))
    state, changed = first.state_dict(), loader(marks, **options)
    with pytest.raises(ValueError, match=f"other data: the {field} of .* remix=True"):
        changed.load_state_dict(state)
    changed.load_state_dict(state, remix=True)
    changed.load_state_dict(state)  # as a framework does, after the script
    loader(marks, **options).load_state_dict(changed.state_dict())
    same = loader({"eos": 9}, varlen=False, pad_token=3)
    same.load_state_dict(state)
    assert rows(changed) == rows(same)


def test_a_dropped_source_is_still_known_when_it_returns(data, other):
    def continued(state, **sources):
        sampler = MixtureSampler(sources, [1] * len(sources), 100)
        sampler.load_state_dict(state or sampler.state_dict(), remix=True)
        next(iter(sampler))
        return sampler.state_dict()

    both = continued(None, web=data, code=other)
    dropped = continued(continued(both, web=data), web=data)
    assert continued(dropped, web=data, code=other)["position"] == 4
    with pytest.raises(ValueError, match="the seed of source 'code' is 0"):
        continued(dropped, web=data, code=Sequences(other.corpus, 8, seed=5))
    with pytest.raises(ValueError, match="'code2' has the data of the state's 'code'"):
        continued(continued(both, web=data, code=other), web=data, code2=other)


def test_an_assignment_that_would_be_ignored_is_refused(data):
    class Own(MixtureSampler):
        pass

    mix = MixtureSampler([4, 4], [1, 1])
    scheduled = shardeck.ScheduledBatchSampler(mix, 1, 1, 1)
    for owner, name in (
        (data, "exclude"),
        (mix, "weights"),
        (scheduled, "num_updates"),
        (scheduled, "batch_size"),
    ):
        with pytest.raises(AttributeError, match=f"setting {name} to 2 would have no effect"):
            setattr(owner, name, 2)
        assert name not in vars(owner)
    mix.note = Own([4], [1]).weights = "a subclass's or a user's own attribute"
    mix.seed = 3
    assert list(mix) == list(MixtureSampler([4, 4], [1, 1], seed=3))
