"""Loops that the user owns: timm's PrefetchLoader, ignite, and FSDP2 with its checkpoints."""

from itertools import islice

import ignite.distributed
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from support.ranks import assert_stream, steps_of
from support.streams import SIZE, chunks, flatten, global_order
from timm.data.distributed_sampler import RepeatAugSampler
from timm.data.loader import PrefetchLoader
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardeck

IMAGES = [(torch.zeros(3, 2, 2, dtype=torch.uint8), index) for index in range(SIZE)]
FEATURES = torch.rand(SIZE, 4, generator=torch.Generator().manual_seed(0))


def prefetched(batch_size=4, **options):
    loader = shardeck.DataLoader(IMAGES, batch_size, shuffle=True, **options)
    return loader, PrefetchLoader(loader, device=torch.device("cpu"))


def labels(batches):
    return [targets.tolist() for _, targets in batches]


def check_timm_shards_once_and_follows_its_scripts_set_epoch():
    _, wrapper = prefetched()
    for epoch in (0, 1, 5):
        wrapper.sampler.set_epoch(epoch)
        assert_stream(steps_of(labels(wrapper)), global_order("shuffle", epoch), 8)


def check_timm_resumes_at_the_batch_that_it_had_read_ahead():
    # At step 6 of 7 the wrapper already holds the epoch's last batch.
    for steps, workers in ((2, 0), (2, 1), (6, 0)):
        loader, wrapper = prefetched(num_workers=workers)
        for step, _ in enumerate(wrapper, 1):
            if step == steps:
                state = loader.state_dict(consumed_batches=step)
                break
        assert (state["epoch"], state["position"]) == (0, 8 * steps)
        loader, wrapper = prefetched(3)
        loader.load_state_dict(state)
        assert_stream(steps_of(labels(wrapper)), global_order("shuffle")[8 * steps :], 6)
        assert_stream(steps_of(labels(wrapper)), global_order("shuffle", 1), 6)


def check_timm_saves_again_in_a_resumed_pass():
    loader, wrapper = prefetched()
    loader.batch_sampler.seek(2)
    for step, _ in enumerate(wrapper, 1):
        assert loader.state_dict(consumed_batches=step)["position"] == min(8 * (2 + step), SIZE)
    assert step == 5


def check_repeats_are_dealt_as_timm_deals_them():
    theirs = RepeatAugSampler(IMAGES, shuffle=False, selected_round=0)
    ours = shardeck.RepeatedSampler(shardeck.DistributedSampler(IMAGES, shuffle=False), 3)
    assert list(theirs) == list(ours)[: len(theirs)] != []


def run_ignite(checkpoint=None):
    loader, seen, saved = shardeck.DataLoader(range(SIZE), 4, shuffle=True), [], {}
    engine = Engine(lambda engine, batch: seen.append(batch.tolist()))
    to_save = {"engine": engine, "loader": loader}

    def keep(state, name):
        saved[engine.state.iteration] = state

    engine.add_event_handler(Events.ITERATION_COMPLETED, Checkpoint(to_save, keep, n_saved=None))
    if checkpoint:
        Checkpoint.load_objects(to_save, checkpoint)
    engine.run(loader, max_epochs=3)
    return seen, saved


def check_ignite_reshuffles_and_resumes():
    whole, saved = run_ignite()
    for epoch in range(3):
        assert_stream(steps_of(whole[7 * epoch :][:7]), global_order("shuffle", epoch), 8)
    checkpoints = [saved]
    dist.broadcast_object_list(checkpoints)  # ignite saves on rank 0
    for step in (3, 7, 10, 14, 20):
        assert run_ignite(checkpoints[0][step])[0] == whole[step:], step


def check_ignites_auto_dataloader_does_not_shard_again():
    # It passes torch's DistributedSampler through, and takes the batch size as the global one.
    sampler = shardeck.MixtureSampler([40, 13], [1, 2], 71)
    loader = ignite.distributed.auto_dataloader(range(SIZE), batch_size=8, sampler=sampler)
    assert_stream(steps_of(loader), global_order("mixture"), 8)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))


def sharded_network():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard",))
    return fully_shard(network(), mesh=mesh), mesh


def descend(model, updates):
    """One optimizer step for each list of batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batches in updates:
        for batch in batches:
            (model(FEATURES[batch]).square().mean() / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_same_weights(sharded, plain):
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs)


def save(folder, model, loader):
    dcp.save({"model": get_model_state_dict(model), "loader": loader}, checkpoint_id=folder)


def load(folder, model, loader):
    state = {"model": get_model_state_dict(model), "loader": loader}
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(model, state["model"])


def check_fsdp2_resumes_from_a_distributed_checkpoint():
    model, mesh = sharded_network()
    loader = shardeck.DataLoader(range(SIZE), 4, shuffle=True, drop_last=True, group=mesh)
    descend(model, ([batch] for batch in islice(loader, 2)))
    save("fsdp", model, loader)

    model, mesh = sharded_network()
    loader = shardeck.DataLoader(range(SIZE), 2, shuffle=True, drop_last=True, group=mesh)
    load("fsdp", model, loader)
    descend(model, ([batch] for batch in loader))
    order = global_order("shuffle")
    steps = chunks(order[:16], 8) + chunks(order[16:52], 4)
    assert_same_weights(model, descend(network(), ([step] for step in steps)))

    alone = shardeck.DataLoader(range(SIZE), 5, shuffle=True, num_replicas=1)
    dcp.load({"loader": alone}, checkpoint_id="fsdp", no_dist=True)
    assert flatten(batch.tolist() for batch in alone) == order[16:]
    other = shardeck.DataLoader(range(SIZE), 5, shuffle=True, seed=1)
    with pytest.raises((ValueError, dcp.CheckpointException), match="seed"):
        dcp.load({"loader": other}, checkpoint_id="fsdp")


def check_fsdp2_follows_a_ramp_and_resumes_inside_an_update():
    def run(batch_size, resume):
        model, mesh = sharded_network()
        sampler = shardeck.DistributedSampler(SIZE, group=mesh)
        batches = shardeck.ScheduledBatchSampler(sampler, batch_size, [(0, 4), (2, 12), (4, 20)], 7)
        loader = shardeck.DataLoader(FEATURES, batch_sampler=batches)
        if resume:
            load("ramp", model, loader)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for batch in loader:
            model.set_requires_gradient_sync(loader.ends_update)
            (model(batch).square().mean() / loader.accumulation).backward()
            if loader.ends_update:
                optimizer.step()
                optimizer.zero_grad()
            elif loader.update == 3 and not resume:
                save("ramp", model, loader)
        return model

    order = iter(global_order("shuffle") + global_order("shuffle", 1))
    updates = [[list(islice(order, size))] for size in (4, 4, 12, 12, 20, 20, 20)]
    expected = descend(network(), updates)
    assert_same_weights(run(2, resume=False), expected)
    assert_same_weights(run(1, resume=True), expected)
