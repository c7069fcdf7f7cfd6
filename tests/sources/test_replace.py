"""`map(fn, on_error=...)`."""

import errno

import pytest
import torch
from support.shards import members_of, number_of, record, write_mds, write_tar, write_tars
from torch.utils.data import ConcatDataset, random_split

from shardeck import DataLoader, MixtureSampler, Records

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
