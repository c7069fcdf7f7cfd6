"""`torch.distributed.checkpoint`, where only one of two model-parallel peers reads."""

from itertools import islice

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from shardeck import DataLoader


def peers_loader(batches, size=100):
    loader = DataLoader(range(size), 4, num_replicas=1)
    list(islice(loader, batches))
    return loader


def position_in(folder, size=100, key="loader"):
    dcp.load({"w": torch.zeros(9), key: (loader := peers_loader(0, size))}, checkpoint_id=folder)
    return loader.state_dict()["position"]


def check_peers_that_have_all_read_nothing_save_their_start():
    dcp.save({"w": torch.ones(9), "loader": peers_loader(0)}, checkpoint_id="start")
    assert position_in("start") == 0


def check_the_readers_position_is_saved_whichever_peer_it_is():
    for reader in (0, 1):
        size, folder = 101 + reader, f"read by {reader}"
        loader = peers_loader(5 if dist.get_rank() == reader else 0, size)
        unread = peers_loader(0, size)
        dist.barrier()  # as a training step does
        dcp.save({"w": torch.ones(9), "loader": loader, "unread": unread}, checkpoint_id=folder)
        assert (position_in(folder, size), position_in(folder, size, "unread")) == (20, 0)


def check_the_readers_position_is_saved_after_all_have_looked():
    for reader in (0, 1):
        loader, folder = peers_loader(0, 103 + reader), f"looked at, and read by {reader}"
        next(iter(loader))
        if dist.get_rank() == reader:
            list(islice(loader, 5))
        dist.barrier()
        dcp.save({"w": torch.ones(9), "loader": loader}, checkpoint_id=folder)
        assert position_in(folder, 103 + reader) == 20


def check_only_the_reader_saves_and_every_peer_loads():
    own = {"loader": peers_loader(5)} if dist.get_rank() == 0 else {}
    dcp.save({"w": torch.ones(9), **own}, checkpoint_id="reader")
    assert position_in("reader") == 20


def check_ranks_without_peers_save_a_fresh_loader_quietly():
    dcp.save({"w": torch.ones(9), "loader": DataLoader(range(100), 4)}, checkpoint_id="fresh")
    assert position_in("fresh") == 0
