"""transformers' Trainer and Seq2SeqTrainer."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from support.streams import LENGTHS, SAMPLERS, SIZE, flatten, global_order

import shardeck
from on_ranks.common import assert_stream, everyone, steps_of, world
from shardeck.integrations.transformers import Seq2SeqTrainer, Trainer, TrainerMixin


class Echo(torch.nn.Module):
    """Predicts its input. Its loss is the batch's mean index."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained = []

    def forward(self, input_ids, labels):
        if self.training:
            self.trained.append(input_ids[:, 0].tolist())
        return {"loss": input_ids.float().mean() + 0 * self.weight, "logits": input_ids}


def rows(n):
    return [{"input_ids": torch.tensor([i]), "labels": torch.tensor([i])} for i in range(n)]


def arguments(folder="run", **options):
    quiet = {
        "report_to": "none",
        "disable_tqdm": True,
        "logging_strategy": "no",
        "save_strategy": "no",
    }
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 8, "data_seed": 0}
    return transformers.Seq2SeqTrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", **quiet | sizes | options
    )


def count_rows(prediction):
    n = len(prediction.predictions)
    in_order = np.array_equal(prediction.predictions[:, 0], range(n))
    return {
        "rows": n,
        "in_order": in_order and np.array_equal(prediction.label_ids[:, 0], range(n)),
    }


def train(cls=Trainer, resume=None, sampler=None, **options):
    model, extra = Echo(), {} if sampler is None else {"train_sampler": sampler}
    cls(model, arguments(**options), train_dataset=rows(SIZE), **extra).train(resume)
    dist.barrier()
    return model.trained


def check_case_4_padding_is_not_evaluated():
    for cls in (Seq2SeqTrainer, Trainer):
        trainer = cls(Echo(), arguments(), eval_dataset=rows(1012), compute_metrics=count_rows)
        metrics = trainer.evaluate()
        assert (metrics["eval_rows"], metrics["eval_in_order"]) == (1012, True)
        assert metrics["eval_loss"] == pytest.approx(505.5)
        assert trainer.predict(rows(2)).predictions.tolist() == [[0], [1]]


def check_case_4_with_several_sets_during_training():
    sizes = {"large": 1012, "small": 21}
    options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "max_steps": 3,
        "gradient_accumulation_steps": 3,
    }
    model, sets = Echo(), {name: rows(n) for name, n in sizes.items()}
    trainer = Seq2SeqTrainer(
        model,
        arguments(**options),
        train_dataset=rows(200),
        eval_dataset=sets,
        compute_metrics=count_rows,
    )
    trainer.train()
    for name, n in sizes.items():
        logs = [log for log in trainer.state.log_history if f"eval_{name}_rows" in log]
        found = [
            [log[f"eval_{name}_{key}"] for key in ("rows", "in_order", "loss")] for log in logs
        ]
        assert found == [[n, True, pytest.approx((n - 1) / 2)]] * 3
    assert_stream(
        steps_of(model.trained), shardeck.Permutation(200)[: 36 * world()].tolist(), 4 * world()
    )


def check_a_token_mean_loss_is_the_one_process_loss():
    """Real models, and rows with unequal numbers of labels, so that batch make-up matters."""
    torch.manual_seed(0)
    t5 = transformers.T5Config(
        vocab_size=20,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    llama = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    ids = torch.randint(2, 20, (27, 6))
    labels = ids.masked_fill(torch.arange(6) > torch.randint(1, 6, (27, 1)), -100)
    data = [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]
    for model in (
        transformers.T5ForConditionalGeneration(t5),
        transformers.LlamaForCausalLM(llama),
    ):
        with torch.no_grad():
            batches = zip(ids.split(8), labels.split(8), strict=True)
            alone = sum(model.eval()(input_ids=a, labels=b).loss * len(a) for a, b in batches) / 27
        generate = model.config.is_encoder_decoder
        output = Seq2SeqTrainer(
            model, arguments(predict_with_generate=generate, generation_max_length=6)
        ).predict(data)
        assert output.metrics["test_loss"] == pytest.approx(alone.item(), rel=1e-5)
        assert len(output.predictions) == 27
        assert output.label_ids[:, :6].tolist() == labels.tolist()


def check_other_evaluation_settings():
    for options in (
        {"train_sampling_strategy": "group_by_length"},
        {"dataloader_drop_last": True, "eval_accumulation_steps": 2},
        {"eval_use_gather_object": True},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"accelerator_config": {"split_batches": True}, "per_device_eval_batch_size": 6},
    ):
        trainer = Trainer(
            Echo(), arguments(**options), eval_dataset=rows(29), compute_metrics=count_rows
        )
        for metrics in (trainer.evaluate(), trainer.evaluate()):
            assert (metrics["eval_rows"], metrics["eval_in_order"]) == (29, True), options
            assert metrics["eval_loss"] == pytest.approx(14), options


def check_several_rows_a_sample_and_several_outputs():
    class Twice(Echo):
        def forward(self, input_ids, labels):
            doubled = input_ids.repeat_interleave(2, dim=0)
            return super().forward(input_ids, labels) | {"logits": doubled, "more": input_ids}

    for as_objects in (False, True):
        output = Trainer(Twice(), arguments(eval_use_gather_object=as_objects)).predict(rows(19))
        doubled, plain = (part[:, 0].tolist() for part in output.predictions)
        assert (doubled, plain) == (sorted([*range(19)] * 2), list(range(19)))
        assert output.metrics["test_loss"] == pytest.approx(9)


def check_every_sampler_trains_and_resumes_in_a_later_epoch():
    for kind, make in SAMPLERS.items():
        per_epoch = -(-len(global_order(kind)) // (4 * world()))
        options = {
            "folder": kind,
            "num_train_epochs": 3,
            "save_strategy": "steps",
            "save_steps": per_epoch + 2,
        }
        whole = train(sampler=make(), **options)
        for epoch in range(3):
            steps = steps_of(whole[epoch * per_epoch :][:per_epoch])
            assert_stream(steps, global_order(kind, epoch), 4 * world())
        assert (
            train(resume=f"{kind}/checkpoint-{per_epoch + 2}", sampler=make(), **options)
            == whole[per_epoch + 2 :]
        )


def check_resume_with_accumulation_workers_and_token_batches():
    def tokens():
        return shardeck.TokenBatchSampler(
            shardeck.DistributedSampler(SIZE), LENGTHS, 60, steps_per_epoch=5
        )

    options = {
        "num_train_epochs": 3,
        "gradient_accumulation_steps": 2,
        "dataloader_num_workers": 1,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    whole = train(sampler=tokens(), folder="tokens", **options)
    assert len(whole) == 15
    for updates, batches in ((3, 5), (4, 7)):  # an epoch's end, and inside the next
        assert (
            train(
                resume=f"tokens/checkpoint-{updates}", sampler=tokens(), folder="again", **options
            )
            == whole[batches:]
        )


def check_resume_on_another_world_size_at_the_same_global_batch():
    """Six ranks' position, with a batch of 2, is taken up by this job's two or three."""
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 7}
    train(
        sampler=shardeck.DistributedSampler(SIZE, 6, dist.get_rank()),
        folder="six",
        per_device_train_batch_size=2,
        **options,
    )
    rest = train(
        resume="six/checkpoint-7",
        folder="fewer",
        per_device_train_batch_size=12 // world(),
        **options,
    )
    assert_stream(steps_of(rest), global_order("shuffle", 1)[24:], 12)
    saved = json.loads(Path("six/checkpoint-7/trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["shardeck"]["position"] == 24
    with pytest.raises(ValueError, match="keep the global batch size"):
        train(resume="six/checkpoint-7", folder="fewer", per_device_train_batch_size=1, **options)


def check_a_stock_trainer_that_only_swaps_the_sampler():
    class SamplerOnly(transformers.Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return shardeck.DistributedSampler(SIZE)

    options = {"folder": "stock", "num_train_epochs": 3, "save_strategy": "steps", "save_steps": 9}
    whole = train(SamplerOnly, **options)
    assert set(flatten(flatten(everyone(whole)))) == set(range(SIZE))
    assert train(SamplerOnly, "stock/checkpoint-9", **options) == whole[9:]
    with pytest.raises(ValueError, match="not saved by a shardeck Trainer"):
        train(Trainer, "stock/checkpoint-9", **options)
    assert train(Trainer, "stock/checkpoint-9", ignore_data_skip=True, **options)


def check_the_mixin_and_its_refusals():
    class Custom(TrainerMixin, transformers.Trainer):
        pass

    assert_stream(steps_of(train(Custom, num_train_epochs=1)), global_order("shuffle"), 4 * world())
    loaded = SAMPLERS["shuffle"]()
    loaded.load_state_dict(loaded.state_dict() | {"epoch": 1})
    cases = {
        "starts at step 0": {"sampler": loaded},
        "steps_per_epoch": {
            "sampler": shardeck.TokenBatchSampler(SAMPLERS["shuffle"](), LENGTHS, 60)
        },
        "pad=False": {"sampler": SAMPLERS["shuffle"](pad=False)},
        "shardeck sampler": {"sampler": range(SIZE)},
        "group_by_length": {"train_sampling_strategy": "group_by_length"},
    }
    for message, options in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            train(**options)
