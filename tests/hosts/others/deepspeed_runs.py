"""DeepSpeed's engine and its pipeline, in the user's loop."""

from itertools import islice

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from deepspeed.utils import RepeatingLoader
from support.ranks import assert_stream, error_of, everyone, steps_of
from support.streams import SIZE, flatten, global_order

import shardeck
from hosts.others.deepspeed_parts import forget_parallelism

CONFIG = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
ROWS = [(torch.tensor([float(index)]), torch.zeros(1)) for index in range(SIZE)]


def engine_for(model, **config):
    forget_parallelism()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG | config)[0]


def fit(engine, batches):
    seen = []
    for inputs, _ in batches:
        engine.backward(engine(inputs).square().mean())
        engine.step()
        seen.append(inputs[:, 0].tolist())
    return seen


def check_zero_resumes_from_client_state():
    def start():
        torch.manual_seed(0)
        engine = engine_for(torch.nn.Linear(1, 2), zero_optimization={"stage": 2})
        return engine, shardeck.DataLoader(ROWS, 4, shuffle=True)

    engine, loader = start()
    batches = RepeatingLoader(loader)
    whole = fit(engine, islice(batches, 10))
    engine.save_checkpoint("zero", client_state={"loader": loader.state_dict()})
    whole += fit(engine, islice(batches, 11))
    for epoch in range(3):
        assert_stream(steps_of(whole[7 * epoch :][:7]), global_order("shuffle", epoch), 8)

    resumed, loader = start()
    _, client_state = resumed.load_checkpoint("zero")
    loader.load_state_dict(client_state["loader"])
    assert fit(resumed, islice(RepeatingLoader(loader), 11)) == whole[10:]
    assert torch.equal(resumed.module.weight, engine.module.weight)


def check_a_pipelines_stages_read_the_same_batches():
    layers = [torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)]
    model = PipelineModule(layers, 2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
    engine, seen = engine_for(model), []

    def recorded(loader):
        for batch in loader:
            seen.append(batch[0][:, 0].int().tolist())
            yield batch

    assert "dimension 'pipeline'" in error_of(shardeck.DataLoader(ROWS, 4, shuffle=True))
    group = engine.mpu.get_data_parallel_group()
    loader = shardeck.DataLoader(ROWS, 4, shuffle=True, drop_last=True, group=group)
    batches = recorded(loader)
    for _ in range(3):
        engine.train_batch(batches)
    assert everyone(flatten(seen)) == [global_order("shuffle")[:24]] * 2
    assert loader.state_dict()["position"] == 24
    forget_parallelism()
