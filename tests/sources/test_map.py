"""`map` changes the items, and nothing else that a run does."""

import copy
import json
import pickle
from collections import UserDict
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.command import ask
from support.corpora import megatron, numbered
from support.for_workers import with_noise
from support.pages import blocks_of
from support.processes import ROOT
from support.streams import flatten
from torch.utils.data import Subset, default_collate

from shardeck import (
    Corpus,
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    ScheduledBatchSampler,
    Sequences,
)

WORKERS = [
    pytest.param({}, id="here"),
    pytest.param({"num_workers": 2, "multiprocessing_context": "fork"}, id="forked"),
    pytest.param(
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
        id="spawned",
        marks=pytest.mark.slow,
    ),
]


@pytest.fixture
def corpus(tmp_path):
    return Corpus(megatron(tmp_path / "web", numbered([3 + at * 7 % 11 for at in range(40)])))


def run_of(corpus, inner, outer, batch_size=4, seed=0, **options):
    """A mixture that reads each source for several laps."""
    web, code = (Sequences(part, 8, seed=seed) for part in corpus.split([3, 1]))
    mix = MixtureSampler({"web": inner(web), "code": code}, [2, 1])
    batches = ScheduledBatchSampler(mix, batch_size, 8, 16)
    return DataLoader(outer(mix.concat("source")), batch_sampler=batches, **options)


def plain(data):
    return data


def noisy(data):
    return data.map(with_noise)


def copied(data):
    return data.map(copy.deepcopy)


def rows(batches, key="input_ids"):
    return flatten(batch[key].tolist() for batch in batches)


@pytest.mark.parametrize("mmap", [None, False])
@pytest.mark.parametrize("workers", WORKERS)
def test_laps_state_and_reads_are_those_of_the_data_itself(corpus, tmp_path, workers, mmap):
    corpus = Corpus(tmp_path / "web", mmap=mmap)
    bare, mapped = run_of(corpus, plain, plain), run_of(corpus, copied, noisy, **workers)
    for expected, found in zip(bare, mapped, strict=True):
        assert found.pop("noise").shape == (4, 3)
        torch.testing.assert_close(found, expected)
        assert mapped.state_dict() == bare.state_dict()
    assert mapped.read_stats()["bytes"] >= bare.read_stats()["bytes"]
    assert (mapped.read_stats()["bytes"] > 0) == (mmap is False)


def test_it_reads_ahead(corpus, tmp_path):
    loader = run_of(Corpus(tmp_path / "web", mmap=False), copied, noisy, read_ahead=4)
    source, asked = loader.dataset.map(dict)._shardeck_source.leaves[0].source, []
    source.will_need = lambda draws: asked.append(draws) or []
    next(iter(loader))
    assert len(asked) == 5


@pytest.mark.parametrize("make", [DataLoader, torch.utils.data.DataLoader])
def test_each_epoch_is_another_lap(corpus, make):
    def epochs(data):
        loader = make(data, 4, sampler=DistributedSampler(data))
        return [rows(loader) for _ in range(2)]

    data = Sequences(corpus, 8)
    first, second = epochs(copied(copied(data)))
    assert [first, second] == epochs(data)
    assert sorted(first) != sorted(second)
    assert epochs(Subset(copied(data), range(9))) == epochs(Subset(data, range(9)))


def test_state_is_checked_and_leaves_a_rest(corpus):
    loader, bare = run_of(corpus, copied, noisy), run_of(corpus, plain, plain)
    list(islice(zip(loader, bare, strict=True), 4))
    with pytest.raises(ValueError, match="other data: the seed of source 'web'"):
        run_of(corpus, copied, noisy, seed=1).load_state_dict(loader.state_dict())
    web = corpus.split([3, 1])[0]
    rests = (Sequences(web, 8, after=each.state_dict()) for each in (loader, bare))
    assert len({*map(len, rests), len(Sequences(web, 8))}) == 2


def test_look_ups_find_the_documents(corpus, tmp_path):
    loader = run_of(corpus, copied, noisy)
    list(loader)
    expected = run_of(corpus, plain, plain).batch_sampler.documents_of(13)
    assert loader.batch_sampler.documents_of(13) == expected != []
    (state := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    found = ask(f"step 13 --state {state} --corpus {tmp_path}/web")["documents"]
    assert [(each["document"], each["start"]) for each in found] == [span[1:3] for span in expected]


@pytest.mark.parametrize("workers", WORKERS)
def test_seeded_randomness_depends_on_the_position_alone(corpus, workers):
    def build(*args, **options):
        return run_of(
            corpus,
            noisy,
            lambda data: noisy(noisy(data)),
            *args,
            collate_fn=list,
            seed_samples=True,
            **options,
        )

    def noise(batches):
        return [item["noise"].tolist() for item in flatten(batches)]

    expected, loader, resumed = noise(build()), build(), build(8, **workers)
    first = noise(islice(loader, 6))
    resumed.load_state_dict(loader.state_dict())
    assert first + noise(resumed) == expected
    assert {len(each) for each in expected} == {6, 9}
    # No two maps, generators or samples share a number.
    assert len(set(flatten(expected))) == len(flatten(expected))


def test_the_seeds_are_pinned(corpus):
    batch = DataLoader(noisy(Sequences(corpus, 8)), seed_samples=True).peek()
    assert batch["noise"][0].tolist() == pytest.approx([0.392753065, 0.213654518, 0.055289786])


def test_a_mapped_mixture_keeps_its_refusals(corpus):
    web, code = (Sequences(part, 8) for part in corpus.split([3, 1]))
    mix, swapped = MixtureSampler([web, code], [1, 9]), MixtureSampler([code, web], [9, 1])
    for make in (DataLoader, torch.utils.data.DataLoader):
        with pytest.raises(ValueError, match="would ignore the weights"):
            make(copied(mix.concat()), shuffle=True)
    with pytest.raises(ValueError, match="source 0 starts at index 0 in the sampler"):
        DataLoader(copied(swapped.concat()), sampler=mix)


def test_the_items_of_any_source_are_mapped():
    mix = MixtureSampler([range(3), [7, 8]], [1, 1])
    data = mix.concat().map(lambda number: number + 1).map(str)
    assert (len(data), list(data), data[-1]) == (5, ["1", "2", "3", "8", "9"], "9")


def test_a_subclass_makes_the_items_that_are_mapped(corpus):
    class Firsts(Sequences):
        def __getitem__(self, index):
            return super().__getitem__(index)["input_ids"][0].item()

    data = Firsts(corpus, 8)
    assert flatten(DataLoader(data.map(str), 4)) == [str(data[at]) for at in range(len(data))]


@pytest.mark.parametrize("style", ["plain", "transformers", "megatron"])
def test_boundaries_follow_the_new_tensors(corpus, style):
    def as_one_document(item):
        changed = {key: value + 0 for key, value in item.items()}
        return changed | {"position_ids": torch.arange(8), "note": "text", "pair": torch.ones(2)}

    data, whole = (
        Sequences(corpus, 8, style=style, varlen=True, isolate_documents=isolates)
        for isolates in ("positions", False)
    )
    batch = DataLoader(data.map(as_one_document), 3).peek()
    assert (batch.pop("note"), batch.pop("pair").shape) == (["text"] * 3, (3, 2))
    torch.testing.assert_close(batch, DataLoader(whole, 3).peek())


@pytest.mark.parametrize(
    "fn",
    [
        lambda item: item | {"input_ids": item["input_ids"][:4]},
        lambda item: item | {"input_ids": item["input_ids"].numpy()},
        lambda item: item | {"position_ids": item["position_ids"].int()},
        lambda item: {key: item[key] for key in ("input_ids", "labels")},
        lambda item: (item["input_ids"], item["labels"]),
    ],
)
def test_an_item_whose_boundaries_cannot_be_found_is_refused(corpus, fn):
    data = Sequences(corpus, 8, style="transformers", varlen=True).map(fn)
    with pytest.raises(ValueError, match="with varlen=True, fn must return a dict whose position"):
        DataLoader(data, 2).peek()


@pytest.mark.parametrize("kind", [dict, UserDict, type("Subclass", (dict,), {})])
def test_a_change_in_place_spares_the_items_that_a_source_keeps(kind):
    def add_one(item):
        item["tensor"] += 1
        item["nested"][0] += 1
        return item

    kept = [kind(tensor=torch.zeros(1), nested=[np.zeros(1)])]
    data = MixtureSampler([kept], [1]).concat().map(add_one).map(add_one)
    for item, expected in ((data[0], 2), (data[0], 2), (kept[0], 0)):
        assert item["tensor"].item() == item["nested"][0].item() == expected


def test_a_kept_row_is_copied_without_the_rest_of_its_tensor():
    table = torch.zeros(1000, 2)
    data = MixtureSampler([[SimpleNamespace(row=table[0])]], [1]).concat()
    row = data.map(lambda item: item.row.add_(1))[0]
    assert (row.tolist(), row.untyped_storage().nbytes(), table.sum()) == ([1, 1], 8, 0)


@pytest.mark.parametrize("make", [iter, DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("fn", [lambda _: [][0], lambda _: next(iter([]))])
def test_no_error_of_the_function_passes_for_the_end_of_the_data(corpus, make, fn):
    with pytest.raises(RuntimeError, match=r"fn raised (IndexError|StopIteration)"):
        list(make(Sequences(corpus, 8).map(fn)))


def test_it_pickles(corpus):
    data = copied(MixtureSampler([copied(Sequences(corpus, 8))], [1]).concat())
    twin = pickle.loads(pickle.dumps(data))
    torch.testing.assert_close(default_collate(list(twin)), default_collate(list(data)))


def test_a_bad_function(corpus):
    data = Sequences(corpus, 8)
    with pytest.raises(TypeError, match=r"fn must be a function .* got 'flip'"):
        data.map("flip")
    with pytest.raises(TypeError, match=r"fn must return an item, but .* returned None"):
        data.map(dict.clear)[0]


@pytest.fixture
def manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks_of(ROOT / "docs/map.md"):
        if language == "python":
            exec(code, names)
    return names


@pytest.mark.parametrize("isolates", [True, "positions"])
def test_the_manuals_fill_in_the_middle_keeps_exclusions_and_masks(manual, tmp_path, isolates):
    documents = numbered([9 + at * 7 % 30 for at in range(60)])
    masks = [np.asarray(document) % 3 != 0 for document in documents]
    corpus = Corpus.write(tmp_path / "masked", documents, "int32", masks)
    data = Sequences(corpus, 64, exclude=range(0, 60, 2), isolate_documents=isolates)
    first = 0 if isolates == "positions" else 1
    allowed = {token for document in documents[1::2] for token in document[first:] if token % 3}
    loader = DataLoader(data.map(manual["fill_in_the_middle"]), 99, seed_samples=True)
    (batch,), (before,) = loader, DataLoader(data, 99)
    inputs, targets = batch["input_ids"], batch["targets"]
    assert 10 < (inputs == manual["MIDDLE"]).sum() < 60
    assert torch.equal(batch["position_ids"], before["position_ids"])
    assert (targets[:, :-1] == inputs[:, 1:])[targets[:, :-1] != -100].all()
    learnt = set(targets.flatten().tolist()) - {-100}
    kept = set(inputs.flatten().tolist() + targets[:, -1].tolist()) - {-100}
    assert learnt == set(before["targets"].flatten().tolist()) & kept
    assert learnt <= allowed


@pytest.mark.parametrize(
    ("period", "times", "is_masked"),
    [(1, 32, True), (1, 31, False), (13, 32, True), (13, 31, False), (14, 32, False)],
)
def test_the_manuals_mask_of_repeats(manual, tmp_path, period, times, is_masked):
    document = [*range(100, 110), *[*range(1, period + 1)] * times, *range(200, 210)]
    corpus = Corpus.write(tmp_path / "repeats", [document], "int32")
    (item,) = Sequences(corpus, 1024, packing="whole").map(manual["mask_repeats"])
    assert (item["targets"] != -100).sum() == (0 if is_masked else len(document) - 1)
