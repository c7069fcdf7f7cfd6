"""`shardeck.integrations.accelerate.prepare`."""

from itertools import islice

import pytest
import torch
from support.streams import SAMPLERS, SIZE, global_order

from on_ranks import accelerate_parts as parts
from on_ranks.accelerate_parts import accelerator_with
from on_ranks.common import assert_stream, steps_of, world
from shardeck import DataLoader
from shardeck.integrations.accelerate import prepare


def check_every_sampler():
    for configuration in ({}, {"split_batches": True}, {"even_batches": False}):
        parts.every_sampler_is_sharded_once(prepare, **configuration)


def check_token_batches():
    parts.token_batches_are_sharded_once(prepare)
    parts.token_batches_are_sharded_once(prepare, even_batches=False)


def check_accumulation_and_scheduler():
    parts.training_syncs_last_and_ends_its_schedule(prepare)


def check_save_state_resumes_exactly_on_another_world_size():
    for kind, make in SAMPLERS.items():
        accelerator = accelerator_with()
        # Four ranks' worth of position, from a job of another size than the one that resumes.
        sampler = make(num_replicas=4, rank=accelerator.process_index)
        loader = prepare(accelerator, DataLoader(range(SIZE), 2, sampler=sampler, num_workers=1))
        loader.set_epoch(1)
        list(islice(loader, 2))
        accelerator.save_state(kind)
        accelerator.wait_for_everyone()

        accelerator = accelerator_with()
        loader = accelerator.prepare(
            prepare(accelerator, DataLoader(range(SIZE), 3, sampler=make()))
        )
        prepare(accelerator, DataLoader(range(5)), checkpoint=False)
        accelerator.load_state(kind)
        assert_stream(steps_of(loader), global_order(kind, 1)[16:], 3 * world())
        assert_stream(steps_of(loader), global_order(kind, 2), 3 * world())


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
