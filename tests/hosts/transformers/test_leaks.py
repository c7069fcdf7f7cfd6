"""What our Trainer cannot keep apart, it refuses."""

import copy
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import default_collate

from hosts.transformers.documents import (
    install_flash_kernels,
    leak,
    sequences,
    tiny,
    tokenizer,
    trained,
    trainer_of,
    with_flash,
)
from shardeck import Corpus, Sequences
from shardeck.integrations.transformers import Trainer

pytestmark = pytest.mark.slow

LEAKING = {
    "Bloom": {},
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
    "Mamba": {},
    "Qwen3Next": {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
}


@pytest.mark.parametrize("family", [*LEAKING, "OpenAIGPT"])
def test_a_model_that_leaks_is_named(tmp_path, family):
    model = tiny(family, **LEAKING.get(family, {}))
    named = f"{type(model).__name__} does not keep documents apart"
    with pytest.raises(ValueError, match=named):
        leak(model, tmp_path)
    with pytest.raises(ValueError, match=named):
        trainer_of(model, None, tmp_path).evaluate(sequences(tmp_path))
    assert leak(model, tmp_path, {"isolate_documents": False}) > 0.01


def test_an_evaluation_set_is_refused_before_the_first_step(tmp_path):
    data, settings = sequences(tmp_path), {"eval_strategy": "steps", "eval_steps": 1}
    rows = [{"input_ids": data[0]["input_ids"], "labels": data[0]["input_ids"]}]
    for sets in (data, {"rows": rows, "text": data}):
        trainer = trainer_of(tiny("Bloom"), rows, tmp_path, settings=settings, eval_dataset=sets)
        with pytest.raises(ValueError, match="does not keep documents apart"):
            trainer.train()
        assert trainer.state.global_step == 0


def test_tokens_with_no_documents_suit_any_model(tmp_path):
    np.arange(25, dtype=np.uint16).tofile(tmp_path / "bare.bin")
    data = Sequences(Corpus(tmp_path / "bare.bin", dtype="uint16"), 8, style="transformers")
    for cls in (Trainer, transformers.Trainer):
        trainer = trainer_of(tiny("Bloom"), data, tmp_path, cls=cls, processing_class=tokenizer())
        assert trainer.train().global_step == 1


def test_a_collators_own_mask_needs_no_positions(tmp_path):
    class Masked(Narrow):
        def forward(self, input_ids, labels, attention_mask):
            return self.inner(input_ids, labels=labels, attention_mask=attention_mask)

    def masking(items):
        batch = default_collate(items)
        numbers = (batch["position_ids"] == 0).cumsum(1)[:, None]
        mask = (numbers[..., None] == numbers[..., None, :]).tril()
        return {"input_ids": batch["input_ids"], "labels": batch["labels"], "attention_mask": mask}

    settings = {"remove_unused_columns": False}
    assert leak(Masked(), tmp_path, data_collator=masking, settings=settings) == 0
    with pytest.raises(ValueError, match="Masked does not keep documents apart"):
        leak(Masked(), tmp_path, data_collator=default_collate, settings=settings)


def test_varlen_does_not_quieten_a_leak(tmp_path):
    data = sequences(tmp_path, varlen=True)
    with pytest.raises(ValueError, match="does not keep documents apart"):
        trainer_of(tiny("Bloom"), data, tmp_path).get_train_dataloader()
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        trainer_of(tiny("Lfm2", **LEAKING["Lfm2"]), data, tmp_path).train()


def test_convolutions_beside_flash_attention(tmp_path, monkeypatch):
    install_flash_kernels(monkeypatch)
    model = with_flash(tiny("Lfm2", **LEAKING["Lfm2"]))
    with pytest.raises(ValueError, match="use varlen=True with its GPU kernels"):
        leak(model, tmp_path)
    assert leak(model, tmp_path, {"isolate_documents": False}) > 0.01


@pytest.mark.parametrize("family", [*LEAKING, "Llama", "GPT2", "Gemma2"])
def test_a_sharded_model_is_judged_without_being_run(tmp_path, family):
    model, calls = tiny(family, **LEAKING.get(family, {})), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    trainer = trainer_of(model, sequences(tmp_path), tmp_path)
    trainer.is_fsdp_enabled = True
    refused = pytest.raises(ValueError, match="does not keep documents apart")
    with refused if family in LEAKING else nullcontext():
        trainer.get_train_dataloader()
    assert calls == []


def test_the_trial_leaves_no_trace(tmp_path):
    def draw(*_):
        drawn.append((torch.rand(()).item(), np.random.rand(), random.random()))

    def after_building(**options):
        model = tiny("GPT2").train()
        model.lm_head.eval().register_forward_pre_hook(draw)
        trainer = trainer_of(model, sequences(tmp_path, **options), tmp_path)
        trainer.get_train_dataloader()
        draw()
        assert all(parameter.grad is None for parameter in model.parameters())
        assert not model.get_input_embeddings()._forward_hooks
        return drawn[-1], [each.training for each in model.modules()], model.state_dict()

    drawn = []
    untried, tried = after_building(isolate_documents=False), after_building()
    assert len(drawn) == 3
    torch.testing.assert_close(tried, untried, rtol=0, atol=0)


class Narrow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny()

    def get_output_embeddings(self):
        return self.inner.lm_head

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels)


def test_a_wrapper_that_takes_no_positions(tmp_path):
    with pytest.raises(ValueError, match="Narrow does not keep documents apart"):
        trainer_of(Narrow(), sequences(tmp_path), tmp_path).get_train_dataloader()
    with pytest.raises(ValueError, match="Narrow cannot take the boundaries"):
        trainer_of(Narrow(), sequences(tmp_path, varlen=True), tmp_path).get_train_dataloader()


def padding(items):
    batch = default_collate(items)
    return batch | {"attention_mask": (batch["input_ids"] != 22).long()}


class Joining(transformers.DataCollatorWithFlattening):
    pass


def without_positions(items):
    return {key: rows for key, rows in default_collate(items).items() if key != "position_ids"}


@pytest.mark.parametrize(
    ("collator", "cause"),
    [
        (lambda: padding, "padding gives an attention_mask"),
        (lambda: without_positions, "without_positions gives no position_ids"),
        (Joining, "Joining replaces the items' position_ids"),
    ],
)
def test_a_collator_that_loses_the_documents_is_refused(tmp_path, collator, cause):
    with pytest.raises(ValueError, match=cause):
        leak(tiny(), tmp_path, data_collator=collator())
    assert leak(tiny(), tmp_path, {"isolate_documents": False}, data_collator=collator()) > 1


def test_a_collator_that_loses_nothing_is_quiet(tmp_path, monkeypatch):
    own = {"data_collator": default_collate}
    assert leak(tiny(), tmp_path, **own) == 0
    install_flash_kernels(monkeypatch)
    assert leak(with_flash(tiny()), tmp_path, rows=1, **own) == 0
    assert leak(with_flash(tiny()), tmp_path, {"varlen": True}, **own) == 0


def test_masked_language_modelling_still_masks(tmp_path):
    words = tokenizer()
    words.mask_token = "30"
    masking = transformers.DataCollatorForLanguageModeling(words, mlm_probability=1.0, seed=0)
    data = sequences(tmp_path, style="plain", isolate_documents=False)
    (batch,) = trainer_of(tiny(), data, tmp_path, data_collator=masking).get_train_dataloader()
    assert (batch["input_ids"] == 30).sum() > 10


def test_a_change_to_labels_alone_would_do_nothing(tmp_path):
    def loss(change):
        def masking(items):
            batch = default_collate(items)
            batch["labels"][:, :3] = -100
            change(batch)
            return batch

        return trained(trainer_of(tiny(), sequences(tmp_path), tmp_path, data_collator=masking))[1]

    with pytest.raises(ValueError, match="labels differ from its shift_labels"):
        loss(lambda batch: None)
    both = loss(lambda batch: batch["shift_labels"].index_fill_(1, torch.tensor([0, 1, 7]), -100))
    assert loss(lambda batch: batch.pop("shift_labels")) == both


def test_a_wrapper_that_changes_labels_alone(tmp_path):
    class Relabelled(Sequences):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"labels": labels}

    def first_batch():
        data = Relabelled(sequences(tmp_path).corpus, 8, style="transformers")
        return trainer_of(tiny(), data, tmp_path).get_train_dataloader().peek()

    labels = torch.full((8,), -100)
    with pytest.raises(ValueError, match="labels differ from its shift_labels"):
        first_batch()
    labels = torch.tensor(1)  # a class for the whole sequence
    assert first_batch()["labels"].tolist() == [1, 1, 1]


def test_new_labels_do_not_undo_an_exclusion(tmp_path):
    def remaking(items):
        ids = default_collate(items)["input_ids"]
        return {"input_ids": ids, "labels": ids}

    def loss(collator, exclude=(0,), **settings):
        data = sequences(tmp_path, isolate_documents=False, exclude=exclude)
        options = {"data_collator": collator, "settings": settings}
        return trained(trainer_of(tiny(), data, tmp_path, **options))[1]

    stock = transformers.DataCollatorForLanguageModeling(tokenizer(), False)
    for smoothing in ({}, {"label_smoothing_factor": 0.1}):
        assert loss(stock, **smoothing) == loss(None, **smoothing)
        with pytest.raises(ValueError, match="remaking makes targets of tokens"):
            loss(remaking, **smoothing)
    assert loss(remaking, exclude=()) > 0


def test_a_stock_collator_cannot_take_other_boundaries(tmp_path):
    data = sequences(tmp_path, style="plain", varlen=True)
    with pytest.raises(ValueError, match="with varlen=True the Trainer needs"):
        trainer_of(tiny(), data, tmp_path).train()


def test_context_parallelism(tmp_path):
    def loader(**options):
        trainer = trainer_of(tiny(), sequences(tmp_path, **options), tmp_path)
        trainer.get_cp_size = lambda: 2
        return trainer.get_train_dataloader()

    with pytest.raises(ValueError, match="context parallelism drops the mask"):
        loader()
    with pytest.raises(ValueError, match="context parallelism cannot divide"):
        loader(varlen=True)
    assert len(loader(isolate_documents=False)) == 1


def test_data_parallel_cuts_a_batch_by_rows(tmp_path, monkeypatch):
    def first_batch(rows, **options):
        trainer = trainer_of(copy.deepcopy(model), sequences(tmp_path, **options), tmp_path, rows)
        trainer.args._n_gpu, trainer._train_batch_size = 3, 3 * rows
        return trainer.get_train_dataloader().peek()

    install_flash_kernels(monkeypatch)
    model = with_flash(tiny())
    assert sorted(first_batch(1)) == ["input_ids", "labels", "position_ids", "shift_labels"]
    with pytest.raises(ValueError, match="under DataParallel, flash attention finds"):
        first_batch(2)
    assert len(first_batch(2, isolate_documents=False)["labels"]) == 3
    with pytest.raises(ValueError, match="DataParallel cannot divide"):
        first_batch(1, varlen=True)
