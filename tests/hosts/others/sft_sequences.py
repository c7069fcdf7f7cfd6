"""`Sequences` under TRL's `SFTTrainer`, against the same chats run one at a time."""

import itertools

import datasets
import pytest
import torch.distributed as dist
import trl
from torch.utils.data import Subset, default_collate

import shardeck
from hosts.others.trainers import OPTIONS, train
from hosts.transformers.chats import (
    CHATS,
    PLAIN_DESCENT,
    SEQ_LEN,
    assert_trains_as,
    one_at_a_time,
    packed,
    pieces_in,
    random_chats,
    summed_loss,
)
from hosts.transformers.documents import tiny, tokenizer
from shardeck.integrations.transformers import TrainerMixin

NUMBERS = itertools.count()


class SFT(TrainerMixin, trl.SFTTrainer):
    pass


def chats(*args, **options):
    # Each rank has its own copy, so none waits for another's writing.
    return packed(f"chats{next(NUMBERS)}-{dist.get_rank()}", *args, **options)


def sft(data, given=(), cls=SFT, **options):
    config = trl.SFTConfig("sft", **OPTIONS | options)
    given = {"processing_class": tokenizer()} | dict(given)
    return cls(tiny(), config, train_dataset=data, **given)


def in_one_update(data, given=(), **options):
    """Two ranks take two batches each. Rows that filled up the step would count twice."""
    assert len(data) % 4 == 0
    sizes = {"per_device_train_batch_size": len(data) // 4, "gradient_accumulation_steps": 2}
    sizes |= {"per_device_eval_batch_size": len(data), "train_sampling_strategy": "sequential"}
    return sft(data, given, **PLAIN_DESCENT | sizes | options)


def assert_evaluates_as(metrics, alone, name="eval"):
    assert metrics[f"{name}_loss"] * alone.targets == pytest.approx(alone.total, rel=1e-5)


def check_the_loss_the_gradient_and_the_metrics():
    for packing, varlen in itertools.product(("whole", "best_fit"), (False, True)):
        data = chats(packing=packing, varlen=varlen)
        if packing == "whole":
            alone = one_at_a_time()
        else:
            rows = range(len(data) // 4 * 4)
            data, alone = Subset(data, rows), one_at_a_time(pieces_in(data, rows))
        options = {"eval_on_start": True, "activation_checkpointing": None}
        trainer = in_one_update(data, {"eval_dataset": data}, **options)
        assert_trains_as(trainer, alone)
        metrics, step, _ = trainer.state.log_history
        assert_evaluates_as(metrics, alone)
        assert alone.accuracy > 0
        assert metrics["eval_mean_token_accuracy"] == pytest.approx(alone.accuracy)
        assert metrics["eval_entropy"] == pytest.approx(alone.entropy, rel=1e-5)
        assert step["num_tokens"] == len(data) * SEQ_LEN


def check_the_comparison_can_fail():
    alone = one_at_a_time()
    for fault in ({"isolate_documents": False}, {"masked": False}):
        data = chats(**fault)
        trainer = in_one_update(data, {"eval_dataset": data}, eval_on_start=True)
        with pytest.raises(AssertionError):
            assert_trains_as(trainer, alone)
        with pytest.raises(AssertionError):
            assert_evaluates_as(trainer.state.log_history[0], alone)


def check_other_losses():
    for varlen in (False, True):
        data = chats(varlen=varlen)
        assert_trains_as(in_one_update(data, loss_type="dft"), one_at_a_time(loss="dft"))
        with pytest.warns(FutureWarning, match="label_smoothing_factor"):
            trainer = in_one_update(data, label_smoothing_factor=0.1)
        assert_trains_as(trainer, one_at_a_time(smoothing=0.1))


def check_predictions_and_several_evaluation_sets():
    alone, sets = one_at_a_time(), {"rows": chats(), "varlen": chats(varlen=True)}
    trainer = in_one_update(sets["rows"], {"eval_dataset": sets})
    for metrics, name in itertools.product((trainer.evaluate(), trainer.evaluate(sets)), sets):
        assert_evaluates_as(metrics, alone, f"eval_{name}")
    trainer = sft(sets["rows"], per_device_eval_batch_size=3)
    for data in sets.values():
        assert_evaluates_as(trainer.evaluate(data), alone)
        assert summed_loss(trainer.predict(data)) == pytest.approx(alone.total, rel=1e-5)


def check_options_that_agree_with_the_data_change_nothing():
    alone, (tokens, masks) = one_at_a_time(), zip(*CHATS, strict=True)
    table = datasets.Dataset.from_dict({"input_ids": tokens, "assistant_masks": masks})
    corpus = shardeck.Corpus.from_arrow(table["input_ids"], table["assistant_masks"])
    arrow = shardeck.Sequences(corpus, SEQ_LEN, packing="whole", style="transformers")
    for data, given, options in (
        (arrow, {}, {"assistant_only_loss": True, "max_length": SEQ_LEN}),
        (chats(), {}, {"completion_only_loss": True, "remove_unused_columns": False}),
        (chats(), {}, {"dataset_kwargs": {"skip_prepare_dataset": True}}),
        (chats(varlen=True), {}, {"padding_free": True}),
        (chats(), {}, {"eval_packing": True, "pad_to_multiple_of": SEQ_LEN}),
        (chats(), {"data_collator": default_collate}, {}),
    ):
        trainer = in_one_update(data, given | {"eval_dataset": data}, **options)
        assert {name: getattr(trainer.args, name) for name in options} == options
        assert_trains_as(trainer, alone)
        trainer.model.load_state_dict(tiny().state_dict())
        assert_evaluates_as(trainer.evaluate(data), alone)


def check_trls_own_datasets_are_still_prepared_beside_sequences():
    words = tokenizer()
    words.chat_template = (
        "{{ messages[0].content }}{% generation %}{{ messages[1].content }}{% endgeneration %}"
    )
    words.add_tokens(["1", "2"])
    turns = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    given = {
        "processing_class": words,
        "eval_dataset": datasets.Dataset.from_dict({"messages": [turns]}),
    }
    trainer = sft(chats(), given, assistant_only_loss=True)
    assert trainer.eval_dataset[0]["labels"] == [-100, 2]

    data, table = chats(), datasets.Dataset.from_dict({"input_ids": [[1, 2, 3]]})
    trainer = sft(table, {"eval_dataset": data}, packing=True, per_device_eval_batch_size=len(data))
    assert_evaluates_as(trainer.evaluate(), one_at_a_time())


def check_a_class_under_the_mixin_may_measure_the_dataset():
    class Measuring(trl.SFTTrainer):
        def __init__(self, train_dataset, config):
            self.rows = len(train_dataset)
            super().__init__(tiny(), config, None, train_dataset, processing_class=tokenizer())

    data, config = chats(), trl.SFTConfig("sft", **OPTIONS)
    trainer = type("Mixed", (TrainerMixin, Measuring), {})(data, config)
    assert (trainer.rows, trainer.train_dataset) == (len(data), data)
    assert SFT(tiny(), config, None, data, None, tokenizer()).train_dataset is data


def check_a_mixture_resumes_exactly():
    def run(resume=None):
        sources = [chats(), chats(random_chats(seed=1), packing="best_fit")]
        mixture = shardeck.MixtureSampler(sources, [2, 1], epoch_size=16)
        options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3}
        given = {"train_sampler": mixture}
        trainer = sft(mixture.concat(), given, per_device_train_batch_size=2, **options)
        seen = train(trainer, lambda inputs: inputs["shift_labels"].tolist(), resume)
        return seen, [parameter.tolist() for parameter in trainer.model.parameters()]

    whole, weights = run()
    assert len(whole) == 8
    assert run("sft/checkpoint-3") == (whole[3:], weights)


def check_options_that_would_do_nothing_are_refused():
    data, bare = chats(), chats(masked=False)
    for options, cure in (
        ({"packing": True}, 'packing="whole"'),
        ({"padding_free": True}, "varlen=True"),
        ({"shuffle_dataset": True}, "sampler"),
        ({"max_length": SEQ_LEN - 1}, "seq_len"),
        ({"pad_to_multiple_of": SEQ_LEN + 1}, "seq_len"),
        ({"completion_only_loss": False}, "loss_masks"),
    ):
        with pytest.raises(ValueError, match=f"^{next(iter(options))}=.* does nothing .*{cure}"):
            sft(data, {"eval_dataset": data}, **options)
    with pytest.raises(ValueError, match="formatting_func does nothing"):
        sft(data, {"formatting_func": str})
    for option in ("assistant_only_loss", "completion_only_loss"):
        with pytest.raises(ValueError, match=f"{option}=True needs loss masks"):
            sft(
                shardeck.MixtureSampler([data, bare], [1, 1], epoch_size=8).concat(),
                **{option: True},
            )
        with pytest.raises(ValueError, match=f"{option}=True needs loss masks"):
            sft(data, **{option: True}).evaluate(bare)
    with pytest.raises(ValueError, match="eval_packing=True does nothing"):
        sft(data, eval_packing=True).evaluate(chats(packing=None))
    assert sft(bare, completion_only_loss=False, max_steps=1).train().global_step == 1


def check_other_styles_are_refused():
    for style, isolate in itertools.product(("plain", "megatron"), (True, False)):
        with pytest.raises(ValueError, match='style="transformers"'):
            sft(chats(style=style, isolate_documents=isolate)).train()
