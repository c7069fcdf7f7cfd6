"""Default topologies, `gather` and `verify`."""

import copy
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.ranks import everyone, world
from support.streams import LENGTHS, SAMPLERS, SIZE, flatten, global_order

import shardeck
from shardeck import DataLoader, DistributedBatchSampler, DistributedSampler, gather, verify

Pair = namedtuple("Pair", "first second")

# Both are made before the process group exists.
EARLY = DistributedSampler(12)
with pytest.MonkeyPatch.context() as patch:
    patch.delenv("WORLD_SIZE")
    USED_TOO_EARLY = DistributedSampler(12)
    len(USED_TOO_EARLY)


def check_topology_is_resolved_at_first_use():
    assert (EARLY.num_replicas, EARLY.rank) == (world(), dist.get_rank())
    assert DistributedSampler(12, num_replicas=world()).rank == dist.get_rank()
    with pytest.raises(RuntimeError, match="topology changed from rank 0 of 1"):
        list(USED_TOO_EARLY)
    with pytest.raises(ValueError, match="num_replicas=5"):
        DistributedSampler(12, num_replicas=5)


def check_a_sampler_with_a_group_can_be_copied():
    sampler = DistributedSampler(13, group=dist.new_group())
    for twin in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        assert gather(list(twin), twin) == list(range(13))


def check_gather_returns_each_row_once_in_dataset_order():
    for n in (1012, 21, 2, 1):
        for pad, full in ((True, False), (True, True), (False, False)):
            batches = DistributedBatchSampler(DistributedSampler(n, pad=pad), 8, full_batches=full)
            loader = DataLoader(range(n), batch_sampler=batches)
            parts = list(loader)
            assert gather(torch.cat(parts) if parts else [], loader).tolist() == list(range(n))


def check_gather_under_torchs_loader_with_or_without_padding():
    sampler = DistributedSampler(1013)
    loader = torch.utils.data.DataLoader(range(1013), 8, sampler=sampler)
    rows = torch.cat(list(loader))
    sampler.set_epoch(1)  # the pass's own epoch is what counts
    assert gather(rows, loader).tolist() == gather(rows[: sampler.num_real], sampler).tolist()
    assert gather(rows, sampler).tolist() == list(range(1013))


def check_gather_keeps_structure_and_dtypes():
    def results(rows):
        return {
            "pair": Pair(rows.to(torch.bfloat16), rows % 2 == 0),
            "text": [f"row {row}" for row in rows.tolist()],
            "rest": (rows.numpy().astype(np.int16), torch.stack([rows, -rows]).T),
        }

    sampler = DistributedSampler(11)
    got, expected = gather(results(torch.tensor(list(sampler))), sampler), results(torch.arange(11))
    assert got.pop("text") == expected.pop("text")
    assert (type(got["pair"]), type(got["rest"][0])) == (Pair, np.ndarray)
    torch.testing.assert_close(got, expected)


def check_gather_pads_trailing_sizes():
    sampler = DistributedSampler(7, shuffle=False)
    rows = torch.tensor(list(sampler))[:, None].expand(-1, dist.get_rank() + 1)
    expected = [[row if at <= row % world() else -100 for at in range(world())] for row in range(7)]
    assert gather(rows, sampler, pad_value=-100).tolist() == expected


def check_gather_with_indices_for_every_sampler():
    for kind, make in SAMPLERS.items():
        loader = DataLoader(range(SIZE), 4, sampler=make())
        indices, rows = gather(torch.cat(list(loader)) * 2, loader, with_indices=True)
        assert indices.tolist() == (rows // 2).tolist() == global_order(kind)
        tokens = shardeck.TokenBatchSampler(make(), LENGTHS, 60)
        alone = shardeck.TokenBatchSampler(make(num_replicas=1), LENGTHS, 60)
        indices, rows = gather(flatten(tokens), tokens, with_indices=True)
        assert indices.tolist() == rows == flatten(alone)


def check_a_partial_pass_needs_indices():
    resumed = DistributedSampler(13)
    resumed.load_state_dict(resumed.state_dict() | {"position": 4})
    cases = {
        "dropped 1": DistributedSampler(13, drop_last=True),
        "position 4": resumed,
        "by weight": SAMPLERS["mixture"](),
    }
    for reason, sampler in cases.items():
        stream = list(sampler)
        with pytest.raises(ValueError, match=f"{reason}.*with_indices=True"):
            gather(stream, sampler)
        indices, rows = gather(stream, sampler, with_indices=True)
        assert indices.tolist() == rows
        assert sampler is not resumed or rows == shardeck.Permutation(13)[4:].tolist()


def check_one_ranks_mistake_in_gather_raises_on_all():
    sampler = DistributedSampler(12)
    with pytest.raises(ValueError, match="not been iterated"):
        gather([], sampler)
    rows = torch.tensor(list(sampler))
    mistakes = {
        r"rank 1: values has \d rows": rows[1:],
        "float32.* on rank 1": rows.float(),
        "rank 1: values must be": None,
        "missing on rank 1": {"rows": rows},
        "rank 1: .*pickle": [lambda: 0] * len(rows),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            gather(mistake if dist.get_rank() == 1 else rows, sampler)


def drop_two(rows):
    return torch.tensor([row for row in rows if row != 2], dtype=torch.int64)


def check_a_dropped_sample_is_not_taken_for_absent_padding():
    # Sample 2 is the last rank's, which also has the one row of padding.
    size, batch_size = 6 * world() - 1, 2 if world() == 2 else 1
    loader = DataLoader(range(size), batch_size, collate_fn=drop_two)
    rows = torch.cat(list(loader))
    with pytest.raises(ValueError, match=r"held 5 rows of the 6 .* indices="):
        gather(rows, loader)
    kept = [index for index in range(size) if index != 2]
    assert gather(rows * 2, loader, indices=rows).tolist() == [2 * index for index in kept]
    indices, text = gather(list(map(str, rows.tolist())), loader, indices=rows, with_indices=True)
    assert indices.tolist() == list(map(int, text)) == kept
    # Under torch's loader, only the values give it away.
    rows = torch.cat([drop_two(batch) for batch in loader.batch_sampler])
    with pytest.raises(ValueError, match="equals that of sample 0, which its padding repeats"):
        gather(rows, loader.batch_sampler)


def check_padding_may_be_left_out_under_any_collation():
    size = 6 * world() - 1
    for collate in (list, torch.tensor, lambda rows: torch.tensor([rows])):
        loader = DataLoader(range(size), 2, collate_fn=collate)
        real = [torch.as_tensor(batch).flatten()[: loader.batch_num_real] for batch in loader]
        for modulus in (size, 2, 1):
            expected = [index % modulus for index in range(size)]
            assert gather(torch.cat(real) % modulus, loader).tolist() == expected


def check_rows_that_name_their_samples_may_come_in_any_order():
    for kind, make in SAMPLERS.items():
        for stream in (make(), shardeck.TokenBatchSampler(make(), LENGTHS, 60)):
            got = [np.atleast_1d(item) for item in stream]
            rows = np.concatenate(got)
            expected = [i for i in gather(rows.tolist(), stream, with_indices=True)[1] if i % 3]
            named = np.sort(rows[rows % 3 > 0])[::-1]
            indices, values = gather(-named, stream, indices=named.tolist(), with_indices=True)
            assert indices.tolist() == (-values).tolist() == expected, kind
    sampler = DistributedSampler(12, shuffle=False)
    rows = list(sampler)
    own = rows[::-1] if dist.get_rank() else []
    assert gather(own, sampler, indices=own) == [i for i in range(12) if i % world()]
    mistakes = {
        "names sample 0, not in this rank's pass$": [0, *rows[1:]],
        "sample 1, not in this rank's pass that often": [1] * len(rows),
        "rows, but indices has 1": [1],
        "must be an integer, got 0.5": [0.5] * len(rows),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=f"rank 1: .*{message}"):
            gather(rows, sampler, indices=mistake if dist.get_rank() == 1 else rows)


def check_padding_in_the_middle_of_a_pass():
    groups = np.arange(SIZE) % 5
    batches = shardeck.GroupedBatchSampler(DistributedSampler(SIZE), groups, global_batch_size=6)
    loader = DataLoader(range(SIZE), batch_sampler=batches)
    steps = [(batch, loader.batch_num_real) for batch in loader]
    assert any(everyone(any(len(batch) > real for batch, real in steps[:-1])))
    padded, real = torch.cat([b for b, _ in steps]), torch.cat([b[:real] for b, real in steps])
    for rows, indices in ((padded, None), (real, None), (padded, padded)):
        assert gather(rows, loader, indices=indices).tolist() == list(range(SIZE))


def check_gather_keeps_a_mask():
    for size in (11, 1):
        sampler = DistributedSampler(size, pad=False)
        rows = np.array(list(sampler))
        got = gather({"a": np.ma.masked_where(rows % 3 == 0, rows)} if len(rows) else [], sampler)
        assert got["a"].tolist() == [row if row % 3 else None for row in range(size)]
    sampler = DistributedSampler(world(), shuffle=False)
    ragged = np.ma.ones((1, next(iter(sampler)) + 1))
    assert gather(ragged, sampler, pad_value=0)[0].tolist() == [1] + [None] * (world() - 1)


def check_gather_refuses_padding_that_the_dtype_would_change():
    sampler = DistributedSampler(world())
    list(sampler)
    for dtype, value in ((torch.uint8, -100), (torch.bool, -100), (torch.int64, 0.5)):
        assert gather(torch.ones(1, 2, dtype=dtype), sampler, pad_value=value).all()
        with pytest.raises(ValueError, match=f"{dtype} cannot hold pad_value={value}"):
            gather(torch.ones(1, dist.get_rank() + 1, dtype=dtype), sampler, pad_value=value)


def check_gather_in_many_rounds():
    def results(rows):
        wide = torch.stack([rows, -rows]).T
        return rows.to(torch.uint16), wide * 1j, rows.tolist(), wide[:, :0], (rows % 3 == 0).numpy()

    size = 100_003
    sampler = DistributedSampler(size)
    values = results(torch.tensor(list(sampler)))
    for got, rows in (
        (gather(values, sampler), torch.arange(size)),
        (gather(values, sampler, with_indices=True)[1], shardeck.Permutation(size)[:]),
    ):
        for column, expected in zip(got, results(torch.as_tensor(rows)), strict=True):
            assert np.array_equal(column, expected)


def check_a_listed_row_travels_without_its_batch():
    sampler = DistributedSampler(40)
    rows = gather(list(torch.tensor(list(sampler))), sampler)
    assert [(int(row), row.untyped_storage().nbytes()) for row in rows] == [
        (index, 8) for index in range(40)
    ]


def check_verify_passes_when_ranks_agree():
    for make in SAMPLERS.values():
        loader = DataLoader(range(SIZE), 4, sampler=make())
        assert verify(loader) is None
        next(iter(loader))
        assert verify(loader) is verify(shardeck.TokenBatchSampler(make(), LENGTHS, 60)) is None


def check_verify_names_the_field_and_the_ranks():
    odd = dist.get_rank() == 1
    late, moved = DistributedSampler(12), DistributedBatchSampler(DistributedSampler(12), 2)
    if odd:
        late.set_epoch(3)
        moved.seek(1)
    cases = {
        r"seed: 0 on ranks? 0.*; 1 on rank 1": DistributedSampler(12, seed=int(odd)),
        "epoch: 0 on .*; 3 on rank 1": late,
        "position: 0 on .* on rank 1": moved,
        "size": DistributedSampler(12 + odd),
        "batch_size": DataLoader(range(12), 2 + odd),
        "weights": shardeck.MixtureSampler([5] * 99, [1] * 98 + [1 + odd], 9),
        "digest of lengths": shardeck.TokenBatchSampler(
            DistributedSampler(5000), [1, 1 + odd] + [1] * 4998, 9
        ),
        "shard 1 is unread": DistributedSampler(12, world(), 0),
        f"shard {world()} is unread": DistributedSampler(12, 8, dist.get_rank()),
        "rank 1: source must be": None if odd else late,
    }
    for message, source in cases.items():
        with pytest.raises(ValueError, match=message):
            verify(source)
