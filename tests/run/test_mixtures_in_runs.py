"""What a mixture counts and seeds in a run, and what it says of the usual mistakes."""

import pickle
import random
from itertools import islice

import pytest
import torch
from support.streams import flatten

from shardeck import (
    BatchSchedule,
    Corpus,
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    RepeatedSampler,
    ScheduledBatchSampler,
)
from shardeck._plans import skips


def test_consumed_stands_where_the_state_does():
    mix = MixtureSampler([range(50), range(50)], [1, 1])
    batches = ScheduledBatchSampler(mix, 2, 8, 5)
    loader = DataLoader(mix.concat(), batch_sampler=batches)
    list(islice(loader, 6))
    assert (loader.state_dict()["position"], mix.consumed()) == (8, {0: 4, 1: 4})
    batches.seek(11)
    assert (loader.state_dict()["position"], mix.consumed()) == (16, {0: 8, 1: 8})


class Noise:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return random.random()


@pytest.mark.parametrize("is_scheduled", [False, True])
@pytest.mark.parametrize("sizes", [(40, 80, 20), (80, 40, 80), (40, 20, 20)])
def test_seeds_are_the_unbroken_runs_whatever_the_epoch_size(sizes, is_scheduled):
    def run(epoch_size, state, steps):
        mix = MixtureSampler([50, 50], [1, 1], epoch_size)
        given = {"batch_size": 4, "sampler": mix}
        if is_scheduled:
            given = {"batch_sampler": ScheduledBatchSampler(mix, 4, 4, 99)}
        loader = DataLoader(Noise(), **given, collate_fn=list, seed_samples=True)
        if state:
            loader.load_state_dict(state)
        drawn = flatten(islice((batch for _ in range(9) for batch in loader), steps))
        return drawn, loader.state_dict()

    drawn, state = [], None
    for epoch_size in sizes:
        more, state = run(epoch_size, state, 22)
        drawn += more
    assert drawn == run(sizes[0], None, 66)[0]
    assert len(set(drawn)) == 264


def test_single_skips_are_merged_once(monkeypatch):
    merged, sizes = skips.merged, []

    def counting(ranges):
        sizes.append(len(ranges := list(ranges)))
        return merged(ranges)

    monkeypatch.setattr(skips, "merged", counting)
    batches = ScheduledBatchSampler(DistributedSampler(10**4, shuffle=False), 1, 1, 4000)
    for update in range(0, 4000, 2):
        batches.skip(update)
    assert flatten(pickle.loads(pickle.dumps(batches))) == list(range(1, 4000, 2))
    assert sum(sizes) < 10 * 2000


def test_a_sample_is_located_without_a_search_of_each_epoch():
    def run(epoch_size, updates, repeats):
        mix = MixtureSampler([10**9, 10**9], [1, 1], epoch_size)
        return ScheduledBatchSampler(RepeatedSampler(mix, repeats), None, 1000, updates)

    for repeats in (1, 2):
        long = run(10, 4 * 10**6, repeats)
        index = long.samples_of(3_000_000)[0]
        assert (3_000_000, 0) in long.locate(index)
        assert long.locate(index) == run(None, 4 * 10**6, repeats).locate(index)


def test_a_phase_that_the_run_never_reaches():
    def phased(start):
        return MixtureSampler([9, 9], [(0, [1, 1]), (start, [1, 2])])

    assert len(ScheduledBatchSampler(phased(39), 4, 4, 10)) == 10
    for sampler, where in (
        (phased(40), "position 40,"),
        (RepeatedSampler(phased(20), 2), "position 20,"),
        (MixtureSampler({"code": phased(20), "web": 9}, [1, 1]), "position 20 of source 'code',"),
    ):
        with pytest.warns(UserWarning, match=f"change at {where} which this run of 40 samples"):
            ScheduledBatchSampler(sampler, 4, 4, 10)


def test_a_mixtures_dataset_without_the_mixture():
    mix = MixtureSampler([range(9), range(9, 12)], [1, 3])
    with pytest.raises(ValueError, match=r"ignore the weights.*sampler=.*ConcatDataset\(\[dataset"):
        DataLoader(mix.concat(), shuffle=True)
    assert sum(index >= 9 for index in DataLoader(mix.concat(), sampler=mix)) == 9
    evenly = DataLoader(torch.utils.data.ConcatDataset([mix.concat()]), shuffle=True)
    assert sorted(map(int, evenly)) == list(map(int, DataLoader(mix.concat()))) == list(range(12))


def test_torchs_samplers_do_not_shuffle_a_mixtures_dataset():
    mix, stock = MixtureSampler([range(9), range(9, 12)], [1, 3]), torch.utils.data
    with pytest.raises(ValueError, match="ignore the weights"):
        stock.DataLoader(mix.concat(), shuffle=True)
    with pytest.raises(ValueError, match="ignore the weights"):
        stock.DistributedSampler(mix.concat(), 2, 0)
    assert list(stock.DistributedSampler(mix.concat(), 2, 0, shuffle=False)) == [0, 2, 4, 6, 8, 10]
    assert list(map(int, stock.DataLoader(mix.concat()))) == list(range(12))
    assert sum(index >= 9 for index in stock.DataLoader(mix.concat(), sampler=mix)) == 9
    evenly = stock.DataLoader(stock.ConcatDataset([mix.concat()]), shuffle=True)
    assert sorted(map(int, evenly)) == list(range(12))


def test_a_corpus_as_a_source(tmp_path):
    corpus = Corpus.write(tmp_path / "c", [[1], [2, 3]], "uint8")
    mix = MixtureSampler({"web": corpus}, [1])
    with pytest.raises(TypeError, match=r"'web' is a Corpus.* shardeck.Sequences\(corpus"):
        DataLoader(mix.concat(), 2, sampler=mix)
    assert len(DataLoader(corpus, 2, collate_fn=list)) == 1
    assert [batch.tolist() for batch in DataLoader(corpus)] == [[[1]], [[2, 3]]]


def loading(saved, sampler, steps=25):
    saved.set_epoch(1)
    list(islice(saved, steps))
    sampler.load_state_dict(saved.state_dict(), remix=True)
    return list(sampler)


def even(sources, epoch_size=None, **options):
    return MixtureSampler(sources, [1] * len(sources), epoch_size, **options)


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        (lambda: BatchSchedule({0: 4, 2: 8}), r"pass sorted\(global_batch_size.items\(\)\)"),
        (lambda: MixtureSampler([4, 4], {0: [1, 1], 1: [1, 2]}), r"pass sorted\(weights.items"),
        (lambda: MixtureSampler({"a": 4}, {0: {"a": 1}}), r"pass sorted\(weights.items"),
        (
            lambda: even([4]).load_state_dict({"epoch": 3, "data": even([4]).state_dict()}),
            r"whole checkpoint: pass its \['data'\]",
        ),
        (lambda: even([4]).load_state_dict({"model": {}}), "not a whole checkpoint"),
        (
            lambda: loading(even({"code": even([9])}), even({"code": even([9, 9])})),
            "add a new one to the outermost mixture",
        ),
        (
            lambda: loading(RepeatedSampler(even([9]), 2), RepeatedSampler(even([9, 9]), 2)),
            "give the mixture the epoch_size that it had",
        ),
        (
            lambda: loading(*(RepeatedSampler(even(s), 2, epoch_size=9) for s in ([9], [9, 9]))),
            "epoch_size is 9, but here it is 18.* give the mixture the epoch_size that it had",
        ),
        (
            lambda: loading(even([9, 9], 50), MixtureSampler([9, 9], [1, 0], 50, max_laps=[99, 2])),
            "source 1 would pass .* already past, so raise max_laps",
        ),
        (lambda: loading(even([9], 50), even([9], 50, max_laps=9)), "lower its weight"),
    ],
)
def test_a_refusal_says_the_cure(call, cure):
    with pytest.raises((TypeError, ValueError), match=cure):
        call()


def test_a_remix_under_repeats_works_with_a_fixed_epoch():
    saved, resumed = (RepeatedSampler(even(sources, 9), 2) for sources in ([9], [9, 9]))
    assert sum(index >= 9 for index in loading(saved, resumed, 2)) == 8
