"""CUDA tensors, over gloo and over NCCL."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from support.ranks import world
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import Subset, TensorDataset

from shardeck import DataLoader, DistributedSampler, gather, verify
from shardeck.integrations.accelerate import prepare

DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(DEVICE)


def check_pinned_batches_keep_an_exact_count():
    loader = DataLoader(torch.arange(64), 4, shuffle=True, pin_memory=True, num_workers=2)
    assert next(iter(loader)).is_pinned()
    assert loader.state_dict()["position"] == 4 * world()


def check_gather_leaves_tensors_on_their_device():
    for n in (1013, 1):
        loader = DataLoader(range(n), 8, shuffle=True)
        rows = torch.cat(list(loader))
        values = {
            "gpu": rows.to(DEVICE),
            "flags": (rows % 2 == 0).to(DEVICE),
            "cpu": rows,
            "list": rows.tolist(),
        }
        got = gather(values, loader)
        assert (got["gpu"].device, got["flags"].device, got["cpu"].device.type) == (
            DEVICE,
            DEVICE,
            "cpu",
        )
        assert got["gpu"].tolist() == got["cpu"].tolist() == got["list"] == list(range(n))
        assert got["flags"].tolist() == [row % 2 == 0 for row in range(n)]


def check_listed_tensors_land_on_the_receivers_device():
    for n in (21, 1):  # With one sample, a rank has no rows to show its device.
        sampler = DistributedSampler(n)
        rows = [{"gpu": row.to(DEVICE), "cpu": row} for row in torch.tensor(list(sampler))]
        got = gather(rows, sampler)
        assert {(row["gpu"].device, row["cpu"].device.type) for row in got} == {(DEVICE, "cpu")}
        assert [int(row["gpu"]) for row in got] == list(range(n))
    others = set(range(torch.cuda.device_count())) - {DEVICE.index}
    assert not any(map(torch.cuda.max_memory_allocated, others))


def check_the_fast_path_does_not_wait_for_the_gpu():
    rows = torch.arange(64, device=DEVICE)
    for data in (TensorDataset(rows, -rows), Subset(TensorDataset(rows, -rows), range(-64, 0))):
        torch.cuda.set_sync_debug_mode("error")
        try:
            batches = list(DataLoader(data, 4, shuffle=True, num_replicas=1))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        order = list(DistributedSampler(64, num_replicas=1))
        assert torch.cat([first for first, _ in batches]).tolist() == order


def check_a_subsets_bad_index_does_not_reach_the_gpu():
    with pytest.raises(IndexError):
        list(DataLoader(Subset(torch.arange(9, device=DEVICE), [0, 9]), 2, num_replicas=1))


def check_gather_pads_trailing_sizes():
    sampler = DistributedSampler(7, shuffle=False)
    rows = torch.ones(len(list(sampler)), dist.get_rank() + 1, dtype=torch.bfloat16, device=DEVICE)
    assert gather(rows, sampler).sum(1).tolist() == [row % world() + 1 for row in range(7)]


def check_gather_over_a_mesh():
    if dist.get_backend() == "nccl":
        mesh = init_device_mesh("cuda", (1, world()), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = dist.new_group()
    sampler = DistributedSampler(21, group=mesh)
    assert gather(torch.tensor(list(sampler), device=DEVICE), sampler).tolist() == list(range(21))


def check_verify():
    verify(DistributedSampler(9))
    with pytest.raises(ValueError, match="unread"):
        verify(DistributedSampler(9, 4, dist.get_rank()))


def check_the_accelerate_helper_places_batches():
    accelerator = Accelerator()
    assert next(iter(prepare(accelerator, DataLoader(range(8), 2)))).device.type == "cuda"
