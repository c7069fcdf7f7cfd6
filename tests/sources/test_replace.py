"""`map(fn, on_error=...)`."""

import errno

import numpy as np
import pytest
import torch
from support.shards import members_of, number_of, record, write_mds, write_tar, write_tars
from torch.utils.data import ConcatDataset, random_split

from shardeck import (
    DataLoader,
    DistributedSampler,
    GroupedBatchSampler,
    MixtureSampler,
    Permutation,
    Records,
    RepeatedSampler,
    ScheduledBatchSampler,
    TokenBatchSampler,
    WeightedSampler,
    gather,
)

BAD = (13, 207)


def decode(item):
    if (number := number_of(item)) in BAD:
        raise OSError("image file is truncated")
    return number, int(torch.randint(2**30, ()))


@pytest.fixture
def sources(tmp_path):
    write_tars(tmp_path / "a", [50, 50])
    write_mds(tmp_path / "b", [100], first=200)
    return Records(tmp_path / "a"), Records(tmp_path / "b")


def test_a_failure_names_the_shard_and_the_key(sources):
    data = (
        MixtureSampler(sources, [1, 1]).concat().map(lambda item: {"txt": item["txt"]}).map(decode)
    )
    for index, name in ((13, r"'000013' of \S*a/00000.tar"), (107, r"7 of \S*shard.00000.mds")):
        with pytest.raises(RuntimeError, match=f"OSError.*truncated.* record {name}") as raised:
            data[index]
        assert type(raised.value.__cause__) is OSError


def test_the_same_record_of_the_same_source_stands_in_on_any_ranks(sources):
    def epoch(ranks, **options):
        rows, replaced = [], 0
        for rank in range(ranks):
            mix = MixtureSampler(sources, [1, 1], num_replicas=ranks, rank=rank)
            data = mix.concat().map(decode, on_error="replace")
            loader = DataLoader(data, 20 // ranks, sampler=mix, seed_samples=True, **options)
            rows.append([torch.stack(batch, 1).tolist() for batch in loader])
            replaced += loader.read_stats()["replaced"]
        return [
            row for step in zip(*rows, strict=True) for batch in step for row in batch
        ], replaced

    rows, replaced = epoch(1)
    assert replaced == 2
    assert epoch(4) == epoch(2, num_workers=2) == (rows, 2)
    numbers = [number for number, _ in rows]
    assert (len(numbers), sum(number < 200 for number in numbers)) == (200, 100)
    # These values decide a run.
    assert sorted(number for number in set(numbers) if numbers.count(number) > 1) == [52, 240]


def test_each_lap_has_another_stand_in(sources):
    loader = DataLoader(sources[0].map(decode, on_error="replace"), 100, shuffle=True)
    twice = [int(numbers.bincount().argmax()) for _ in range(3) for numbers, _ in loader]
    assert twice == [Permutation(100, 13, lap)[0] for lap in range(3)]
    assert len(set(twice)) == 3
    with pytest.raises(ValueError, match=r"needs a run that reads shardeck\.Sequences"):
        ScheduledBatchSampler(DistributedSampler(sources[0]), 1, 1, 9).documents_of(0)


def test_it_is_counted_inside_a_wrapper(sources):
    part = sources[0].select(range(10, 20)).map(decode, on_error="replace")
    loader = DataLoader(ConcatDataset([part]), 4)
    assert [len(numbers) for numbers, _ in loader] == [4, 4, 2]
    assert loader.read_stats()["replaced"] == 1


def test_no_stand_in_comes_from_what_was_held_out(sources):
    train, _ = random_split(sources[0].map(decode, on_error="replace"), [90, 10])
    with pytest.raises(ValueError, match=r"a Subset takes part .* select first, and then map"):
        DataLoader(train, 4)
    DataLoader(random_split(sources[0].map(decode), [90, 10])[0], 4)


def replacing(records):
    return records.map(lambda item: decode(item)[0], on_error="replace")


def numbers_of(loader):
    return torch.cat(list(loader)).tolist()


class Repeating:
    def __init__(self, data, times):
        self.data, self.times = data, times

    def __len__(self):
        return len(self.data) * self.times

    def __getitem__(self, index):
        return self.data[index % len(self.data)]


def test_no_stand_in_has_a_weight_of_0(sources):
    weights = np.arange(100) % 2
    sampler = WeightedSampler(weights, 50, replacement=False)
    for each in (sampler, RepeatedSampler(sampler, 2), MixtureSampler([sampler], [1])):
        with pytest.raises(ValueError, match="a stand-in could have a weight of 0"):
            DataLoader(replacing(sources[0]), 10, sampler=each)
    DataLoader(sources[0].map(decode), 10, sampler=sampler)
    sampler = WeightedSampler(np.arange(1, 51), 50, replacement=False)
    numbers = numbers_of(DataLoader(replacing(sources[0].select(weights > 0)), 10, sampler=sampler))
    assert (len(numbers), set(numbers)) == (50, set(range(1, 100, 2)) - {13})


def test_a_sampler_that_is_swapped_in_is_checked(sources):
    loader = DataLoader(replacing(sources[0]), 10)
    loader.batch_sampler.sampler = WeightedSampler(np.arange(100), 50)
    with pytest.raises(ValueError, match="a weight of 0"):
        numbers_of(loader)


def test_no_stand_in_is_of_another_group(sources):
    def loader(data, groups):
        batches = GroupedBatchSampler(DistributedSampler(data), groups, 10)
        return DataLoader(data, batch_sampler=batches)

    with pytest.raises(ValueError, match="a stand-in could have another value in groups"):
        loader(replacing(sources[0]), np.arange(100) % 2)
    halves = ConcatDataset([replacing(sources[0].select(range(at, 100, 2))) for at in (0, 1)])
    by_halves = loader(halves, ["even"] * 50 + ["odd"] * 50)
    assert sorted(int((batch % 2).sum()) for batch in by_halves) == [0] * 5 + [10] * 5
    assert by_halves.read_stats()["replaced"] == 1
    with pytest.raises(ValueError, match="another value in groups"):
        loader(Repeating(halves, 2), [0] * 50 + [1] * 150)


def test_no_stand_in_is_of_another_source(sources):
    with pytest.raises(ValueError, match="a stand-in could have another source in the mixture"):
        DataLoader(replacing(sources[0]), 10, sampler=MixtureSampler([50, 50], [1, 0]))
    mix = MixtureSampler(sources, [1, 1])
    for data in (replacing(mix.concat()), Repeating(replacing(mix.concat()), 1)):
        loader = DataLoader(data, batch_sampler=GroupedBatchSampler(mix, "source", 10))
        assert sorted(int((batch >= 200).sum()) for batch in loader) == [0] * 10 + [10] * 10
        assert loader.read_stats()["replaced"] == 2


def test_no_stand_in_overruns_a_token_budget(sources):
    def loader(data, lengths):
        batches = TokenBatchSampler(DistributedSampler(data), lengths, 200, cost="sum")
        return DataLoader(data, batch_sampler=batches)

    with pytest.raises(ValueError, match="a stand-in could have another value in lengths"):
        loader(replacing(sources[0]), np.arange(1, 101))
    good = np.delete(np.arange(100), 13)
    numbers = numbers_of(loader(sources[0].select(good).map(number_of), good + 1))
    assert sorted(numbers) == good.tolist()
    assert len(numbers_of(loader(replacing(sources[0]), [20] * 100))) == 100


def test_no_stand_in_is_gathered(sources):
    sampler = DistributedSampler(100, shuffle=False)
    loader = DataLoader(replacing(sources[0]), 10, sampler=sampler)
    numbers = numbers_of(loader)
    for source in (loader, sampler):
        with pytest.raises(ValueError, match=r"gather: .* stand-in's row .* leave on_error out"):
            gather(numbers, source)
    loader = DataLoader(sources[0].map(number_of), 10, sampler=sampler)
    assert gather(numbers_of(loader), sampler) == list(range(100))


def test_torchs_loader_is_checked_too(sources):
    data, stock = replacing(sources[0]), torch.utils.data.DataLoader
    for whole in (data, ConcatDataset([data])):
        with pytest.raises(ValueError, match="a Subset takes part"):
            next(iter(stock(random_split(whole, [90, 10])[0], 4)))
        assert numbers_of(stock(whole, 4)) == [*range(13), 52, *range(14, 100)]
    with pytest.raises(ValueError, match="a weight of 0"):
        next(iter(stock(data, 4, sampler=WeightedSampler(np.arange(100), 50))))
    with pytest.raises(ValueError, match="another value in lengths"):
        next(
            iter(
                stock(
                    data, batch_sampler=TokenBatchSampler(DistributedSampler(100), range(100), 99)
                )
            )
        )
    numbers = numbers_of(stock(data, 4, sampler=(sampler := DistributedSampler(100))))
    with pytest.raises(ValueError, match="stand-in's row"):
        gather(numbers, sampler)


def test_a_record_that_lacks_a_field_is_replaced(tmp_path):
    path = write_tar(
        tmp_path / "a.tar", [("README.md", b""), *members_of(map(record, range(1, 40)))]
    )
    loader = DataLoader(Records(path, ["txt"]).map(number_of, on_error="replace"), 4)
    first, *rest = next(iter(loader)).tolist()
    assert (first > 0, rest, loader.read_stats()["replaced"]) == (True, [1, 2, 3], 1)


@pytest.mark.parametrize("one_in", [1, 4])
def test_frequent_failures_are_an_error(sources, one_in):
    data = sources[0].map(lambda item: 1 // (number_of(item) % one_in), on_error="replace")
    with pytest.raises(RuntimeError, match=r"over 5% .* of \S*\.tar, with ZeroDivisionError"):
        list(DataLoader(data, 10, shuffle=True))


def test_rare_failures_are_logged_and_never_add_up(sources, caplog):
    loader = DataLoader(sources[0].map(decode, on_error="replace"), 10, shuffle=True)
    assert sum(len(numbers) for _ in range(30) for numbers, _ in loader) == 3000
    assert loader.read_stats()["replaced"] == 30
    assert len(caplog.messages) == 16
    assert "record '000013' of" in caplog.messages[0]
    assert "image file is truncated" in caplog.messages[0]


@pytest.mark.parametrize(
    "outage", [OSError(errno.EIO, "x"), TimeoutError(), MemoryError(), KeyboardInterrupt()]
)
def test_an_outage_inside_fn_is_not_replaced(sources, outage):
    def fail(item):
        if number_of(item) == 0:
            raise outage
        return item

    with pytest.raises(type(outage)):
        sources[0].map(fail, on_error="replace")[0]


def test_a_bad_argument(sources):
    with pytest.raises(ValueError, match='on_error must be "raise" or "replace", got \'skip\''):
        sources[0].map(decode, on_error="skip")
