"""Plain `accelerator.prepare` is right, or raises."""

import contextlib
from itertools import islice
from unittest.mock import patch

import accelerate
import pytest
import torch
from accelerate import data_loader
from support.ranks import assert_stream, steps_of, world
from support.streams import LENGTHS, SIZE, flatten
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader as TorchLoader

import shardeck
from hosts.accelerate import parts
from hosts.accelerate.parts import accelerator_with
from shardeck import DataLoader, DistributedSampler, Permutation


def prepare(accelerator, loader):
    return accelerator.prepare(loader)


def order(epoch, start=0):
    return Permutation(SIZE, 0, epoch)[start:].tolist()


def bare(accelerator, state=None, **options):
    sampler = DistributedSampler(SIZE)
    if state:
        sampler.load_state_dict(sampler.state_dict() | state)
    return sampler, accelerator.prepare(TorchLoader(range(SIZE), 4, sampler=sampler, **options))


def check_case_1_data_is_not_sharded_twice():
    accelerator = accelerator_with(accumulation=2)
    sampler = DistributedSampler(range(128), num_replicas=accelerator.num_processes)
    steps = steps_of(accelerator.prepare(TorchLoader(range(128), batch_size=32, sampler=sampler)))
    assert set(flatten(steps)) == set(range(128))
    assert len(steps) == {1: 4, 2: 2, 3: 2}[world()]


def check_case_2_peers_get_equal_batches():
    sampler = DistributedSampler(range(8), num_replicas=1, rank=0, shuffle=False)
    loader = accelerator_with().prepare_data_loader(TorchLoader(range(8), 4, sampler=sampler))
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert len(loader) == 2


def check_gather_for_metrics_drops_the_padding_of_peers():
    accelerator = accelerator_with()
    loader = accelerator.prepare(DataLoader(range(9), 4, num_replicas=1))
    rows = flatten(accelerator.gather_for_metrics(batch).tolist() for batch in loader)
    assert sorted(rows) == sorted([*range(9)] * world())


def check_a_mesh_with_one_replica_needs_no_accelerator():
    mesh = init_device_mesh("cpu", (world(),), mesh_dim_names=("tp",))
    given = TorchLoader(range(SIZE), 4, sampler=DistributedSampler(SIZE))
    loader = data_loader.prepare_data_loader(given, torch_device_mesh=mesh)
    assert torch.cat(list(loader)).tolist() == order(0)


def check_case_3_each_epoch_has_a_new_order():
    for wrap in (accelerator_with().prepare, lambda loader: loader):
        loader = wrap(DataLoader(range(10), batch_size=3, shuffle=True))
        for epoch in range(2):
            assert_stream(steps_of(loader), list(Permutation(10, 0, epoch)), 3 * world())


def check_every_sampler():
    parts.every_sampler_is_sharded_once(prepare)


def check_split_batches():
    parts.every_sampler_is_sharded_once(prepare, split_batches=True)


def check_dispatch_batches():
    parts.every_sampler_is_sharded_once(prepare, dispatch_batches=True)
    parts.every_sampler_is_sharded_once(prepare, dispatch_batches=True, split_batches=True)


def check_uneven_batches():
    parts.every_sampler_is_sharded_once(prepare, even_batches=False)
    parts.every_sampler_is_sharded_once(prepare, even_batches=False, split_batches=True)


def check_seedable_sampler():
    parts.every_sampler_is_sharded_once(prepare, use_seedable_sampler=True)


def check_token_batches():
    parts.token_batches_are_sharded_once(prepare, even_batches=False)
    try:
        data_loader.BatchSamplerShard([[0]], 2, 0)
    except ValueError:  # older releases refuse batches of varying size by themselves
        assert tuple(map(int, accelerate.__version__.split(".")[:2])) < (1, 16)
    else:
        parts.token_batches_are_sharded_once(prepare)


def check_accumulation_and_scheduler():
    parts.training_syncs_last_and_ends_its_schedule(prepare)


def check_habits_from_torchs_loader():
    parts.a_scheduler_sized_before_prepare_is_refused(prepare)
    parts.data_seed_chooses_the_order(prepare)


def check_the_users_epoch_beats_the_wrappers_count():
    sampler, loader = bare(accelerator_with(), num_workers=1)
    sampler.set_epoch(5)
    assert_stream(steps_of(loader), order(5), 4 * world())
    assert_stream(steps_of(loader), order(6), 4 * world())
    # Older releases only overwrite their count, so its present value, 2, would leave no trace.
    loader.set_epoch(3)
    assert_stream(steps_of(loader), order(3), 4 * world())


def check_a_peek_on_one_rank_changes_nothing():
    accelerator = accelerator_with()
    _, loader = bare(accelerator)
    if accelerator.is_main_process:
        next(iter(loader))
    assert_stream(steps_of(loader), order(0), 4 * world())


def check_a_bare_samplers_state():
    sampler, loader = bare(accelerator_with(), {"epoch": 2, "position": 7})
    list(islice(loader, 2))
    assert sampler.state_dict() == sampler.state_dict(consumed_samples=8)
    assert sampler.state_dict()["position"] == 7 + 8 * world()
    assert_stream(steps_of(loader), order(2, 7 + 8 * world()), 4 * world())
    assert_stream(steps_of(loader), order(3), 4 * world())


def check_an_empty_pass_is_not_replayed():
    sampler, loader = bare(accelerator_with(), {"epoch": 2, "position": SIZE})
    sampler.set_epoch(2)
    with contextlib.suppress(UnboundLocalError):  # older releases cannot run an empty pass
        assert [batch for batch in loader if batch is not None] == []
    assert_stream(steps_of(loader), order(3), 4 * world())


def check_skip_first_batches():
    accelerator = accelerator_with()
    _, loader = bare(accelerator)
    rest = accelerator.skip_first_batches(loader, 2)
    rest.set_epoch(3)
    assert_stream(steps_of(rest), order(3, 8 * world()), 4 * world())
    assert_stream(steps_of(loader), order(4), 4 * world())


def check_shardecks_gather():
    _, loader = bare(accelerator_with())
    assert shardeck.gather(torch.cat(list(loader)), loader).tolist() == list(range(SIZE))


def check_the_replaced_loader_names_the_helper():
    loader = DataLoader(range(8), 2)
    state = loader.state_dict()
    accelerator_with().prepare(loader)
    for call in (loader.state_dict, lambda: loader.load_state_dict(state)):
        with pytest.raises(RuntimeError, match=r"shardeck\.integrations\.accelerate\.prepare"):
            call()


class Pairs:
    def __init__(self, sampler):
        self.hidden = sampler

    def __iter__(self):
        return ([index, index] for index in self.hidden)

    batch_size = 2


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DistributedSampler(8))


def check_what_cannot_be_right_is_refused():
    tokens = shardeck.TokenBatchSampler(DistributedSampler(SIZE), LENGTHS, 60)
    anywhere = [
        ("use_stateful_dataloader", {"use_stateful_dataloader": True}, DataLoader(range(8), 2)),
        (
            "token batches",
            {"dispatch_batches": True},
            DataLoader(range(SIZE), batch_sampler=tokens),
        ),
    ]
    when_sharded = [
        ("pad=False", {}, TorchLoader(range(8), 2, sampler=DistributedSampler(8, pad=False))),
        (
            "Pairs a second time",
            {},
            TorchLoader(range(8), batch_sampler=Pairs(DistributedSampler(8))),
        ),
        ("IterableDataset", {"dispatch_batches": False}, TorchLoader(Stream(), 2)),
        ("split_batches", {"split_batches": True}, DataLoader(range(8), 6, num_replicas=1)),
        ("dispatch_batches", {"dispatch_batches": True}, DataLoader(range(8), 6, num_replicas=1)),
    ]
    for message, configuration, loader in anywhere + when_sharded * (world() > 1):
        with pytest.raises(ValueError, match=message):
            next(iter(accelerator_with(**configuration).prepare(loader)))


def check_a_dispatcher_refuses_a_hidden_sampler():
    if world() > 1 and torch.distributed.get_rank() == 0:  # the one process that reads
        loader = TorchLoader(range(8), batch_sampler=Pairs(DistributedSampler(8)))
        with pytest.raises(ValueError, match="Pairs a second time"):
            next(iter(accelerator_with(dispatch_batches=True).prepare(loader)))


def check_unexpected_internals_raise():
    class Renamed(data_loader.BatchSamplerShard):
        pass

    class BatchSamplerShard(data_loader.BatchSamplerShard):
        def __iter__(self):
            return islice(super().__iter__(), 1, None)

    def shard(cls):
        return cls(torch.utils.data.BatchSampler(DistributedSampler(8), 2, False), 2, 0)

    message = "does not wrap this sampler as shardeck expects"
    with pytest.raises(RuntimeError, match=message):
        next(iter(shard(Renamed)))
    with (
        patch.object(data_loader, "BatchSamplerShard", BatchSamplerShard),
        pytest.raises(RuntimeError, match=message),
    ):
        next(iter(shard(BatchSamplerShard)))
