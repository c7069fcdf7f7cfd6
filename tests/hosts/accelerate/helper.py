"""`shardeck.integrations.accelerate.prepare`."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator, DistributedType
from support.ranks import everyone, world
from support.streams import flatten
from torch.nn.parallel import DistributedDataParallel

from hosts.accelerate import parts
from hosts.accelerate.parts import accelerator_with
from shardeck import DataLoader, DistributedSampler, gather
from shardeck.integrations.accelerate import prepare


def check_every_sampler():
    for configuration in ({}, {"split_batches": True}, {"even_batches": False}):
        parts.every_sampler_is_sharded_once(prepare, **configuration)


def check_token_batches():
    parts.token_batches_are_sharded_once(prepare)
    parts.token_batches_are_sharded_once(prepare, even_batches=False)


def check_accumulation_and_scheduler():
    parts.training_syncs_last_and_ends_its_schedule(prepare)


def check_habits_from_torchs_loader():
    parts.a_scheduler_sized_before_prepare_is_refused(prepare)
    parts.data_seed_chooses_the_order(prepare)


def check_rng_types_are_synchronised_as_each_epoch_begins():
    accelerator = Accelerator(cpu=True, rng_types=["torch", "generator"])
    loader = prepare(accelerator, DataLoader(range(4 * world()), 2))

    def distinct_draws():
        torch.manual_seed(accelerator.process_index)
        return {len(set(everyone(torch.rand(()).item()))) for _ in loader}

    assert distinct_draws() == distinct_draws() == {1}
    loader.batch_sampler.seek(1)
    assert distinct_draws() == {world()}


def check_join_uneven_inputs():
    accelerator = accelerator_with()
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    size = 2 * world() + 1
    loader, seen = prepare(accelerator, DataLoader(range(size), 2)), []
    # accelerate joins only on GPUs, though DDP can on gloo too.
    with (
        patch.object(Accelerator, "multi_device", True, create=True),
        patch.object(Accelerator, "distributed_type", DistributedType.MULTI_GPU),
        accelerator.join_uneven_inputs([model], even_batches=False),
    ):
        for batch in loader:
            model(batch[:, None].float()).sum().backward()
            seen += batch.tolist()
    assert sorted(flatten(everyone(seen))) == list(range(size))
    assert everyone(sum(1 for _ in loader)) == [2] * world()


def check_gather_for_metrics_refuses_a_step_that_some_processes_lack():
    accelerator, size = accelerator_with(), 2 * world() + 1
    sampler = DistributedSampler(size, shuffle=False, pad=False)
    loader, seen = prepare(accelerator, DataLoader(range(size), 2, sampler=sampler)), []
    for batch in loader:
        if not seen:
            assert len(accelerator.gather_for_metrics(batch)) == 2 * world()
        else:
            with pytest.raises(ValueError, match=r"would hang: call shardeck\.gather"):
                accelerator.gather_for_metrics(batch)
        seen += batch.tolist()
    assert gather(seen, loader) == list(range(size))


def check_xla_runs_each_steps_graph():
    """There is no XLA here, so this shows only what the loader asks of it."""
    accelerator, events = accelerator_with(), []
    loader = prepare(accelerator, DataLoader(range(4 * world()), 2))
    xla = SimpleNamespace(mark_step=lambda: events.append("mark"))
    with (
        patch.object(Accelerator, "distributed_type", DistributedType.XLA),
        patch.object(Accelerator, "device", torch.device("meta")),
        patch.dict(sys.modules, {"torch_xla.core.xla_model": xla}),
    ):
        events.extend(batch.device.type for batch in loader)
    assert events == ["mark", "meta", "mark", "meta", "mark"]


def check_it_seeks_and_its_cost_does_not_depend_on_the_ranks():
    huge = DataLoader(range(10**15), 4, num_replicas=10**9, rank=7)
    loader = prepare(accelerator_with(), huge)
    loader.load_state_dict(loader.state_dict() | {"position": 9 * 10**14})
    assert next(iter(loader)).tolist() == [9 * 10**14 + 28 + row for row in range(4)]
    assert huge.state_dict()["position"] == 9 * 10**14 + 4 * 10**9


def check_an_abandoned_pass_does_not_hide_the_end_of_another():
    accelerator = accelerator_with()
    outer, inner = (prepare(accelerator, DataLoader(range(4 * world()), 2)) for _ in range(2))
    ends = []
    for _ in outer:
        next(iter(inner))
        ends.append(accelerator.gradient_state.end_of_dataloader)
    assert ends == [False, True]
    assert not accelerator.gradient_state.in_dataloader


def check_the_dataset_is_told_the_epoch():
    class Rows(list):
        def set_epoch(self, epoch):
            told.append(epoch)

    told, loader = [], prepare(accelerator_with(), DataLoader(Rows(range(8)), 2))
    list(loader), list(loader)
    assert told == [0, 1]


def check_refusals():
    accelerator = accelerator_with()
    with pytest.raises(ValueError, match="leave out skip_first_batches"):
        accelerator.skip_first_batches(prepare(accelerator, DataLoader(range(8))), 1)
    for foreign in (
        torch.utils.data.DataLoader(range(8)),
        accelerator.prepare(DataLoader(range(8))),
    ):
        with pytest.raises(TypeError, match=r"must be a shardeck\.DataLoader"):
            prepare(accelerator, foreign)
    with pytest.raises(ValueError, match="dispatch_batches"):
        prepare(accelerator_with(dispatch_batches=True), DataLoader(range(8)))
    with pytest.raises(ValueError, match="batch_size=5"):
        prepare(accelerator_with(split_batches=True), DataLoader(range(8), 5))
