"""The stock Trainer over `Sequences` is right, or is refused."""

import math

import pytest
import transformers
from torch.utils.data import DataLoader, Subset, default_collate

from hosts.transformers.documents import leak, sequences, tiny, tokenizer, trained, trainer_of
from hosts.transformers.test_isolation import alone, assert_as_alone, given, subclass
from shardeck import DistributedSampler, ScheduledBatchSampler

pytestmark = pytest.mark.slow

STOCK = {"cls": transformers.Trainer}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (given("tokenizer"), "DataCollatorWithPadding adds an attention_mask"),
        (given("LanguageModeling"), "adds an attention_mask"),
        (given("Seq2Seq"), "adds an attention_mask"),
        (given("Flattening"), "does not get the items' position_ids"),
        ({"settings": {"use_cache": True}}, "use_cache is on"),
    ],
    ids=["tokenizer", "LanguageModeling", "Seq2Seq", "Flattening", "cache"],
)
def test_settings_that_mix_documents(tmp_path, options, cause):
    data = sequences(tmp_path)
    for dataset in (data, Subset(data, range(3))):
        trainer = trainer_of(tiny(), dataset, tmp_path, **STOCK, **options)
        for call in (trainer.train, lambda: trainer.evaluate(dataset)):  # noqa: B023
            with pytest.raises(ValueError, match=cause):
                call()
    assert leak(tiny(), tmp_path, {"isolate_documents": False}, **STOCK, **options) > 1
    assert leak(tiny(), tmp_path, **options) == 0


def test_a_model_that_mixes_documents(tmp_path):
    with pytest.raises(ValueError, match="BloomForCausalLM does not keep documents apart"):
        leak(tiny("Bloom"), tmp_path, **STOCK)


def test_settings_that_change_the_targets(tmp_path):
    data = sequences(tmp_path, isolate_documents=False, exclude=[0])
    with pytest.raises(ValueError, match="makes targets of tokens that Sequences ignores"):
        trainer_of(tiny(), data, tmp_path, **STOCK, **given("LanguageModeling")).train()
    smoothing = {"settings": {"label_smoothing_factor": 0.1}}
    with pytest.raises(ValueError, match="teach Mine to copy its input"):
        trainer_of(subclass(), data, tmp_path, **STOCK, **smoothing).train()
    assert trained(trainer_of(tiny(), data, tmp_path, **STOCK, **smoothing))[1] > 0


def test_right_programs_are_quiet(tmp_path):
    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 3)

    assert leak(tiny(), tmp_path, **STOCK) == 0
    data, words = sequences(tmp_path), {"processing_class": tokenizer()}
    stacking = {"data_collator": default_collate, "settings": {"remove_unused_columns": False}}
    for options in (STOCK | stacking, {"cls": OwnLoader}):
        assert_as_alone(trainer_of(tiny(), data, tmp_path, **words, **options), *alone(tmp_path))


def test_a_checkpoint_of_our_trainer(tmp_path):
    def resumed(step, options, **settings):
        settings |= {"max_steps": step + 1, "save_strategy": "steps"}
        trainer = trainer_of(tiny(), sequences(tmp_path), tmp_path, 1, settings=settings, **options)
        return trainer.train(str(tmp_path / f"checkpoint-{step}") if step else None).global_step

    assert [resumed(0, {}), resumed(1, {})] == [1, 2]
    with pytest.raises(ValueError, match="shardeck's Trainer saved this checkpoint"):
        resumed(1, STOCK)
    assert [resumed(1, STOCK, ignore_data_skip=True), resumed(2, STOCK)] == [2, 3]


def test_a_rest_is_read_once(tmp_path):
    earlier = ScheduledBatchSampler(DistributedSampler(sequences(tmp_path)), 1, 1, 9)
    earlier.seek(update=1)
    rest = sequences(tmp_path, after=earlier.state_dict())

    def steps(options, **settings):
        settings = {"max_steps": -1, "train_sampling_strategy": "random"} | settings
        trainer = trainer_of(tiny(), rest, tmp_path, 1, settings=settings, **options)
        assert math.isfinite(trainer.evaluate(rest)["eval_loss"])
        return trainer.train().global_step

    assert steps(STOCK, num_train_epochs=1) == steps(STOCK, max_steps=len(rest)) == len(rest)
    for longer in ({"num_train_epochs": 2}, {"max_steps": len(rest) + 1}):
        with pytest.raises(ValueError, match="would read the same rest in each"):
            steps(STOCK, **longer)
    assert steps({}, num_train_epochs=2) == 2 * len(rest)
