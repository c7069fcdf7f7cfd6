"""The accelerate helper over DeepSpeed."""

from itertools import islice

import pytest
import torch
import torch.distributed as dist
from accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    DeepSpeedPlugin,
    DistributedType,
    ParallelismConfig,
)
from accelerate.state import AcceleratorState, GradientState
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from support.ranks import everyone

from hosts.others.deepspeed_parts import forget_parallelism
from shardeck import DataLoader, DistributedSampler, Permutation, ScheduledBatchSampler
from shardeck.integrations.accelerate import prepare


def accelerator_with(split_batches=False, parallelism=None, **config):
    forget_parallelism()
    AcceleratorState._reset_state()
    GradientState._reset_state()
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size"), "auto")
    fixed = {
        "zero_optimization": {"stage": 0},
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0,
    }
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(automatic | fixed | config),
        parallelism_config=parallelism,
        dataloader_config=DataLoaderConfiguration(split_batches=split_batches),
    )
    assert accelerator.distributed_type == DistributedType.DEEPSPEED
    return accelerator


def engine_for(accelerator, loader):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1), loader)[0]


def check_split_batches_are_divided_once():
    accelerator = accelerator_with(split_batches=True)
    loader = prepare(accelerator, DataLoader(range(32), 8))
    engine = engine_for(accelerator, loader)
    assert engine.train_micro_batch_size_per_gpu() == len(next(iter(loader))) == 4
    assert (engine.train_batch_size(), loader.batch_size) == (8, 4)


def check_autotps_peers_get_equal_batches():
    accelerator = accelerator_with(tensor_parallel={"autotp_size": 2})
    loader = prepare(accelerator, DataLoader(range(12), 3, shuffle=True))
    assert len(loader) == 4
    assert accelerator.prepare(loader) is loader
    assert accelerator.state.ds_device_mesh.size() == 2
    assert everyone(torch.cat(list(loader)).tolist()) == [list(Permutation(12))] * 2


def check_a_schedule_must_have_deepspeeds_accumulation():
    def train(schedule):
        accelerator = accelerator_with(gradient_accumulation_steps=2)
        batches = ScheduledBatchSampler(DistributedSampler(32, shuffle=False), 2, schedule, 3)
        loader = prepare(accelerator, DataLoader(range(32), batch_sampler=batches))
        engine = engine_for(accelerator, loader)
        for batch in loader:
            with accelerator.accumulate(engine):
                accelerator.backward(engine(batch[:, None].float()).mean())
        return engine.module.weight.item()

    assert train(8) == -(3.5 + 11.5 + 19.5)  # each update's mean
    with pytest.raises(ValueError, match="3 batches a rank in update 2, but DeepSpeed"):
        train([(0, 8), (2, 12)])


def check_ulysses_resumes_inside_a_shared_batch():
    names = ("input_ids", "position_ids", "labels")
    data = [dict.fromkeys(names, torch.full((4,), row)) for row in range(12)]

    def start(way, size=2):
        ulysses = ParallelismConfig(sp_size=2, sp_backend="deepspeed")
        accelerator = accelerator_with(parallelism=ulysses)
        loader = way(accelerator, DataLoader(data, size, shuffle=True))
        adapter = UlyssesSPDataLoaderAdapter(loader, dist.get_rank(), dist.group.WORLD, 2, "cpu")
        return accelerator, (batch["input_ids"][:, 0].tolist() for batch in adapter)

    for way in (prepare, Accelerator.prepare_data_loader):
        (accelerator, steps), whole = start(way), []
        for rows in steps:
            whole.append(rows)
            accelerator.save_state(f"{way.__name__}{len(whole)}")
        dist.barrier()
        for step in range(1, len(whole)):
            accelerator, steps = start(way)
            accelerator.load_state(f"{way.__name__}{step}")
            assert list(steps) == whole[step:]
        accelerator, steps = start(way, 1)
        accelerator.load_state(f"{way.__name__}3")
        with pytest.raises(ValueError, match="keep the processes, batch size and sp_size"):
            list(islice(steps, 1))
        dist.barrier()


def check_ulysses_takes_no_schedule():
    accelerator = accelerator_with(parallelism=ParallelismConfig(sp_size=2, sp_backend="deepspeed"))
    batches = ScheduledBatchSampler(DistributedSampler(8), 2, 4, 3)
    with pytest.raises(ValueError, match="cannot follow a ScheduledBatchSampler"):
        prepare(accelerator, DataLoader(range(8), batch_sampler=batches))
