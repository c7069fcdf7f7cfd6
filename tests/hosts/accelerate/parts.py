"""What must hold both under plain `prepare` and under the helper."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import GradientState
from support.ranks import assert_stream, everyone, steps_of, world
from support.streams import LENGTHS, SAMPLERS, SIZE, flatten, global_order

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


def a_length_read_before_prepare_is_warned_of(prepare):
    def start(*, is_early, has_scheduler=True, **configuration):
        accelerator = accelerator_with(**configuration)
        loader = shardeck.DataLoader(range(24), 6)
        steps = len(loader) if is_early else 1
        loader = prepare(accelerator, loader)
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        if has_scheduler:
            accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps))
        len(loader), next(iter(loader))

    start(is_early=False)
    start(is_early=True, has_scheduler=False)
    start(is_early=True, split_batches=True)
    if world() == 1:
        start(is_early=True)
    else:
        with pytest.warns(UserWarning, match=f"it ends {world()} times too soon"):
            start(is_early=True)


def an_ignored_data_seed_is_warned_of(prepare):
    accelerator = accelerator_with(use_seedable_sampler=True, data_seed=5)
    prepare(accelerator, shardeck.DataLoader(range(8), shuffle=True, seed=0))
    with pytest.warns(UserWarning, match="data_seed does not change .* seed=5"):
        prepare(accelerator, shardeck.DataLoader(range(8), shuffle=True))
