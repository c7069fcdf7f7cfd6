"""`torch.distributed.checkpoint`, where only one of two model-parallel peers reads."""

from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from shardeck import DataLoader


def peers_loader(batches):
    loader = DataLoader(range(100), 4, num_replicas=1)
    list(islice(loader, batches))
    return loader


def position_in(folder):
    dcp.load({"w": torch.zeros(9), "loader": (loader := peers_loader(0))}, checkpoint_id=folder)
    return loader.state_dict()["position"]


def check_a_peer_that_never_read_warns_as_it_is_saved():
    if dist.get_rank() == 0:
        dcp.save({"w": torch.ones(9), "loader": peers_loader(5)}, checkpoint_id="everyone")
        return
    with pytest.warns(UserWarning, match="has read no batch.* only on processes that read it"):
        dcp.save({"w": torch.ones(9), "loader": peers_loader(0)}, checkpoint_id="everyone")


def check_only_the_reader_saves_and_every_peer_loads():
    own = {"loader": peers_loader(5)} if dist.get_rank() == 0 else {}
    dcp.save({"w": torch.ones(9), **own}, checkpoint_id="reader")
    assert position_in("reader") == 20


def check_ranks_without_peers_save_a_fresh_loader_quietly():
    dcp.save({"w": torch.ones(9), "loader": DataLoader(range(100), 4)}, checkpoint_id="fresh")
    assert position_in("fresh") == 0
