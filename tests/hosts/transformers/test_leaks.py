"""What our Trainer cannot keep apart, it warns of or refuses."""

import copy
import random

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
from shardeck import Sequences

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
    with pytest.warns(UserWarning, match=named):
        assert leak(model, tmp_path) > 0.01
    with pytest.warns(UserWarning, match=named):
        trainer_of(model, None, tmp_path).get_eval_dataloader(sequences(tmp_path))
    quiet = sequences(tmp_path, isolate_documents=False)
    assert len(trainer_of(model, None, tmp_path).get_eval_dataloader(quiet)) == 1


def test_varlen_does_not_quieten_a_leak(tmp_path):
    data = sequences(tmp_path, varlen=True)
    with pytest.warns(UserWarning, match="does not keep documents apart"):
        trainer_of(tiny("Bloom"), data, tmp_path).get_train_dataloader()
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        trainer_of(tiny("Lfm2", **LEAKING["Lfm2"]), data, tmp_path).train()


def test_convolutions_beside_flash_attention_still_train(tmp_path, monkeypatch):
    install_flash_kernels(monkeypatch)
    with pytest.warns(UserWarning, match="does not keep documents apart"):
        assert leak(with_flash(tiny("Lfm2", **LEAKING["Lfm2"])), tmp_path) > 0.01


@pytest.mark.parametrize("family", [*LEAKING, "Llama", "GPT2", "Gemma2"])
def test_a_sharded_model_is_judged_without_being_run(tmp_path, family, recwarn):
    model, calls = tiny(family, **LEAKING.get(family, {})), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    trainer = trainer_of(model, sequences(tmp_path), tmp_path)
    trainer.is_fsdp_enabled = True
    trainer.get_train_dataloader()
    is_named = any("does not keep documents apart" in str(each.message) for each in recwarn)
    assert (is_named, calls) == (family in LEAKING, [])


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

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels)


def test_a_wrapper_that_takes_no_positions(tmp_path):
    with pytest.warns(UserWarning, match="Narrow does not keep documents apart"):
        trainer_of(Narrow(), sequences(tmp_path), tmp_path).get_train_dataloader()
    with pytest.raises(ValueError, match="Narrow cannot take the boundaries"):
        trainer_of(Narrow(), sequences(tmp_path, varlen=True), tmp_path).get_train_dataloader()


class Padding(transformers.DataCollatorWithPadding):
    pass


class Joining(transformers.DataCollatorWithFlattening):
    pass


def without_positions(items):
    return {key: rows for key, rows in default_collate(items).items() if key != "position_ids"}


@pytest.mark.parametrize(
    ("collator", "options", "cause"),
    [
        (lambda: Padding(tokenizer()), {}, "Padding gives an attention_mask"),
        (lambda: without_positions, {}, "without_positions gives no position_ids"),
        (Joining, {}, "Joining replaces the items' position_ids"),
        (lambda: default_collate, {"settings": {"use_cache": True}}, "leaves use_cache on"),
        (
            lambda: transformers.DataCollatorForLanguageModeling(tokenizer(), False),
            {"data": {"style": "plain"}},
            'gives an attention_mask.*style="transformers"',
        ),
    ],
)
def test_another_collator_keeps_its_result_and_is_warned_of(tmp_path, collator, options, cause):
    options = options | {"data_collator": collator()}
    with pytest.warns(UserWarning, match=cause):
        found = leak(tiny(), tmp_path, **options)
    assert found == leak(tiny(), tmp_path, cls=transformers.Trainer, **options) > 1


def test_a_collator_that_loses_nothing_is_quiet(tmp_path, monkeypatch):
    own = {"data_collator": default_collate}
    assert leak(tiny(), tmp_path, **own) == 0
    install_flash_kernels(monkeypatch)
    assert leak(with_flash(tiny()), tmp_path, rows=1, **own) == 0
    assert leak(with_flash(tiny()), tmp_path, {"varlen": True}, **own) == 0
    with pytest.warns(UserWarning, match="several rows and no cu_seq_lens_q"):
        assert leak(with_flash(tiny()), tmp_path, **own) > 1


def test_masked_language_modelling_still_masks(tmp_path):
    words = tokenizer()
    words.mask_token = "30"
    masking = transformers.DataCollatorForLanguageModeling(words, mlm_probability=1.0, seed=0)
    data = sequences(tmp_path, style="plain")
    loader = trainer_of(tiny(), data, tmp_path, data_collator=masking).get_train_dataloader()
    with pytest.warns(UserWarning, match="gives an attention_mask"):
        (batch,) = loader
    assert (batch["input_ids"] == 30).sum() > 10


def test_a_change_to_labels_alone_would_do_nothing(tmp_path):
    def masking(items):
        batch = default_collate(items)
        batch["labels"][:, :3] = -100
        return batch

    with pytest.warns(UserWarning, match="labels differ from its shift_labels"):
        _, loss = trained(trainer_of(tiny(), sequences(tmp_path), tmp_path, data_collator=masking))
    assert loss == trained(trainer_of(tiny(), sequences(tmp_path), tmp_path))[1]


def test_a_wrapper_that_changes_labels_alone(tmp_path):
    class Relabelled(Sequences):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"labels": labels}

    def first_batch():
        data = Relabelled(sequences(tmp_path).corpus, 8, style="transformers")
        return trainer_of(tiny(), data, tmp_path).get_train_dataloader().peek()

    labels = torch.full((8,), -100)
    with pytest.warns(UserWarning, match="labels differ from its shift_labels"):
        first_batch()
    labels = torch.tensor(1)  # a class for the whole sequence
    assert first_batch()["labels"].tolist() == [1, 1, 1]


def test_new_labels_undo_an_exclusion(tmp_path):
    data = sequences(tmp_path, isolate_documents=False, exclude=[0])
    options = {
        "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer(), False),
        "settings": {"label_smoothing_factor": 0.1},
    }
    with pytest.warns(UserWarning, match="targets that Sequences ignores are trained on"):
        (batch,) = trainer_of(tiny(), data, tmp_path, **options).get_train_dataloader()
    assert batch["labels"][0, :3].tolist() == [1, 2, 3]


def test_label_smoothing_does_not_shift_for_a_subclass(tmp_path):
    class Mine(transformers.LlamaForCausalLM):
        pass

    stock, mine = tiny(), tiny()
    mine.__class__ = Mine
    options = {"data": sequences(tmp_path), "settings": {"label_smoothing_factor": 0.1}}
    with pytest.warns(UserWarning, match="Mine would learn to copy its input"):
        _, loss = trained(trainer_of(mine, folder=tmp_path, **options))
    assert abs(loss - trained(trainer_of(stock, folder=tmp_path, **options))[1]) > 0.01


def test_a_stock_collator_cannot_take_other_boundaries(tmp_path):
    data = sequences(tmp_path, style="plain", varlen=True)
    with pytest.raises(ValueError, match="with varlen=True the Trainer needs"):
        trainer_of(tiny(), data, tmp_path).train()


def test_context_parallelism(tmp_path):
    def loader(**options):
        trainer = trainer_of(tiny(), sequences(tmp_path, **options), tmp_path)
        trainer.get_cp_size = lambda: 2
        return trainer.get_train_dataloader()

    with pytest.warns(UserWarning, match="context parallelism drops the mask"):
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
    with pytest.warns(UserWarning, match="under DataParallel, flash attention finds"):
        first_batch(2)
    with pytest.raises(ValueError, match="DataParallel cannot divide"):
        first_batch(1, varlen=True)
