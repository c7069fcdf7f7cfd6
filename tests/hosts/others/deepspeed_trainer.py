"""transformers' Trainer over DeepSpeed: ZeRO, and Ulysses sequence parallelism."""

import json
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from support.ranks import assert_stream, everyone, steps_of
from support.streams import LENGTHS, SIZE, flatten, global_order

import shardeck
from hosts.others.deepspeed_parts import forget_parallelism
from hosts.transformers.parts import llama
from shardeck.integrations.transformers import Trainer

# Row i is token i, eight times but for its end, so either half of it names the row.
IDS = torch.arange(SIZE)[:, None].repeat(1, 8).index_fill(1, torch.tensor(7), 0)
ROWS = [{"input_ids": ids, "labels": ids, "position_ids": torch.arange(8)} for ids in IDS]
AUTOMATIC = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


class Recording(Trainer):
    def training_step(self, model, inputs, *rest):
        self.seen.append(inputs["input_ids"][:, 0].tolist())
        # On a GPU, the copy to the device makes Ulysses' slices contiguous.
        inputs = {name: tensor.contiguous() for name, tensor in inputs.items()}
        return super().training_step(model, inputs, *rest)


def train(folder, resume=None, sampler=None, data=ROWS, **options):
    forget_parallelism()
    settings = {
        "deepspeed": dict.fromkeys(AUTOMATIC, "auto") | {"zero_optimization": {"stage": 1}},
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "num_train_epochs": 3,
        "optim": "adamw_torch",
        "data_seed": 0,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    arguments = transformers.TrainingArguments(folder, **settings | options)
    trainer = Recording(llama(SIZE), arguments, train_dataset=data, train_sampler=sampler)
    trainer.seen = []
    trainer.train(resume)
    dist.barrier()
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    return trainer


def assert_same_weights(one, other):
    assert all(map(torch.equal, one.model.parameters(), other.model.parameters()))


def check_zero_trains_and_resumes():
    options = {"save_steps": 5, "gradient_accumulation_steps": 1}
    whole = train("zero", **options)
    for epoch in range(3):
        assert_stream(steps_of(whole.seen[7 * epoch :][:7]), global_order("shuffle", epoch), 8)
    resumed = train("zero", "zero/checkpoint-10", **options)
    assert resumed.seen == whole.seen[10:]
    assert_same_weights(resumed, whole)


def ulysses(*arguments, **options):
    handler = DeepSpeedSequenceParallelConfig(
        sp_seq_length_is_variable=True, sp_attn_implementation="sdpa"
    )
    config = ParallelismConfig(sp_size=2, sp_backend="deepspeed", sp_handler=handler)
    return train(*arguments, parallelism_config=config, **options)


def check_ulysses_reshuffles_saves_resumes_and_evaluates():
    whole = ulysses("ulysses", save_steps=1)
    # The ranks take each one's batch in turn, a half of each sequence a rank.
    assert everyone(whole.seen) == [whole.seen] * 2
    assert len(whole.seen) == 3 * 14
    for epoch in range(3):
        batches = whole.seen[14 * epoch :][:14]
        steps = [sorted(flatten(batches[at : at + 2])) for at in range(0, 14, 2)]
        assert_stream(steps, global_order("shuffle", epoch), 8)
    saved = json.loads(Path("ulysses/checkpoint-18/trainer_state.json").read_text())
    state = saved["stateful_callbacks"]["shardeck"]
    assert (state["epoch"], state["position"]) == (1, 16)

    for step in (14, 18, 19, 27):  # The odd ones lie between the two batches of one step.
        resumed = ulysses("again", f"ulysses/checkpoint-{step}", save_strategy="no")
        assert resumed.seen == whole.seen[step:], step
        assert_same_weights(resumed, whole)

    loss = resumed.evaluate(ROWS[:13])["eval_loss"]
    with torch.no_grad():
        alone = resumed.model(input_ids=IDS[:13], labels=IDS[:13]).loss.item()
    assert loss == pytest.approx(alone, rel=1e-5)
    resumed.accelerator.parallelism_config.sp_handler.sp_disable_in_eval = False
    with pytest.raises(ValueError, match="sp_disable_in_eval=False"):
        resumed.evaluate(ROWS[:13])

    halved = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    with pytest.raises(ValueError, match="inside a step that Ulysses shares"):
        ulysses("again", "ulysses/checkpoint-19", **halved)


def check_ulysses_refuses_to_mix_documents():
    def sequences(**options):
        return shardeck.Sequences(corpus, 8, style="transformers", **options)

    corpus = shardeck.Corpus.write(f"documents{dist.get_rank()}", [[1, 2, 3]] * 30, "uint8")
    with pytest.raises(ValueError, match="Ulysses drops the mask"):
        ulysses("documents", data=sequences())
    assert len(ulysses("documents", data=sequences(isolate_documents=False), max_steps=2).seen) == 2
    with pytest.raises(ValueError, match="Ulysses cannot divide"):
        ulysses("documents", data=sequences(varlen=True))


def check_ulysses_refuses_batches_of_varying_size():
    sampler = shardeck.DistributedSampler(SIZE)
    tokens = shardeck.TokenBatchSampler(sampler, LENGTHS, 60, steps_per_epoch=5)
    with pytest.raises(ValueError, match="Ulysses"):
        ulysses("tokens", sampler=tokens)
