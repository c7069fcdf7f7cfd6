"""What must hold both under plain `prepare` and under the helper."""

from functools import partial

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import GradientState
from support.ranks import assert_stream, everyone, steps_of, world
from support.streams import LENGTHS, SAMPLERS, SIZE, flatten, global_order
from torch.optim import lr_scheduler

import shardeck


def accelerator_with(accumulation=1, **configuration):
    GradientState._reset_state()
    settings = DataLoaderConfiguration(**configuration)
    return Accelerator(
        cpu=True, gradient_accumulation_steps=accumulation, dataloader_config=settings
    )


def loaders_over(make, size, **options):
    data = range(SIZE)
    yield shardeck.DataLoader(data, size, sampler=make(), **options)
    yield torch.utils.data.DataLoader(data, size, sampler=make(), **options)
    yield torch.utils.data.DataLoader(
        data, batch_sampler=shardeck.DistributedBatchSampler(make(), size, **options)
    )


def every_sampler_is_sharded_once(prepare, **configuration):
    accelerator = accelerator_with(**configuration)
    global_batch = 4 * world()
    size = global_batch if configuration.get("split_batches") else 4
    for kind, make in SAMPLERS.items():
        for drop_last in (False, True):
            for loader in loaders_over(make, size, drop_last=drop_last):
                prepared = prepare(accelerator, loader)
                for epoch in range(2):
                    order, batches, gathered = global_order(kind, epoch), [], []
                    order = (
                        order[: len(order) // global_batch * global_batch] if drop_last else order
                    )
                    for batch in prepared:
                        batches.append(batch.tolist())
                        if accelerator.even_batches:
                            gathered += accelerator.gather_for_metrics(batch).tolist()
                    assert len(batches) == len(prepared), (kind, loader)
                    if accelerator.even_batches:
                        assert_stream(steps_of(batches), order, global_batch)
                    else:
                        gathered = flatten(flatten(everyone(batches)))
                    assert sorted(gathered) == sorted(order), (kind, loader)
                    assert kind == "blocks" or not accelerator.even_batches or gathered == order


def token_batches_are_sharded_once(prepare, **configuration):
    accelerator = accelerator_with(**configuration)
    for make in SAMPLERS.values():
        batches, alone = (
            shardeck.TokenBatchSampler(s, LENGTHS, 60) for s in (make(), make(num_replicas=1))
        )
        prepared = prepare(accelerator, shardeck.DataLoader(range(SIZE), batch_sampler=batches))
        for epoch in range(2):
            alone.set_epoch(epoch)
            if accelerator.even_batches:
                rows, lengths = [], set()
                for batch in prepared:
                    rows += [accelerator.gather_for_metrics(batch.tolist(), use_gather_object=True)]
                    lengths.add(len(prepared))
                assert flatten(rows) == flatten(alone)
                assert lengths == {len(rows)}
            else:
                assert [b.tolist() for b in prepared] == list(alone)[
                    accelerator.process_index :: world()
                ]


def training_syncs_last_and_ends_its_schedule(prepare):
    accelerator = accelerator_with(accumulation=3)
    loader = prepare(
        accelerator, shardeck.DataLoader(torch.ones(7 * world() + 1, 1), 2, shuffle=True)
    )
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    total = 2 * -(-len(loader) // 3) * accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    evaluation = prepare(accelerator, shardeck.DataLoader(range(9), 2))
    for _ in range(2):
        assert scheduler.get_last_lr()[0] > 0
        synced = []
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).sum())
                optimizer.step()
                scheduler.step()
            synced.append(accelerator.sync_gradients)
            assert sum(len(accelerator.gather_for_metrics(rows)) for rows in evaluation) == 9
        assert synced == [False, False, True, True]
    assert abs(scheduler.get_last_lr()[0]) < 1e-9


def _decay(step, *, warmup, total):
    return 1 - step / total


SCHEDULERS = [
    lambda optimizer, total: lr_scheduler.LinearLR(optimizer, 1, 0, total),
    lambda optimizer, total: lr_scheduler.CosineAnnealingLR(optimizer, total),
    lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total),
    # as transformers builds its own
    lambda optimizer, total: lr_scheduler.LambdaLR(
        optimizer, partial(_decay, warmup=1, total=total)
    ),
]


def a_scheduler_sized_before_prepare_is_refused(prepare):
    def last_rates(loader, total_of, make=SCHEDULERS[0], **configuration):
        """Before and after the last update of two epochs."""
        accelerator, rates = accelerator_with(**configuration), []
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
        loader = prepare(accelerator, loader)
        optimizer, scheduler = accelerator.prepare(optimizer, make(optimizer, total_of(loader)))
        for _ in range(2):
            for _ in loader:
                optimizer.step()
                scheduler.step()
                rates += scheduler.get_last_lr()
        return rates[-2] > 0, abs(rates[-1]) < 1e-9

    def counted(loader):
        steps = len(loader)
        return loader, steps

    for make in SCHEDULERS:
        for given in loaders_over(SAMPLERS["shuffle"], 6):
            loader, steps = counted(given)
            early = partial(last_rates, loader, lambda _, steps=steps: 2 * steps, make)
            if world() == 1:
                assert early() == (True, True)
            else:
                with pytest.raises(ValueError, match=r"sized from len\(loader\) before prepare"):
                    early()
    loader, _ = counted(shardeck.DataLoader(range(36), 6))
    assert last_rates(loader, lambda prepared: 2 * len(prepared) * world()) == (True, True)
    loader = shardeck.DataLoader(range(36), 6)
    print(f"{len(loader)} batches")
    assert last_rates(loader, lambda _: 12) == (True, True)
    loader, _ = counted(shardeck.DataLoader(range(36), 6))
    assert last_rates(loader, lambda _: 101) == (True, False)
    loader, _ = counted(shardeck.DataLoader(range(36), 6))
    assert last_rates(loader, lambda prepared: 2 * len(prepared), split_batches=True) == (
        True,
        True,
    )
    loader, steps = counted(shardeck.DataLoader(range(36), 6))
    if world() > 1:
        with pytest.raises(ValueError, match=r"before prepare.*number of optimizer updates$"):
            last_rates(loader, lambda _: 2 * steps, split_batches=True)


def data_seed_chooses_the_order(prepare):
    for own, seed in (({}, 5), ({"seed": 0}, 0), ({"seed": 3}, 3)):
        sampler = partial(shardeck.DistributedSampler, SIZE, **own)
        ours = shardeck.DataLoader(range(SIZE), 4, shuffle=True, **own)
        for loader in (ours, *loaders_over(sampler, 4)):
            prepared = prepare(accelerator_with(use_seedable_sampler=True, data_seed=5), loader)
            assert_stream(steps_of(prepared), list(shardeck.Permutation(SIZE, seed)), 4 * world())
