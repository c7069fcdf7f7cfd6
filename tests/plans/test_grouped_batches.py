import hashlib
import json
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.groups_twin import grouped_batches
from support.streams import flatten, real_batches

from shardeck import DataLoader, DistributedSampler, GroupedBatchSampler, MixtureSampler, gather
from shardeck._implicit.host import dealer_of, layout_of

# Batches of 4 make windows of 16,384, so this is two and a bit.
N = 33_000
GROUPS = np.random.default_rng(0).choice(5, N, p=[0.6, 0.3, 0.08, 0.019, 0.001])
NAMES = ["square", "wide", "tall", "very wide", "très haut"]


def batches(replicas=1, rank=0, groups=GROUPS, sampler=None, **options):
    options = options if "global_batch_size" in options else {"batch_size": 4} | options
    inner = DistributedSampler(len(groups), replicas, rank, **sampler or {})
    return GroupedBatchSampler(inner, groups, **options)


def loaders(replicas, groups=GROUPS, **options):
    sources = (batches(replicas, rank, groups, **options) for rank in range(replicas))
    return [DataLoader(range(len(groups)), batch_sampler=s, collate_fn=list) for s in sources]


ALL = list(batches())


@given(
    st.lists(st.integers(-1, 3), max_size=60),
    st.integers(1, 7) | st.fixed_dictionaries(dict.fromkeys(range(-1, 4), st.integers(1, 7))),
    st.tuples(st.integers(-5, 5), st.integers(0, 5), st.booleans(), st.booleans()),
)
@settings(max_examples=150)
def test_it_matches_the_twin(groups, sizes, flags):
    seed, epoch, shuffled, drop_last = flags
    sampler = DistributedSampler(len(groups), seed=seed, shuffle=shuffled, drop_last=drop_last)
    sampler.set_epoch(epoch)
    order, source = sampler.indices().tolist(), GroupedBatchSampler(sampler, groups, sizes)
    options = {"shuffled": shuffled, "drop_last": drop_last}
    expected = list(grouped_batches(order, groups, sizes, seed, epoch, **options))
    assert len(source) == len(expected)
    if groups and not expected:
        with pytest.raises(ValueError, match="the epoch is empty"):
            list(source)
    else:
        assert list(source) == expected


def test_it_matches_the_twin_across_windows():
    order = DistributedSampler(N).indices().tolist()
    assert list(grouped_batches(order, GROUPS, 4, 0, 0)) == ALL
    sizes = {0: 5, 1: 2, 2: 3, 3: 1, 4: 2}
    assert list(batches(batch_size=sizes)) == list(grouped_batches(order, GROUPS, sizes, 0, 0))


@pytest.mark.parametrize(
    ("sampler", "options", "pinned"),
    [
        ({"seed": 5}, {"batch_size": 4}, "92fa70435372dbef"),
        (
            {"seed": -1},
            {"batch_size": {label: 3 + label for label in range(7)}},
            "e9cd5e226ae949d3",
        ),
        ({"seed": 5, "drop_last": True}, {"batch_size": 32}, "273e6048b8de6553"),
        ({"shuffle": False}, {"batch_size": 4}, "18c7aa7d37720e10"),
        ({"seed": 5}, {"global_batch_size": 6}, "19904abc3a0ad49f"),
        ({"seed": 5}, {"batch_size": 3000}, "a8dc26128c67fdd2"),
    ],
)
def test_the_batches_and_their_state_never_change(sampler, options, pinned):
    size = 9_000_000 if options.get("batch_size") == 3000 else 40_000
    source = batches(3, 1, np.arange(size) ** 2 % 499 % 7, sampler, **options)
    source.set_epoch(2)
    found = [list(islice(source, 20)), source.state_dict(), source[-1], len(source)]
    source.set_epoch(2)
    found += list(source) if size == 40_000 else []
    assert hashlib.sha256(json.dumps(found).encode()).hexdigest()[:16] == pinned


def test_thirty_groups_give_few_short_batches_and_even_shares():
    shares = np.random.default_rng(1).dirichlet(np.full(30, 2.0))
    groups = np.sort(np.random.default_rng(1).choice(30, 132_000, p=shares))
    found = list(batches(groups=groups, batch_size=32))
    assert sorted(flatten(found)) == list(range(len(groups)))
    assert all(groups[min(batch)] == groups[max(batch)] for batch in found)
    rows = np.array([len(batch) for batch in found])
    assert rows.max() == 32
    assert (rows < 32).mean() <= 0.02
    seen = np.cumsum(np.eye(30)[[groups[batch[0]] for batch in found]] * rows[:, None], axis=0)
    in_order = np.eye(30, dtype=np.int32)[groups[DistributedSampler(len(groups)).indices()]]
    assert abs(seen - in_order.cumsum(0)[rows.cumsum() - 1]).max() < 2 * 32
    assert 0.35 < np.flatnonzero(rows[:4096] < 32).mean() / 4096 < 0.65


def test_the_labels_values_change_no_batch():
    named = [NAMES[label] for label in GROUPS]
    wide = GROUPS.astype(np.uint64) * np.uint64(2**62 - 1)
    for groups in (named, np.array(named), np.array(named, object), wide, torch.tensor(-GROUPS)):
        assert list(batches(groups=groups)) == ALL
    by_name = batches(
        groups=named, batch_size=dict(zip([*NAMES, "unused"], [1, 2, 3, 4, 5, 1], strict=True))
    )
    assert list(by_name) == list(batches(batch_size=dict(enumerate([1, 2, 3, 4, 5]))))
    flags = GROUPS[:500] > 0
    for groups in (flags, flags.tolist(), torch.tensor(flags)):
        found = batches(groups=groups, batch_size={False: 2, True: 3})
        assert list(found) == list(batches(groups=flags * 1, batch_size={0: 2, 1: 3}))


def test_sources_are_groups_that_follow_the_weights_and_their_phases():
    sources, phases = {"a": 50, "none": 0, "b": 1000}, [(0, [3, 0, 1]), (6000, [1, 0, 9])]
    sampler = MixtureSampler(sources, phases, 12_000)
    found = list(GroupedBatchSampler(sampler, "source", {"a": 4, "none": 1, "b": 8}))
    assert {(max(batch) < 50, min(batch) < 50) for batch in found} == {(True, True), (False, False)}
    assert {len(batch) for batch in found if batch[0] < 50} <= {1, 2, 3, 4}
    is_a = np.array(flatten(found)) < 50
    assert sorted(flatten(found)) == sorted(sampler.indices().tolist())
    assert is_a.reshape(6, -1).mean(1) == pytest.approx([0.75] * 3 + [0.1] * 3, abs=0.01)


def test_a_remix_adds_a_source_from_the_next_window_on():
    def source(sizes, batch_size):
        sampler = MixtureSampler(sizes, dict.fromkeys(sizes, 1), 40_000)
        return GroupedBatchSampler(sampler, "source", batch_size)

    old, sizes = source({"a": 70, "b": 30}, {"a": 4, "b": 2}), {"a": 70, "b": 30, "c": 9}
    whole = list(old)
    old.seek(100)
    new = source(sizes, {"a": 4, "b": 2, "c": 3})
    new.load_state_dict(old.state_dict(), remix=True)
    again = source(sizes, {"a": 4, "b": 2, "c": 3})
    again.load_state_dict(new.state_dict())
    rest, window = list(new), 16_384 // 2 // 4 + 16_384 // 2 // 2
    assert rest[: window - 101] == whole[100 : window - 1]
    assert np.mean(np.array(flatten(rest[window:])) >= 100) == pytest.approx(1 / 3, abs=0.01)
    assert list(again) == rest
    for changed in ({"a": 4, "b": 3, "c": 3}, {"a": 4, "b": 2, "c": 5}):
        with pytest.raises(ValueError, match="its batch_size"):
            source(sizes, changed).load_state_dict(old.state_dict(), remix=True)


@pytest.mark.parametrize("replicas", [3, 5000])
def test_ranks_share_one_list_in_equal_steps(replicas):
    padded = (ALL * 2)[: -(-len(ALL) // replicas) * replicas]
    for rank in (0, replicas - 1):
        assert list(batches(replicas, rank)) == padded[rank::replicas]
        assert list(batches(replicas, rank, sampler={"pad": False})) == ALL[rank::replicas]


@pytest.mark.parametrize("size", [N, 2 * 16_384 + 3])
def test_drop_last_leaves_only_full_batches(size):
    """The second size leaves a last window with no batch."""
    groups = GROUPS[:size]
    full = [batch for batch in batches(groups=groups) if len(batch) == 4]
    (loader,) = loaders(1, groups, sampler={"drop_last": True})
    assert list(loader) == full
    resumed = batches(groups=groups, sampler={"drop_last": True})
    resumed.load_state_dict(loader.state_dict())
    next(iter(resumed))
    assert resumed.sampler.epoch == 1
    last = int(DistributedSampler(size).indices()[-1])
    seen = [(step, 0) for step, batch in enumerate(full) if last in batch]
    assert batches(groups=groups, sampler={"drop_last": True}).locate(last) == seen
    assert list(batches(7, 2, groups, {"drop_last": True})) == full[2 : len(full) // 7 * 7 : 7]


@pytest.mark.parametrize("replicas", [2, 4, 12])
def test_a_global_batch_is_one_group_split_among_the_ranks(replicas):
    groups, sizes = GROUPS[:700], {0: 24, 1: 12, 2: 12, 3: 36, 4: 12}
    steps = list(batches(groups=groups, batch_size=sizes))
    assert min(map(len, steps)) < 12
    ranks = loaders(replicas, groups, global_batch_size=sizes)
    shares = [[(batch, loader.batch_num_real) for batch in loader] for loader in ranks]
    for step, parts in zip(steps, zip(*shares, strict=True), strict=True):
        width = -(-len(step) // replicas)
        assert {len(batch) for batch, _ in parts} == {width}
        assert flatten(batch for batch, _ in parts) == (step * replicas)[: width * replicas]
        assert flatten(batch[:real] for batch, real in parts) == step


@pytest.mark.parametrize("steps", [1, 1366, 1400])
def test_it_resumes_on_another_world_size(steps):
    before = loaders(3)[1]
    list(islice(before, steps))
    for rank, loader in enumerate(loaders(2)):
        loader.load_state_dict(json.loads(json.dumps(before.state_dict())))
        assert list(filter(None, real_batches(loader))) == ALL[3 * steps + rank :: 2]


def test_global_batches_resume_on_another_world_size_and_keep_a_fixed_length():
    options = {"global_batch_size": 4, "steps_per_epoch": 4200}
    before = batches(4, 3, **options)
    list(islice(before, 4000))
    after = loaders(2, **options)
    for loader in after:
        loader.load_state_dict(before.state_dict())
        assert (len(loader), loader.remaining) == (4200, 200)
    assert [a + b for a, b in zip(*map(real_batches, after), strict=True)] == ALL[4000:4200]


def test_nothing_reads_all_the_labels():
    endless = np.broadcast_to(np.int8(3), 10**12)
    assert len(next(iter(batches(8, 0, endless)))) == 4


def test_gather_restores_dataset_order():
    (loader,) = loaders(1, GROUPS[:500], global_batch_size=6)
    assert gather(flatten(loader), loader) == list(range(500))


def test_state_of_other_groups_or_sizes_is_refused():
    source, edited = batches(), GROUPS.copy()
    edited[next(iter(source))[0]] += 1
    for other, named in (
        (batches(groups=edited), "bookmark does not match these groups"),
        (batches(groups=GROUPS[::-1]), "groups_digest"),
        (batches(batch_size=8), "batch_size is 4, but here it is 8"),
        (batches(global_batch_size=4), "batch_size is 4, but here it is None"),
        (batches(sampler={"drop_last": True}), "drop_last is False"),
        (DistributedSampler(N), "kind is 'groups'"),
    ):
        with pytest.raises(ValueError, match=named):
            other.load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("groups", "options", "named"),
    [
        ([0, 1, 0], {"batch_size": None}, "either batch_size or global_batch_size"),
        ([0, 1, 0], {"batch_size": 2, "global_batch_size": 2}, "either .*got 2 and 2"),
        ([0, 1, 0], {"batch_size": 0}, "batch_size .*got 0"),
        ([0, 1, 0], {"batch_size": {}}, "batch_size has no groups"),
        ([0, 1, 0], {"batch_size": {0: 2, 1: 2.5}}, r"batch_size\[1\] .*2.5"),
        ([0, 1, 0], {"batch_size": {0: 2}}, r"groups\[1\] is 1, which the dict"),
        ([0, 1, 0], {"batch_size": {"0": 2}}, "a key of batch_size must be an integer, got '0'"),
        (["a", "b"], {"batch_size": {"a": 2}}, r"groups\[1\] is 'b', which batch_size lacks"),
        (["a", "b"], {"batch_size": {0: 2}}, "a key of batch_size must be a group's name, got 0"),
        ([(1, 2), (3, 4)], {}, "groups must have one dimension"),
        ({"a": 0, "b": 1}, {}, "groups must hold integers"),
        ("source", {}, "needs a MixtureSampler"),
        ("sources", {}, "or 'source', got 'sources'"),
        ([0, 1, 0], {"replicas": 2, "global_batch_size": 3}, "is 3, which 2 ranks do not divide"),
        ([0, 1], {"replicas": 2, "global_batch_size": {0: 2, 1: 5}}, r"size\[1\] is 5"),
        ([0, 1], {"replicas": 2, "global_batch_size": 2, "sampler": {"pad": False}}, "padding"),
        ([0, 1], {"steps_per_epoch": 2, "sampler": {"pad": False}}, "steps_per_epoch=2"),
        ([0, 1], {"steps_per_epoch": 2, "sampler": {"drop_last": True}}, "there are no batches"),
        (range(N), {"sampler": {"drop_last": True}}, "no batch is full"),
    ],
)
def test_bad_input_is_named(groups, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        list(batches(groups=groups, **options))


def test_sizes_and_labels_must_cover_the_data():
    sampler = MixtureSampler({"a": 5, "b": 5}, [1, 1], 10)
    for groups, sizes, named in (
        ("source", {"a": 2}, "no size for the source 'b'"),
        ("source", {"a": 2, "b": 2, "c": 2}, "has the key 'c'"),
        ([0, 1], 2, "groups has 2 entries, for 10 samples"),
    ):
        with pytest.raises(ValueError, match=named):
            GroupedBatchSampler(sampler, groups, sizes)
    with pytest.raises(ValueError, match="other sources"):
        GroupedBatchSampler(sampler, "source", 2).sampler = MixtureSampler([3, 7], [1, 1], 10)


@pytest.mark.parametrize("size", [{"batch_size": 4}, {"global_batch_size": 9}])
def test_each_row_knows_its_position_in_the_order(size):
    """Laps and sample seeds go by it."""
    source, order = batches(3, 2, **size), DistributedSampler(N).indices()
    plan = dealer_of(source).whole_epoch(layout_of(source))
    for step in range(0, plan.steps, 7):
        ((_, positions),) = plan.positions(step)
        assert order[positions].tolist() == source[step]
