"""Default topologies, `gather` and `verify`."""

import copy
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.streams import LENGTHS, SAMPLERS, SIZE, flatten, global_order

import shardeck
from on_ranks.common import world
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
