"""A loader over a bucket does all that one over the same files on a disk does."""

import os
import signal
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from support.corpora import megatron, npy, numbered

import shardeck
from shardeck import Corpus, DataLoader, MixtureSampler, Sequences

SEQ_LEN, ROWS = 16, 4
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = FORKED | {"persistent_workers": True}


@pytest.fixture(scope="module")
def opened(store, tmp_path_factory):
    """Opens a file as Sequences, from the bucket and from the disk."""
    folder = tmp_path_factory.mktemp("tokens")
    megatron(folder / "indexed", numbered(np.random.default_rng(0).integers(1, 30, 150).tolist()))
    npy(folder / "flat", [np.arange(10_000, 10_001 + 160 * SEQ_LEN)])
    npy(folder / "long", [np.arange(4000 * SEQ_LEN)])
    bucket = store.bucket(folder)

    def sequences(name, **options):
        far = Corpus(bucket.url(name), storage_options=store.storage_options | options)
        return Sequences(far, SEQ_LEN), Sequences(Corpus(folder / name), SEQ_LEN)

    return sequences


def plain(indexed, flat, **options):
    return DataLoader(indexed, ROWS, shuffle=True, **options)


def mixture(indexed, flat, **options):
    mix = MixtureSampler({"indexed": indexed, "flat": flat}, [2, 1], 120)
    return DataLoader(mix.concat("source"), ROWS, sampler=mix, **options)


def scheduled(indexed, flat, **options):
    mix = MixtureSampler({"indexed": indexed, "flat": flat}, [2, 1], 50)
    batches = shardeck.ScheduledBatchSampler(mix, ROWS, [(0, ROWS), (6, 2 * ROWS)], 24)
    return DataLoader(mix.concat(), batch_sampler=batches, **options)


def balanced(indexed, flat, **options):
    sampler = shardeck.DistributedSampler(indexed, 3, 1)
    batches = shardeck.ScheduledBatchSampler(sampler, ROWS, 6 * ROWS, 12, balance=True)
    return DataLoader(indexed, batch_sampler=batches, **options)


def noisy(item):
    return item | {"input_ids": item["input_ids"] + torch.randint(2**30, ())}


def mapped(indexed, flat, **options):
    mix = MixtureSampler({"indexed": indexed.map(noisy), "flat": flat}, [2, 1], 120)
    return DataLoader(mix.concat().map(noisy), ROWS, sampler=mix, seed_samples=True, **options)


def twins(opened, make, storage_options=None, **options):
    """A loader over the bucket, and one over the disk that has no workers."""
    sources = (opened(name, **storage_options or {}) for name in ("indexed", "flat.npy"))
    far, near = zip(*sources, strict=True)
    return make(*far, **options), make(*near)


def tokens(batch):
    return batch["input_ids"].tolist()


def eventful_run(loader):
    log = []

    def take(batches, count):
        log.extend((tokens(batch), loader.state_dict()) for batch in islice(batches, count))

    take(batches := iter(loader), 3)
    saved = loader.state_dict()
    log.append(tokens(loader.peek()))
    take(batches, 2)
    loader.batch_sampler.seek(14)
    log.append(tokens(loader.peek()))
    take(batches, 2)
    loader.load_state_dict(saved)
    take(batches, 3)
    if hasattr(loader, "update"):
        loader.skip(range(loader.update + 2, loader.update + 5))
    take(batches, 4)
    del batches
    log.append(loader.state_dict())
    loader.load_state_dict(log[-1])
    for _ in range(1 if hasattr(loader, "update") else 2):
        take(loader, None)
    return log


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (plain, {}),
        (plain, {"read_ahead": 0}),
        (mixture, {}),
        (mixture, {"collate_fn": lambda items: torch.utils.data.default_collate(items)}),
        (scheduled, {}),
        (mapped, {}),
        (mapped, FORKED),
        (mixture, PERSISTENT),
        (scheduled, FORKED),
        (balanced, {}),
    ],
)
def test_state_is_exact_through_seeks_loads_skips_peeks_and_an_early_exit(
    store, opened, make, options
):
    far, near = twins(opened, make, **options)
    store.proxy.set(delay=0.002)
    assert eventful_run(far) == eventful_run(near)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="here"),
        pytest.param(FORKED, id="forked"),
        pytest.param(PERSISTENT, id="persistent"),
        pytest.param(
            PERSISTENT | {"num_workers": 1, "multiprocessing_context": "spawn"},
            id="spawned",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_row_is_read_early_once_and_counted(store, opened, options):
    far, near = opened("flat.npy")
    # The parent has connections, and reads under way.
    parents = iter(DataLoader(far, ROWS, read_ahead=1))
    next(parents)
    loader, twin = DataLoader(far, ROWS, True, **options), DataLoader(near, ROWS, True)
    loader.set_epoch(1)
    twin.set_epoch(1)
    time.sleep(0.1)
    store.proxy.reset_counts()
    store.proxy.set(delay=0.02)
    for _ in range(2):
        assert list(map(tokens, loader)) == list(map(tokens, twin))
    stats, counts = loader.read_stats(), store.proxy.counts()
    assert counts.most_at_once > 4 * ROWS
    # On a busy machine, slow reads get rivals. Those count as retries, and may be cut short.
    # One row wraps round, and a few have a neighbour in their batch.
    assert 0.95 < (stats["requests"] - stats["retries"]) / (2 * (len(far) + 1)) <= 1
    rivals = stats["retries"] / (2 * len(far))
    assert stats["requests"] == pytest.approx(counts.requests, rel=0.05 + rivals)
    assert stats["bytes"] == pytest.approx(counts.bytes, rel=0.05 + rivals)
    assert stats["seconds_waited"] > 0
    assert tokens(next(parents)) == tokens(list(DataLoader(near, ROWS))[1])


@pytest.mark.parametrize("options", [{}, FORKED], ids=["here", "forked"])
def test_a_loop_that_stops_has_read_only_so_far_ahead(store, opened, options):
    batches = iter(DataLoader(opened("long.npy")[0], ROWS, True, read_ahead=6, **options))
    store.proxy.reset_counts()
    store.proxy.set(delay=0.01)
    assert len(list(islice(batches, 20))) == 20
    time.sleep(0.3)
    prefetched = 2 * options.get("num_workers", 0)
    assert 0 < store.proxy.counts().requests / ROWS - 20 - prefetched <= 6 + 1


def test_batches_that_were_read_ahead_need_no_storage(tmp_path):
    path = npy(tmp_path / "c", [np.arange(100 * SEQ_LEN)])
    expected = list(map(tokens, islice(plain(Sequences(Corpus(path), SEQ_LEN), None), 5)))
    loader = plain(Sequences(Corpus(path, mmap=False), SEQ_LEN), None, read_ahead=4)
    found = [tokens(next(batches := iter(loader)))]
    while loader.read_stats()["bytes"] < 5 * ROWS * SEQ_LEN * 4:  # Neighbours share a token.
        time.sleep(0.01)
    os.truncate(path, 0)
    assert found + list(map(tokens, islice(batches, 4))) == expected
    with pytest.raises(ValueError, match="has changed"):
        next(batches)


def test_ctrl_c_ends_a_stalled_read_and_loses_nothing(store, opened):
    sequences = opened("flat.npy", retry_seconds=3600, timeout=3600)
    far, near = (DataLoader(data, ROWS, shuffle=True) for data in sequences)
    batches = iter(far)
    before = far.state_dict()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job may ignore it.
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with store.proxy.faults(delay=3600), pytest.raises(KeyboardInterrupt):
            next(batches)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert far.state_dict() == before
    assert list(map(tokens, batches)) == list(map(tokens, near))


@pytest.mark.parametrize(
    ("make", "options"),
    [(plain, {}), (mixture, FORKED), (mixture, PERSISTENT), (scheduled, {}), (scheduled, FORKED)],
)
def test_the_loop_goes_on_after_an_outage(store, opened, make, options, recwarn):
    far, near = twins(opened, make, {"retry_seconds": 0.1}, read_ahead=4, **options)
    expected = [(tokens(batch), near.state_dict()) for batch in near]
    batches = iter(far)
    found = [(tokens(next(batches)), far.state_dict())]
    with store.proxy.faults(outage="reset"):
        for _ in range(2):
            with pytest.raises(ConnectionError, match=r"indexed|flat"):
                found.extend((tokens(batch), far.state_dict()) for batch in batches)
            assert far.state_dict() == found[-1][1]
    assert len(found) < len(expected)
    found += [(tokens(batch), far.state_dict()) for batch in batches]
    assert found == expected
    assert [str(each.message) for each in recwarn if "batch" in str(each.message)] == []


@pytest.mark.parametrize("is_mixed", [False, True])
def test_under_seed_samples_a_mapped_batchs_reads_overlap(store, opened, is_mixed):
    data, order = opened("long.npy")[0].map(noisy), {"shuffle": True}
    if is_mixed:
        mix = MixtureSampler([data, opened("flat.npy")[0]], [1, 1])
        data, order = mix.concat().map(noisy), {"sampler": mix}
    loader = DataLoader(data, 16, seed_samples=True, read_ahead=0, **order)
    store.proxy.reset_counts()
    store.proxy.set(delay=0.5)
    next(iter(loader))
    assert store.proxy.counts().most_at_once > 12  # more than either source has
