"""Whatever wraps `Sequences`, the lap and the fingerprint arrive, or it is refused."""

import json
from functools import partial

import pytest
import torch
from support.corpora import megatron, numbered
from support.streams import flatten
from torch.utils.data import ConcatDataset, StackDataset, Subset, random_split

from shardeck import (
    Corpus,
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    ScheduledBatchSampler,
    Sequences,
    with_lap,
)

LENGTHS = [3 + at * 7 % 11 for at in range(24)]
SIZE = (sum(LENGTHS) - 1) // 8


@pytest.fixture
def data(tmp_path):
    return Sequences(Corpus(megatron(tmp_path / "web", numbered(LENGTHS))), 8)


def in_lap(data, indices, lap):
    spans = (data.spans(index, lap) for index in indices)
    return sorted(flatten(data.corpus[d][a:b].tolist() for d, a, b in own)[:-1] for own in spans)


def epoch_2(dataset, make=DataLoader, **options):
    sampler = DistributedSampler(dataset)
    sampler.set_epoch(2)
    loader = make(dataset, 4, sampler=sampler, **options)
    return sorted(flatten(batch["input_ids"].tolist() for batch in loader))


class Wrapper:
    __slots__ = ()

    def __len__(self):
        return SIZE


class Slotted(Wrapper):
    __slots__ = ("__inner", "unset")

    def __init__(self, inner):
        self.__inner = inner

    def __getitem__(self, index):
        return self.__inner[index]


class Calling(Wrapper):
    def __init__(self, fetch):
        self.fetch = fetch

    def __getitem__(self, index):
        return self.fetch(index)


class Lazy(Wrapper):
    def __init__(self, path, seed=0):
        self.path, self.seed = path, seed

    def open(self):
        return Sequences(Corpus(self.path), 8, seed=self.seed)

    def __getitem__(self, index):
        return self.open()[index]


class Declared(Lazy):
    def shardeck_datasets(self):
        return [self.open()]


class Reversed(Wrapper):
    def __init__(self, inner, keeps_lap):
        self.inner, self.keeps_lap = inner, keeps_lap

    def __getitem__(self, index):
        row = SIZE - 1 - int(index)
        return self.inner[with_lap(row, of=index) if self.keeps_lap else row]


WRAPPERS = {
    "slots": Slotted,
    "a bound method": lambda data: Calling(data.__getitem__),
    "a partial": lambda data: Calling(partial(data.__getitem__)),
    "with_lap": lambda data: Reversed(data, keeps_lap=True),
}


@pytest.mark.parametrize("make", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_lap_and_the_fingerprint_arrive(data, wrap, make):
    assert epoch_2(wrap(data), make) == in_lap(data, range(SIZE), 2)
    other = DistributedSampler(wrap(Sequences(data.corpus, 8, seed=1)))
    with pytest.raises(ValueError, match="other data: the seed"):
        other.load_state_dict(DistributedSampler(wrap(data)).state_dict())


def test_a_wrapper_declares_what_it_opens_later(data, tmp_path):
    assert epoch_2(Declared(tmp_path / "web")) == in_lap(data, range(SIZE), 2)
    with pytest.raises(ValueError, match="other data: the seed"):
        DataLoader(Declared(tmp_path / "web", 1)).load_state_dict(DataLoader(data).state_dict())

    class Wrong(Lazy):
        shardeck_datasets = Lazy.open

    with pytest.raises(TypeError, match=r"Wrong.shardeck_datasets\(\) must return a list"):
        DataLoader(Wrong(tmp_path / "web"))


def test_what_cannot_arrive_is_refused_at_the_first_batch(data, tmp_path):
    for hidden, message in (
        (Lazy(tmp_path / "web"), "cannot see .* shardeck_datasets"),
        (Calling(lambda index: data[index]), "cannot see"),
        (Reversed(data, keeps_lap=False), "has lost its lap.* shardeck.with_lap"),
    ):
        with pytest.raises(ValueError, match=message):
            next(iter(DataLoader(hidden, shuffle=True)))
    assert data[0].keys() == {"input_ids", "targets", "position_ids"}  # quiet outside a loader


def test_a_lost_lap_is_quiet_where_laps_are_alike(data):
    assert len(list(DataLoader(Reversed(data, keeps_lap=False)))) == SIZE
    unshuffled = Sequences(data.corpus, 8, shuffle=False)
    assert epoch_2(Reversed(unshuffled, keeps_lap=False)) == in_lap(unshuffled, range(SIZE), 0)


def looking_worker(worker):
    torch.utils.data.get_worker_info().dataset[0]  # a look at an item is no lost lap


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_notice_too(data, context):
    options = {"num_workers": 1, "multiprocessing_context": context}
    with pytest.raises(ValueError, match="has lost its lap"):
        epoch_2(Reversed(data, keeps_lap=False), worker_init_fn=looking_worker, **options)
    found = epoch_2(Slotted(data), worker_init_fn=looking_worker, **options)
    assert found == in_lap(data, range(SIZE), 2)


class First(Slotted):
    __slots__ = ()

    def __len__(self):
        return 9


@pytest.mark.parametrize("make", [DataLoader, torch.utils.data.DataLoader])
def test_part_of_the_sequences_stays_in_lap_0(data, make):
    train, _ = random_split(data, [SIZE - 5, 5], torch.Generator().manual_seed(0))
    assert epoch_2(train, make) == in_lap(data, train.indices, 0)
    assert type(train) is Subset
    assert epoch_2(First(data), make) == in_lap(data, range(9), 0)
    nested = Slotted(Subset(ConcatDataset([Subset(data, range(SIZE))]), range(-SIZE, 0)))
    assert epoch_2(nested, make) == in_lap(data, range(SIZE), 0)
    beside = ConcatDataset([First(data), data])
    expected = in_lap(data, range(9), 0) + in_lap(data, range(SIZE), 2)
    assert epoch_2(beside, make) == sorted(expected)


def test_a_part_stays_in_lap_0_as_a_source(data):
    mix = MixtureSampler({"all": data, "few": First(data)}, [0, 1])
    loader = DataLoader(mix.concat(), batch_sampler=ScheduledBatchSampler(mix, 9, 9, 3))
    laps = [sorted(batch["input_ids"].tolist()) for batch in loader]
    assert laps == [in_lap(data, range(9), 0)] * 3


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_run_whose_wrapper_moved_its_indices_leaves_no_rest(data, context):
    def state_of(dataset, make=DataLoader):
        workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
        sampler = DistributedSampler(dataset)
        next(iter(loader := make(dataset, 4, sampler=sampler, **workers)))
        return (loader if make is DataLoader else sampler).state_dict()

    corpus = data.corpus
    states = [
        state_of(Reversed(Sequences(corpus, 8), keeps_lap=True)),
        state_of(Reversed(Sequences(corpus, 8), keeps_lap=False), torch.utils.data.DataLoader),
        state_of(Subset(data, torch.arange(SIZE).flip(0))),
    ]
    (resumed := DataLoader(Reversed(data, keeps_lap=True), shuffle=True)).load_state_dict(states[0])
    for state in (*states, resumed.state_dict()):
        with pytest.raises(ValueError, match=r"no rest .* changed its indices or lost its lap"):
            Sequences(corpus, 8, after=state)
    data[0]  # a look
    assert len(Sequences(corpus, 8, after=state_of(Slotted(data)))) == SIZE - 5


def test_a_subset_as_a_source_has_all_its_corpora(data, tmp_path):
    other = Sequences(Corpus(megatron(tmp_path / "code", numbered([9] * 9))), 8)
    mix = MixtureSampler({"few": Subset(ConcatDataset([data, other]), [0, -1]), "x": 50}, [1, 1])
    described = json.loads(mix.state_dict()["order"])["data"]
    assert {name: len(parts) for name, parts in described.items()} == {"few": 2}


def test_each_object_is_searched_once(data):
    searched = []

    class Part(Wrapper):
        def __getitem__(self, index): ...

        def shardeck_datasets(self):
            searched.append(self)
            return [owner, data]

    owner = Calling(None)
    owner.parts = [Part() for _ in range(200)]
    described = json.loads(DistributedSampler(owner).state_dict()["order"])["data"]
    assert (len(searched), len(described["dataset"])) == (200, 1)


def test_the_search_gives_up_on_a_list_of_samples(data):
    searched = []

    class Sample:
        def shardeck_datasets(self):
            searched.append(self)
            return []

    wrapper = Calling(None)
    wrapper.samples, wrapper.parts = [Sample() for _ in range(10**5)], [data]
    assert "data" in json.loads(DistributedSampler(wrapper).state_dict()["order"])
    assert len(searched) == 1000


def test_a_state_that_lists_a_corpus_twice_or_not_at_all_loads(data, tmp_path):
    def with_parts(*datasets):
        state = DistributedSampler(data).state_dict()
        parts = {"dataset": [dataset._shardeck_source.describe() for dataset in datasets]}
        return state | {
            "position": 4,
            "order": json.dumps(json.loads(state["order"]) | {"data": parts}),
        }

    twice = DistributedSampler(StackDataset(data, data))
    twice.load_state_dict(with_parts(data, data))
    assert twice.remaining == SIZE - 4
    other = Sequences(data.corpus, 8, seed=1)
    both = DistributedSampler(StackDataset(data, Slotted(other)))
    both.load_state_dict(with_parts(data))
    with pytest.raises(ValueError, match="the number of corpora of the dataset is 2 in it"):
        twice.load_state_dict(with_parts(data, other))
    assert both.remaining == SIZE - 4
    with pytest.raises(ValueError, match="other data"):
        both.load_state_dict(with_parts(Sequences(data.corpus, 8, seed=2)))
