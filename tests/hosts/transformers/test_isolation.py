"""Under our Trainer, a change in one document moves no logit of another."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset, default_collate

import shardeck
from hosts.transformers.documents import (
    OFFSETS,
    install_flash_kernels,
    leak,
    sequences,
    tiny,
    tokenizer,
    trained,
    trainer_of,
    with_flash,
)

pytestmark = pytest.mark.slow

COLLATORS = {
    "default": lambda: None,
    "Default": transformers.DefaultDataCollator,
    "LanguageModeling": lambda: transformers.DataCollatorForLanguageModeling(tokenizer(), False),
    "Seq2Seq": lambda: transformers.DataCollatorForSeq2Seq(tokenizer()),
    "Flattening": transformers.DataCollatorWithFlattening,
    "TokenClassification": lambda: transformers.DataCollatorForTokenClassification(tokenizer()),
}
WAYS = [*COLLATORS, "tokenizer", "no pad token"]
VARLEN = {"varlen": True}


def given(way):
    if way in COLLATORS:
        return {"data_collator": COLLATORS[way]()}
    return {"processing_class": tokenizer("31" if way == "tokenizer" else None)}


@torch.no_grad()
def alone(folder, rows=3, **options):
    """The logits of each document by itself, and the targets."""
    model, data = tiny(), sequences(folder, style="plain", **options)
    batch = default_collate([data[row] for row in range(rows)])
    documents = batch["input_ids"].flatten().tensor_split([at for at in OFFSETS if at < 8 * rows])
    logits = torch.cat([model(tokens[None]).logits[0] for tokens in documents[1:]])
    return logits, batch["targets"].flatten()


def assert_as_alone(trainer, logits, targets):
    found, loss = trained(trainer)
    torch.testing.assert_close(found, logits, atol=1e-4, rtol=0)
    assert loss == pytest.approx(cross_entropy(logits, targets).item(), rel=1e-5)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("way", WAYS)
def test_each_stock_collator(tmp_path, way, rows):
    assert leak(tiny(), tmp_path, rows=rows, **given(way)) == 0
    for options in ({}, VARLEN, {"isolate_documents": "positions", "exclude": [2]}):
        trainer = trainer_of(tiny(), sequences(tmp_path, **options), tmp_path, rows, **given(way))
        assert_as_alone(trainer, *alone(tmp_path, rows, **options))


@pytest.mark.parametrize("data", [{}, VARLEN], ids=str)
@pytest.mark.parametrize(
    ("rows", "boundaries"), [(1, (OFFSETS[:3], 4)), (3, (OFFSETS, 5))], ids=["1", "3"]
)
@pytest.mark.parametrize("way", ["default", "tokenizer", "Flattening"])
def test_flash_attention_gets_the_boundaries(tmp_path, monkeypatch, way, rows, boundaries, data):
    calls = install_flash_kernels(monkeypatch)
    assert leak(with_flash(tiny()), tmp_path, data, rows=rows, **given(way)) == 0
    assert calls[-2:] == [boundaries] * 2
    data = sequences(tmp_path, **data)
    trainer = trainer_of(with_flash(tiny()), data, tmp_path, rows, **given(way))
    assert_as_alone(trainer, *alone(tmp_path, rows))


def test_elsewhere_flash_attention_needs_varlen(tmp_path, monkeypatch):
    calls, model = install_flash_kernels(monkeypatch), with_flash(tiny())
    stock = {"cls": transformers.Trainer, "settings": {"remove_unused_columns": False}}
    with pytest.raises(ValueError, match="flash attention gets several rows"):
        leak(model, tmp_path, **stock)
    assert leak(model, tmp_path, rows=1, **stock) == 0
    assert leak(model, tmp_path, VARLEN, data_collator=default_collate, **stock) == 0
    calls.clear()
    (batch,) = shardeck.DataLoader(sequences(tmp_path, **VARLEN), 3)
    torch.testing.assert_close(model(**batch).loss, cross_entropy(*alone(tmp_path)))
    assert calls == [(OFFSETS, 5)] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"use_cache": True},
        {"activation_checkpointing": True},
        {"remove_unused_columns": False},
        {"dataloader_num_workers": 1},
        {"label_smoothing_factor": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("data", [{}, VARLEN], ids=str)
def test_other_settings(tmp_path, settings, data):
    assert leak(tiny(), tmp_path, data, settings=settings, **given("tokenizer")) == 0


def test_evaluation_after_mixed_precision_has_wrapped_the_model(tmp_path, monkeypatch):
    calls, data = install_flash_kernels(monkeypatch), sequences(tmp_path)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # which the arguments may overwrite
    trainer = trainer_of(with_flash(tiny()), data, tmp_path, settings={"bf16": True})
    trainer.train()
    trainer.evaluate(data)
    assert calls[-1] == (OFFSETS, 5)


class Mine(transformers.LlamaForCausalLM):
    pass


def subclass():
    model = tiny()
    model.__class__ = Mine
    return model


@pytest.mark.parametrize("model", [tiny, subclass])
@pytest.mark.parametrize("varlen", [False, True])
def test_label_smoothing_is_over_every_target(tmp_path, varlen, model):
    data, settings = sequences(tmp_path, varlen=varlen), {"label_smoothing_factor": 0.1}
    trainer = trainer_of(model(), data, tmp_path, 2, settings=settings, **given("LanguageModeling"))
    expected = cross_entropy(*alone(tmp_path), label_smoothing=0.1).item()
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    expected = cross_entropy(*alone(tmp_path, 2), label_smoothing=0.1).item()
    assert trained(trainer)[1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("drops_targets", [False, True])
def test_label_smoothing_follows_labels_that_a_collator_has_changed(tmp_path, drops_targets):
    def masking(items):
        batch = default_collate(items)
        batch["labels"][:, :3] = -100
        return {key: batch[key] for key in batch if key != "shift_labels" or not drops_targets}

    options = {"settings": {"label_smoothing_factor": 0.1}, "data_collator": masking}
    logits, targets = alone(tmp_path)
    targets.view(3, 8)[:, [0, 1, 7]] = -100
    expected = cross_entropy(logits, targets, label_smoothing=0.1).item()
    loss = trained(trainer_of(subclass(), sequences(tmp_path), tmp_path, **options))[1]
    assert loss == pytest.approx(expected, rel=1e-5)


def test_label_smoothing_does_not_shift_twice(tmp_path):
    def shifting(items):
        batch = default_collate(items)
        return batch | {"labels": batch["shift_labels"]}

    def loss(collator):
        data = sequences(tmp_path, isolate_documents=False)
        options = {"settings": {"label_smoothing_factor": 0.1}, "data_collator": collator}
        return trained(trainer_of(subclass(), data, tmp_path, **options))[1]

    assert loss(shifting) == pytest.approx(loss(None))


class Padding(transformers.DataCollatorWithPadding):
    pass


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("collator", [default_collate, Padding(tokenizer())], ids=["torch", "mask"])
def test_a_collator_of_ones_own_is_completed(tmp_path, monkeypatch, collator, flash):
    install_flash_kernels(monkeypatch)
    options = {"data_collator": collator, "settings": {"use_cache": True}}
    model = with_flash(tiny()) if flash else tiny()
    assert_as_alone(trainer_of(model, sequences(tmp_path), tmp_path, **options), *alone(tmp_path))


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("varlen", [False, True])
def test_evaluation_has_a_row_for_each_sequence(tmp_path, monkeypatch, varlen, flash):
    def metrics(found):
        assert found.inputs.shape == found.label_ids.shape == (3, 8)
        return {"rows": len(found.predictions)}

    install_flash_kernels(monkeypatch)
    model, data = with_flash(tiny()) if flash else tiny(), sequences(tmp_path, varlen=varlen)
    options = {"settings": {"include_for_metrics": ["inputs"]}, "compute_metrics": metrics}
    trainer = trainer_of(model, None, tmp_path, 2, **options, **given("tokenizer"))
    logits, targets = alone(tmp_path)
    predicted = trainer.predict(data)
    np.testing.assert_allclose(predicted.predictions, logits.view(3, 8, -1), atol=1e-4)
    assert predicted.label_ids.tolist() == [item["labels"].tolist() for item in data]
    evaluated = trainer.evaluate(data)
    assert evaluated["eval_loss"] == pytest.approx(cross_entropy(logits, targets).item(), rel=1e-5)
    assert evaluated["eval_rows"] == 3


class Weighted:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        item = self.data[index]
        return {**item, "input_ids": item["input_ids"].clone(), "weight": 1.0}


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: Subset(data, range(3)),
        Weighted,
        lambda data: shardeck.MixtureSampler([Weighted(data)], [1]).concat("source"),
    ],
    ids=["Subset", "wrapper", "mixture"],
)
def test_sequences_inside_other_datasets(tmp_path, wrap, varlen):
    data = wrap(sequences(tmp_path, varlen=varlen))
    assert_as_alone(trainer_of(tiny(), data, tmp_path, **given("tokenizer")), *alone(tmp_path))


class Adapted(torch.nn.Module):
    """Like an adapter's wrapper, it has no config, and does not name position_ids."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.get_output_embeddings = inner, inner.get_output_embeddings

    def forward(self, input_ids, labels=None, **kwargs):
        return self.inner(input_ids, labels=labels, **kwargs)


@pytest.mark.parametrize("flash", [False, True])
def test_a_wrapped_model(tmp_path, monkeypatch, flash):
    install_flash_kernels(monkeypatch)
    model = Adapted(with_flash(tiny()) if flash else tiny())
    assert_as_alone(trainer_of(model, sequences(tmp_path), tmp_path), *alone(tmp_path))
    with pytest.raises(ValueError, match="does not get the items' position_ids"):
        leak(model, tmp_path, cls=transformers.Trainer)


@pytest.mark.parametrize("family", ["GPT2", "GPTNeoX", "Mistral", "Qwen3", "Gemma2", "Mixtral"])
def test_other_families(tmp_path, family):
    assert leak(tiny(family), tmp_path, **given("tokenizer")) < 1e-4  # experts round otherwise


@pytest.mark.parametrize("way", ["tokenizer", "Flattening"])
def test_without_isolation_the_collator_is_left_to_its_work(tmp_path, way):
    data = sequences(tmp_path, isolate_documents=False)
    (batch,) = trainer_of(tiny(), data, tmp_path, **given(way)).get_train_dataloader()
    assert batch["input_ids"].shape == ((3, 8) if way == "tokenizer" else (1, 24))
    assert ("attention_mask" in batch) == (way == "tokenizer")
