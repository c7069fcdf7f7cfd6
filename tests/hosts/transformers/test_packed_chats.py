"""Under our Trainer, the loss over packed chats is that over the same chats one at a time."""

import pytest
import torch

from hosts.transformers.chats import (
    CHATS,
    PLAIN_DESCENT,
    SEQ_LEN,
    assert_trains_as,
    one_at_a_time,
    packed,
    pieces_in,
    summed_loss,
)
from hosts.transformers.documents import install_flash_kernels, tiny, trainer_of, with_flash

pytestmark = pytest.mark.slow

each_form = pytest.mark.parametrize("varlen", [False, True], ids=["rows", "varlen"])
each_packing = pytest.mark.parametrize("packing", ["whole", "best_fit"])


def in_one_update(data, folder, model=None, **settings):
    """Its batches have three rows, so they differ in their numbers of targets."""
    settings |= PLAIN_DESCENT | {"gradient_accumulation_steps": -(-len(data) // 3)}
    settings |= {"per_device_eval_batch_size": len(data)}
    return trainer_of(model or tiny(), data, folder, settings=settings)


def expected(data, packing):
    alone = one_at_a_time(CHATS if packing == "whole" else pieces_in(data))
    assert alone.targets == sum(sum(mask[1:]) for _, mask in CHATS)
    return alone


@each_form
@each_packing
def test_the_loss_and_the_gradient(tmp_path, packing, varlen):
    data = packed(tmp_path / "chats", packing=packing, varlen=varlen)
    assert 3 < len(data) < len(CHATS) / 2
    trainer, alone = in_one_update(data, tmp_path), expected(data, packing)
    loss = trainer.evaluate(data)["eval_loss"]
    assert loss * alone.targets == pytest.approx(alone.total, rel=1e-5)
    assert_trains_as(trainer, alone)


class Wrapped(torch.nn.Module):
    """It takes neither shift_labels nor num_items_in_batch."""

    def __init__(self):
        super().__init__()
        self.inner = tiny()

    def forward(self, input_ids, labels, position_ids, use_cache):
        return self.inner(input_ids, labels=labels, position_ids=position_ids, use_cache=use_cache)


@pytest.mark.parametrize("model", [tiny, Wrapped])
def test_the_evaluation_loss_is_the_mean_over_targets_at_every_batch_size(tmp_path, model):
    # The last chat fills a row, and has no target.
    chats = [*CHATS, ([1] * SEQ_LEN, [0] * SEQ_LEN)]
    data, alone = packed(tmp_path / "chats", chats), one_at_a_time()
    for rows in (1, 3, 9):
        settings = {"logging_nan_inf_filter": False}
        loss = trainer_of(model(), None, tmp_path, rows, settings=settings).evaluate(data)
        assert loss["eval_loss"] == pytest.approx(alone.total / alone.targets, rel=1e-5)


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Bloom"])
def test_the_evaluation_loss_of_padded_rows(tmp_path, family):
    model, ids = tiny(family).eval(), torch.arange(8)[:, None] + torch.arange(15)
    labels = ids.clone()
    labels[::2, 2:] = -100
    rows = [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]
    for size in (1, 3, 8):
        loss = trainer_of(model, None, tmp_path, size).evaluate(rows)["eval_loss"]
        assert loss == pytest.approx(model(ids, labels=labels).loss.item(), rel=1e-5)


@each_form
def test_predictions(tmp_path, varlen):
    data = packed(tmp_path / "chats", varlen=varlen)
    prediction = trainer_of(tiny(), data, tmp_path).predict(data)
    assert summed_loss(prediction) == pytest.approx(one_at_a_time().total, rel=1e-5)


@each_form
def test_flash_attention(tmp_path, monkeypatch, varlen):
    calls, data = install_flash_kernels(monkeypatch), packed(tmp_path / "chats", varlen=varlen)
    assert_trains_as(in_one_update(data, tmp_path, with_flash(tiny())), one_at_a_time())
    assert calls


@each_form
def test_label_smoothing_which_reads_the_unshifted_labels(tmp_path, varlen):
    data = packed(tmp_path / "chats", varlen=varlen)
    trainer = in_one_update(data, tmp_path, label_smoothing_factor=0.1)
    assert_trains_as(trainer, one_at_a_time(smoothing=0.1))


@each_form
def test_a_long_chat_that_is_split_loses_no_target(tmp_path, varlen):
    chats = [*CHATS, ([*range(1, 31)] * 3, [0] * 10 + [1] * 80)]
    data = packed(tmp_path / "chats", chats, too_long="split", varlen=varlen)
    alone = one_at_a_time(pieces_in(data, chats=chats))
    assert alone.targets == one_at_a_time().targets + 80
    assert_trains_as(in_one_update(data, tmp_path), alone)


@pytest.mark.parametrize("fault", [{"isolate_documents": False}, {"masked": False}], ids=str)
def test_the_comparison_can_fail(tmp_path, fault):
    data, alone = packed(tmp_path / "chats", **fault), one_at_a_time()
    trainer = in_one_update(data, tmp_path)
    loss = trainer.evaluate(data)["eval_loss"]
    assert loss * alone.targets != pytest.approx(alone.total, rel=1e-3)
    with pytest.raises(AssertionError):
        assert_trains_as(trainer, alone)
