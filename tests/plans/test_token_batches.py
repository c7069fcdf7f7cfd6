import hashlib
import json
from itertools import count, islice

import numpy as np
import pytest
import torch
from scipy import stats
from support import twin
from support.streams import flatten, real_batches

from shardeck import DataLoader, DistributedSampler, TokenBatchSampler, gather

N, BUDGET = 60_000, 16_384
LENGTHS = np.random.default_rng(0).lognormal(5.5, 1, N).clip(1, 4096).astype(np.int32)


def batches(replicas=1, rank=0, lengths=LENGTHS, sampler=None, **options):
    return TokenBatchSampler(
        DistributedSampler(len(lengths), replicas, rank, **sampler or {}),
        lengths,
        BUDGET,
        **options,
    )


def loaders(replicas, **options):
    return [
        DataLoader(range(N), batch_sampler=batches(replicas, rank, **options), collate_fn=list)
        for rank in range(replicas)
    ]


ALL = list(batches())


def test_padded_batches_are_nearly_all_real_tokens_and_in_no_order():
    longest = np.array([LENGTHS[batch].max() for batch in ALL])
    costs = longest * [len(batch) for batch in ALL]
    assert sorted(flatten(ALL)) == list(range(N))
    assert costs.max() <= BUDGET
    assert LENGTHS.sum() / costs.sum() >= 0.98
    assert abs(stats.spearmanr(longest[:400], range(400)).statistic) < 0.15


def test_summed_batches_fill_the_budget():
    costs = np.array([LENGTHS[batch].sum() for batch in batches(cost="sum")])
    assert (costs.sum(), costs.max()) == (LENGTHS.sum(), BUDGET)
    assert costs.mean() / BUDGET >= 0.99


@pytest.mark.parametrize("replicas", [2, 7, 500, 2000])
def test_ranks_share_one_list_in_equal_steps(replicas):
    padded = (ALL * 2)[: -(-len(ALL) // replicas) * replicas]
    for rank in (0, replicas // 2, replicas - 1):
        loader = DataLoader(range(N), batch_sampler=batches(replicas, rank), collate_fn=list)
        seen = [(batch, loader.batch_num_real) for batch in loader]
        assert [batch for batch, _ in seen] == padded[rank::replicas]
        assert [batch for batch, real in seen if real] == ALL[rank::replicas]
        assert list(batches(replicas, rank, sampler={"pad": False})) == ALL[rank::replicas]
        if replicas < len(ALL):
            whole = len(ALL) // replicas * replicas
            assert (
                list(batches(replicas, rank, sampler={"drop_last": True}))
                == ALL[rank:whole:replicas]
            )


@pytest.mark.parametrize("steps", [1, 130, 131, 400])
def test_it_resumes_on_another_world_size(steps):
    before = loaders(3)
    for loader in before:
        list(islice(loader, steps))
    state = before[0].state_dict()
    assert state["position"] == 3 * steps
    assert all(loader.state_dict() == state for loader in before)
    for rank, loader in enumerate(loaders(5)):
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        assert list(filter(None, real_batches(loader))) == ALL[3 * steps + rank :: 5]
        assert loader.state_dict()["position"] == len(ALL)
        next(iter(loader))
        assert loader.epoch == 1


def test_a_start_or_a_resume_reads_one_window():
    lengths = LENGTHS.copy()
    first = batches(lengths=lengths)
    list(islice(first, 900))
    state, order = first.state_dict(), first.sampler.indices()
    # Any read outside the third window now fails. The fingerprint's few lengths are spared.
    outside = np.r_[order[: 2 * 2**14], order[3 * 2**14 :]]
    lengths[outside[outside % (N // 256 + 1) > 0]] = -1
    resumed = batches(4, 1, lengths=lengths)
    resumed.load_state_dict(state)
    assert next(iter(resumed)) == ALL[901]
    endless = np.broadcast_to(np.int16(128), 10**12)
    assert len(next(iter(batches(lengths=endless)))) == 128


@pytest.mark.parametrize("steps", [100, 1000])
def test_steps_per_epoch_fixes_the_length(steps):
    for rank, loader in enumerate(loaders(2, steps_per_epoch=steps)):
        assert len(loader) == steps
        assert list(loader.batch_sampler) == (ALL * 2)[rank : 2 * steps : 2]
        loader.set_epoch(0)
        assert list(filter(None, real_batches(loader))) == ALL[rank : 2 * steps : 2]
        assert len(list(loader)) == steps


def test_a_resumed_epoch_of_fixed_length_keeps_its_end():
    first = batches(4, steps_per_epoch=10)
    list(islice(first, 7))
    resumed = batches(1, steps_per_epoch=10)
    resumed.load_state_dict(first.state_dict())
    assert list(resumed) == ALL[28:40]
    resumed.set_epoch(1)
    assert len(list(resumed)) == 10


def test_lengths_may_be_a_memory_map_or_tensor(tmp_path):
    np.save(tmp_path / "lengths.npy", LENGTHS.astype(np.uint16))
    for lengths in (np.load(tmp_path / "lengths.npy", mmap_mode="r"), torch.from_numpy(LENGTHS)):
        assert list(batches(lengths=lengths)) == ALL


def test_gather_restores_dataset_order():
    (loader,) = loaders(1)
    assert gather(flatten(loader), loader) == list(range(N))


def test_other_lengths_or_a_position_past_the_end_are_refused():
    with pytest.raises(ValueError, match="lengths_digest"):
        batches(lengths=LENGTHS + 1).load_state_dict(batches().state_dict())
    source, edited = batches(), LENGTHS.copy()
    edited[next(iter(source))[0]] -= 1
    assert batches(lengths=edited).state_dict() == batches().state_dict()  # not a spaced one
    with pytest.raises(ValueError, match="bookmark does not match these lengths"):
        batches(lengths=edited).load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match=f"position .*{len(ALL) + 1}"):
        batches().load_state_dict(source.state_dict() | {"position": len(ALL) + 1})
    with pytest.raises(ValueError, match="no bookmark"):
        batches().load_state_dict(batches().state_dict() | {"position": 1})


def test_a_loaders_length_is_that_of_the_pass_under_way_or_to_come():
    (loader,) = loaders(1)
    counts = []
    for _ in range(4):
        before, during = len(loader), [len(loader) for _ in loader]
        assert during == [before] * before
        counts.append(before)
    assert len(set(counts)) > 1


def test_a_pass_that_failed_does_not_seem_to_end():
    running = iter(TokenBatchSampler(DistributedSampler(3), [1, 11, 1], 10))
    for _ in range(2):
        with pytest.raises(ValueError, match="got 11"):
            next(running)


def test_batches_and_samples_are_not_confused():
    source = batches()
    next(iter(source))
    with pytest.raises(ValueError, match="counts token batches"):
        source.sampler.state_dict()
    source.sampler.load_state_dict(DistributedSampler(N).state_dict() | {"position": 9})
    with pytest.raises(ValueError, match="counts samples"):
        next(iter(source))


@pytest.mark.parametrize(
    ("lengths", "options", "named"),
    [
        ([1, 11, 1], {}, r"lengths\[1\].*max_tokens = 10, got 11"),
        ([1, 1, -4], {}, r"lengths\[2\].*-4"),
        (np.array([1, 2**63, 1], np.uint64), {}, r"lengths\[1\].*got 9"),
        (np.ma.array([1, 1, 1], mask=[0, 1, 0]), {}, "lengths is a masked array"),
        ([1, 1], {}, "2 entries, for 3 samples"),
        ([1, 2.5, 1], {}, r"lengths\[1\].*2.5"),
        ([1, 1, 1], {"cost": "max"}, "cost .*'max'"),
        ([1, 1, 1], {"max_rows": 0}, "max_rows .*0"),
        ([1, 1, 1], {"too_long": "skip"}, "too_long .*'skip'"),
        ([1, -1, 99], {"too_long": "alone"}, r"lengths\[1\].*-1"),
        ([1, 1, 1], {"steps_per_epoch": 0}, "steps_per_epoch .*0"),
    ],
)
def test_bad_input_is_named(lengths, options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        list(TokenBatchSampler(DistributedSampler(3), lengths, 10, **options))


@pytest.mark.parametrize("cost", ["padded", "sum"])
@pytest.mark.parametrize(("max_tokens", "max_rows"), [(600, 5), (600, None), (2**40, 7)])
def test_rows_are_limited_and_a_sample_over_the_budget_stands_alone(cost, max_tokens, max_rows):
    lengths = LENGTHS[:3000].astype(np.int64) * (max_tokens // 600)
    sampler, options = DistributedSampler(3000), {"max_rows": max_rows, "too_long": "alone"}
    source = TokenBatchSampler(sampler, lengths, max_tokens, cost=cost, **options)
    counted, found, order = len(source), list(source), sampler.indices().tolist()
    assert found == list(twin.token_batches(order, lengths, max_tokens, cost, 0, 0, max_rows or N))
    assert counted == len(found)
    assert max(map(len, found)) == max_rows or not max_rows
    assert {len(batch) for batch in found if lengths[batch].max() > max_tokens} == {1}


@pytest.mark.parametrize(
    ("cost", "pinned"), [("padded", "48c13e45da85b93b"), ("sum", "9abae05104f08aea")]
)
def test_limited_batches_and_their_state_never_change(cost, pinned):
    lengths, options = np.arange(40_000) ** 2 % 499, {"max_rows": 3, "too_long": "alone"}
    source = TokenBatchSampler(DistributedSampler(40_000), lengths, 450, cost=cost, **options)
    found = json.dumps([list(source), source.state_dict()])
    assert hashlib.sha256(found.encode()).hexdigest()[:16] == pinned


def test_too_long_may_change_at_a_resume_and_max_rows_may_not():
    first, lenient = batches(), batches(too_long="alone")
    first.seek(900)
    lenient.load_state_dict(first.state_dict())
    first.load_state_dict(lenient.state_dict())
    assert list(lenient) == list(first) == ALL[900:]
    with pytest.raises(ValueError, match="max_rows is None, but here it is 9"):
        batches(max_rows=9).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="max_rows is 9, but here it is None"):
        first.load_state_dict(batches(max_rows=9).state_dict())


def test_no_window_is_counted_twice():
    lengths, first = LENGTHS.copy(), batches(3)
    first.seek(130)
    loader = DataLoader(range(N), batch_sampler=batches(3, lengths=lengths))
    loader.load_state_dict(first.state_dict())
    assert loader
    lengths[first.sampler.indices()[-1]] = -1  # in the last window, which only a count reads
    assert loader
    assert loader.batch_sampler
    lengths[:] = LENGTHS
    left = loader.remaining
    lengths[:] = -1
    assert loader.remaining == left == len(first) - 130
    assert not batches(lengths=LENGTHS[:0])


@pytest.mark.parametrize("cost", ["padded", "sum"])
def test_windows_that_are_counted_together_have_the_batches_of_those_counted_alone(cost):
    lengths = np.random.default_rng(0).integers(1, 500, 40 * 2**14 + 5, np.int32)

    def of(values):
        sampler = DistributedSampler(len(values), 3000, 2999)
        return TokenBatchSampler(sampler, values, 4096, cost=cost)

    alone = list(of(lengths.astype(">i4")))  # Rust does not take this type.
    assert list(of(lengths)) == alone
    assert len(of(lengths)) == len(alone) > 10
    lengths[bad := of(lengths).sampler.indices()[-2]] = 5000
    assert of(lengths)[len(alone) // 2] == alone[len(alone) // 2]
    with pytest.raises(ValueError, match=rf"lengths\[{bad}\] must be between 0 and max_tokens"):
        len(of(lengths))


def test_a_long_count_warns_before_it_is_done(monkeypatch):
    monkeypatch.setattr("time.monotonic", count(step=0.1).__next__)
    endless = batches(lengths=np.broadcast_to(np.int16(128), 10**12))
    with pytest.raises(UserWarning, match=r"will take about 6,103,5\d\d s.*steps_per_epoch"):
        len(endless)
    assert len(endless[128 * 100]) == 128
