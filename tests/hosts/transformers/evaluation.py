"""`evaluate` and `predict` of transformers' Trainer and Seq2SeqTrainer."""

import os
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from support.ranks import assert_stream, everyone, steps_of, world
from support.streams import flatten
from torch.distributed.device_mesh import init_device_mesh

import shardeck
from hosts.transformers.parts import Echo, arguments, llama, rows
from shardeck.integrations.transformers import Seq2SeqTrainer, Trainer


def count_rows(prediction):
    n = len(prediction.predictions)
    in_order = np.array_equal(prediction.predictions[:, 0], range(n))
    return {
        "rows": n,
        "in_order": in_order and np.array_equal(prediction.label_ids[:, 0], range(n)),
    }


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


def check_the_loss_is_the_mean_over_all_targets():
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
    ids = torch.randint(2, 20, (27, 6))
    labels = ids.masked_fill(torch.arange(6) > torch.randint(1, 6, (27, 1)), -100)
    data = [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]
    for model in (
        transformers.T5ForConditionalGeneration(t5),
        llama(),
    ):
        with torch.no_grad():
            alone = model.eval()(input_ids=ids, labels=labels).loss
        generate = model.config.is_encoder_decoder
        output = Seq2SeqTrainer(
            model, arguments(predict_with_generate=generate, generation_max_length=6)
        ).predict(data)
        assert output.metrics["test_loss"] == pytest.approx(alone.item(), rel=1e-5)
        assert len(output.predictions) == 27
        assert output.label_ids[:, :6].tolist() == labels.tolist()
        for size in (1, 5, 27):
            metrics = Trainer(model, arguments(per_device_eval_batch_size=size)).evaluate(data)
            assert metrics["eval_loss"] == pytest.approx(alone.item(), rel=1e-5)


def check_evaluation_before_training_keeps_the_weights_equal():
    def weights(before, **options):
        model, settings = llama(), arguments(max_steps=2, learning_rate=0.1, **options)
        trainer = Trainer(model, settings, train_dataset=TEXTS)
        before(trainer)
        trainer.train()
        found = torch.cat([each.flatten() for each in model.parameters()]).tolist()
        assert everyone(found) == [found] * world()
        return found

    plain = weights(lambda _: None)
    assert weights(lambda trainer: trainer.evaluate(TEXTS)) == plain
    assert weights(lambda trainer: Trainer(trainer.model, arguments()).predict(TEXTS)) == plain
    for options in ({"bf16": True}, {"torch_compile_backend": "eager"}):
        with mock.patch.dict(os.environ), torch.compiler.set_stance("force_eager"):
            weights(lambda trainer: trainer.evaluate(TEXTS), **options)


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


def check_a_collective_in_the_step_finds_equal_batches_and_each_row_once():
    class Gathering(Trainer):
        def compute_loss(self, model, inputs, **rest):
            own = inputs["input_ids"][:, 0]
            assert len(set(everyone(len(own)))) == 1
            gathered.extend(self.accelerator.gather_for_metrics(own).tolist())
            return super().compute_loss(model, inputs, **rest)

    for size in (1, 3, 4, 5, 9, 12, 13, 17, 24):
        gathered = []
        output = Gathering(Echo(), arguments(per_device_eval_batch_size=4)).predict(rows(size))
        assert gathered == output.predictions[:, 0].tolist() == list(range(size))
        assert output.metrics["test_loss"] == pytest.approx((size - 1) / 2)


def check_the_evaluation_loader_serves_a_loop_of_ones_own():
    for size in (3, 13, 17):
        trainer = Trainer(Echo(), arguments(per_device_eval_batch_size=4))
        loader = trainer.get_eval_dataloader(rows(size))
        batches = [(batch["labels"][:, 0], loader.batch_num_real) for batch in loader]
        assert len(batches) == len(loader)
        assert sum(everyone(sum(real for _, real in batches))) == size
        results = torch.cat([labels for labels, _ in batches])
        assert shardeck.gather(results, loader).tolist() == list(range(size))


def check_batch_eval_metrics_finish_once():
    def tally(prediction, compute_result):
        calls.append((prediction.predictions[:, 0].tolist(), compute_result))
        return {}

    calls, options = [], {"per_device_eval_batch_size": 4, "batch_eval_metrics": True}
    Trainer(Echo(), arguments(**options), compute_metrics=tally).evaluate(rows(5))
    assert calls == [([0, 1, 2, 3], False), ([4], True)]


def check_labels_that_are_a_list_with_an_entry_a_sample():
    """As object detection has them: a sample's boxes, of any number."""

    def collate(samples):
        ids = torch.stack([sample["input_ids"] for sample in samples])
        boxes = [{"boxes": torch.full((1 + i % 3, 4), i)} for i in ids[:, 0].tolist()]
        return {"input_ids": ids, "labels": boxes}

    for size, as_objects in ((9, False), (13, False), (13, True)):
        options = {"eval_do_concat_batches": False, "eval_use_gather_object": as_objects}
        settings = arguments(per_device_eval_batch_size=4, **options)
        output = Trainer(Echo(), settings, collate).predict(rows(size))
        found = [entry["boxes"].tolist() for entry in flatten(output.label_ids)]
        assert found == [[[i] * 4] * (1 + i % 3) for i in range(size)]
        assert output.metrics["test_loss"] == pytest.approx((size - 1) / 2)


IDS = torch.randint(2, 20, (11, 6), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(6) > torch.arange(11)[:, None] % 5 + 1, -100)
TEXTS = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]


def with_peers(cls, dimension, **options):
    """A trainer whose processes all lie along one model-parallel dimension, and the true loss."""
    trainer = cls(llama().eval(), arguments(**options))
    # Where `parallelism_config` puts it. That option itself accepts only GPUs.
    mesh = init_device_mesh("cpu", (world(),), mesh_dim_names=(dimension,))
    trainer.accelerator.state.device_mesh = mesh
    setattr(trainer, f"get_{dimension}_size", world)
    with torch.no_grad():
        return trainer, trainer.model(input_ids=IDS, labels=LABELS).loss.item()


def check_the_loss_under_tensor_parallelism():
    for averaged in (True, False):
        trainer, alone = with_peers(Trainer, "tp", average_tokens_across_devices=averaged)
        assert trainer.evaluate(TEXTS)["eval_loss"] == pytest.approx(alone, rel=1e-5)
        assert trainer.args.average_tokens_across_devices == averaged


def check_the_loss_under_context_parallelism():
    class Sliced(Trainer):
        """Ring attention needs GPUs. As under it, each peer scores a slice of every sequence."""

        def _prepare_context_parallel_inputs(self, model, inputs):
            targets = torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
            others = torch.arange(6) * world() // 6 != dist.get_rank()
            return nullcontext, {**inputs, "shift_labels": targets.masked_fill(others, -100)}

    for averaged in (True, False):
        trainer, alone = with_peers(Sliced, "cp", average_tokens_across_devices=averaged)
        assert trainer.evaluate(TEXTS)["eval_loss"] == pytest.approx(alone, rel=1e-5)
    with pytest.raises(ValueError, match=r"context parallelism .* prediction_loss_only"):
        trainer.predict(TEXTS)
    trainer.model_accepts_loss_kwargs = False
    with pytest.raises(ValueError, match=r"context parallelism .* num_items_in_batch"):
        trainer.evaluate(TEXTS)
