"""The provider's masks and batch sizes, beside those of Megatron's own classes."""

import itertools
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from megatron.core import num_microbatches_calculator as calculators
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
from megatron.training.config import offline_distillation_config as logits
from torch.utils.data import default_collate

from hosts.pretraining.megatron_data import sequences, write
from hosts.pretraining.megatron_jobs import END, SEQ_LEN
from shardeck.integrations.megatron import DatasetProvider
from shardeck.integrations.megatron import flags as refused
from shardeck.integrations.megatron.loaders import schedule_of
from shardeck.integrations.megatron.masks import Masks

FLAGS = ("reset_position_ids", "eod_mask_loss", "create_attention_mask", "inter_document_masking")


@pytest.mark.filterwarnings("ignore:.*pad token")
@pytest.mark.parametrize("pad", [None, 20, END])
@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=5)), ids=str)
def test_a_batch_is_that_of_megatrons_dataset(values, pad, tmp_path, monkeypatch):
    flags = dict(zip((*FLAGS, "reset_attention_mask"), values, strict=True))
    write(tmp_path, "web", 20)
    prefix, tokenizer = str(tmp_path / "web"), SimpleNamespace(eod=END, eos=END, pad=pad)
    vars(tokenizer).update(vocab_size=END + 1, unique_identifiers={})
    config = GPTDatasetConfig(
        0, SEQ_LEN, ([prefix], None), split="1,0,0", tokenizer=tokenizer, **flags
    )
    with monkeypatch.context() as patch:  # Megatron has no setting for an order without shuffles.
        patch.setattr("numpy.random.RandomState", lambda _: SimpleNamespace(shuffle=len))
        documents = torch.arange(20, dtype=torch.int32).numpy()
        theirs = GPTDataset(IndexedDataset(prefix), prefix, documents, None, Split.train, config)
    expected = default_collate([theirs[at] for at in range(len(theirs))])
    isolation = config.inter_document_masking and "positions"
    ours, masks = sequences(prefix, shuffle=False, isolate_documents=isolation), Masks(config)
    batch = masks.constant(len(ours)) | masks(list(ours))
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_the_batch_sizes_are_those_of_megatrons_calculator(monkeypatch):
    draw, past, update, samples = random.Random(0), None, 0, 0
    starts = []
    for _ in range(300):  # Each launch resumes the last one, with other thresholds.
        thresholds = [0, *sorted(draw.sample(range(max(samples - 20, 1), samples + 60), 5))]
        text = " ".join(f"{each}:{draw.randint(1, 20)}" for each in thresholds)
        calculator = calculators.StepBatchsizeNumMicroBatchesCalculator(1, 1, False, 1, text)
        monkeypatch.setattr(calculators, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", calculator)
        run = SimpleNamespace(train=SimpleNamespace(step_batch_size_schedule=text))
        past = schedule_of(run, past, update, samples)
        for _ in range(draw.randint(1, 12)):
            starts.append(samples)
            calculator.update(samples, consistency_check=True)
            update, samples = update + 1, samples + calculator.get_current_global_batch_size()
        assert [past.samples_before(at) for at in range(update + 1)] == [*starts, samples]


def test_saving_logits_is_refused(monkeypatch):
    """A real launch would need NVIDIA's library for asynchronous checkpoints."""
    saving = logits.OfflineDistillationConfig(teacher_save=logits.LogitsSaveConfig(directory="a"))
    monkeypatch.setattr(refused, "get_args", Mock())
    monkeypatch.setattr(refused, "dataset_family_from_type", lambda _: ("other",))
    run = Mock(offline_distillation=saving)
    with pytest.raises(ValueError, match="cannot honour --logits-save-dir"):
        refused.check(run, has_own_data=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [100, 10, 10]}, "data must be a function"),
        ({"shuffle": False}, "shuffle must be True or 'cuts', got False"),
        ({"data": len, "shuffle": "cuts"}, "shuffle='cuts' would have no effect"),
        ({"data": len, "storage_options": {"region": "a"}}, "storage_options would have no effect"),
        ({"storage_options": "s3"}, "storage_options must be a dict"),
        ({"remix": "no"}, "remix must be True or False, got 'no'"),
        ({"adopt": 2}, "adopt must be True or False, got 2"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DatasetProvider(**arguments)
