"""Run on two ranks: nothing of shardeck's keeps gloo's threads past `destroy_process_group`."""

import copy
import gc
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # If first imported under a process group, it keeps that group.
from support.threads import gloo_threads
from torch.distributed.device_mesh import init_device_mesh

import shardeck
from shardeck import DataLoader, DistributedSampler, gather, verify

DESTROYED = "has been destroyed: use it before destroy_process_group"


def mesh():
    return init_device_mesh("cpu", (1, 2, 1), mesh_dim_names=("replicate", "shard", "tp"))


GROUPS = {
    "world": lambda: dist.group.WORLD,
    "new": dist.new_group,
    "mesh": mesh,
    "slice": lambda: mesh()["replicate", "shard"],
    "of a mesh": lambda: mesh().get_group("shard"),
}


def start(name):
    place = Path(name).absolute().as_uri()
    dist.init_process_group("gloo", place, timedelta(seconds=90), 2, int(os.environ["RANK"]))
    dist.barrier()  # Or one rank may destroy the group while the other still connects.


def assert_gathers(loader):
    verify(loader, group=loader.group)
    assert gather(torch.cat(list(loader)), loader).tolist() == list(range(9))


def loaders_over(group):
    sampler = DistributedSampler(9, group=group)
    loader = DataLoader(range(9), 2, shuffle=True, group=group)
    assert loader.group is group
    tokens = shardeck.TokenBatchSampler(DistributedSampler(9, group=group), [1] * 9, 2)
    return [
        loader,
        copy.deepcopy(loader),
        DataLoader(range(9), 2, sampler=sampler, group=group),
        DataLoader(range(9), batch_sampler=tokens),
        DataLoader(range(9), 2, group=vars(loader)["group"]),  # as Lightning rebuilds one
    ]


def use_and_destroy(name, make):
    start(name)
    loaders = loaders_over(make())
    for loader in loaders:
        assert_gathers(loader)
    assert_gathers(DataLoader(range(9), 2, sampler=loader.sampler, group=loader.group))
    try:
        gather([], loader)
    except ValueError:
        assert gloo_threads()
    else:
        raise AssertionError("too few rows were accepted")
    dist.destroy_process_group()
    assert gloo_threads() == [], name
    return loaders[0]


def assert_refused(loader):
    with pytest.raises(RuntimeError, match=DESTROYED):
        gather(torch.cat(list(loader)), loader)
    with pytest.raises(RuntimeError, match=DESTROYED):
        verify(loader, group=loader.group)


def main():
    gc.disable()  # The threads must end at once, and not at some later collection.
    for name, make in GROUPS.items():
        loader = use_and_destroy(name, make)
        assert_refused(loader)
        # Its place among the ranks is still known.
        assert len(DataLoader(range(9), 1, sampler=loader.sampler)) == 5
        assert len(torch.cat(list(loader))) == 5
        start(f"after {name}")
        make()  # which takes the destroyed groups' names
        assert_refused(loader)
        dist.destroy_process_group()

    start("one group")
    whole = mesh()
    loader = DataLoader(range(9), 2, group=whole["shard"])
    assert loader.group == whole["shard"]
    with pytest.raises(ValueError, match=r"group=.* conflicts with the sampler's"):
        DataLoader(range(9), 2, sampler=loader.sampler, group=dist.new_group())
    whole.note = lambda: "that cannot be pickled"
    assert_gathers(DataLoader(range(9), 2, group=whole["shard"]))
    loader = DataLoader(range(9), 2, group=(group := dist.new_group()))
    dist.destroy_process_group(group)
    assert loader.group is group  # since this function holds it
    with pytest.raises(RuntimeError, match=DESTROYED):
        gather(torch.cat(list(loader)), loader)

    loader = DataLoader(range(9), 2)
    rows = torch.cat(list(loader))
    dist.barrier()
    del whole, group
    gc.collect()  # pytest.raises leaves cycles
    dist.destroy_process_group()
    assert gloo_threads() == []
    with pytest.raises(ValueError, match=r"no process group: call gather .* before destroy"):
        gather(rows, loader)
    print("all passed")


if __name__ == "__main__":
    main()
