"""Seeds, mixtures and vocabularies under our Trainer."""

import pytest
import torch
import transformers
from support.streams import SIZE, flatten

import shardeck
from hosts.transformers.documents import tiny, trainer_of
from hosts.transformers.parts import Echo, rows

pytestmark = pytest.mark.slow

SAMPLERS = {
    "shuffle": lambda **seed: shardeck.DistributedSampler(SIZE, **seed),
    "mixture": lambda **seed: shardeck.MixtureSampler([40, SIZE - 40], [1, 1], SIZE, **seed),
}


def order(folder, sampler, data=None, resume=None, **settings):
    model = Echo()
    settings = {"max_steps": 4, "train_sampling_strategy": "random"} | settings
    data = rows(SIZE) if data is None else data
    trainer_of(model, data, folder, settings=settings, train_sampler=sampler).train(resume)
    return flatten(model.trained)


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize(
    ("own", "settings", "seed"),
    [
        ({}, {}, 0),
        ({}, {"seed": 1}, 1),
        ({}, {"seed": 1, "data_seed": 42}, 42),
        ({"seed": 0}, {"data_seed": 2}, 0),
    ],
    ids=str,
)
def test_a_sampler_with_no_seed_follows_the_trainers(tmp_path, make, own, settings, seed):
    assert order(tmp_path, make(**own), **settings) == list(make(seed=seed))[:12]


def test_a_resume_keeps_the_seed_that_was_followed(tmp_path):
    def batches():
        return shardeck.ScheduledBatchSampler(SAMPLERS["shuffle"](), 3, 3, 4)

    whole = order(tmp_path, batches(), data_seed=5, save_strategy="steps", save_steps=2)
    assert whole == list(SAMPLERS["shuffle"](seed=5))[:12]
    for seed in (5, None):
        resume = str(tmp_path / "checkpoint-2")
        assert order(tmp_path, batches(), resume=resume, data_seed=seed) == whole[6:]


def test_a_mixtures_dataset_needs_its_sampler(tmp_path):
    data = rows(SIZE)
    mixture = shardeck.MixtureSampler([data[:45], data[45:]], [1, 1], epoch_size=12)
    with pytest.raises(ValueError, match="train_sampler"):
        order(tmp_path, None, mixture.concat())
    assert sum(row >= 45 for row in order(tmp_path, mixture, mixture.concat())) == 6
    evenly = order(tmp_path, None, torch.utils.data.ConcatDataset([mixture.concat()]))
    assert evenly == order(tmp_path, None)
    found = trainer_of(Echo(), None, tmp_path).predict(mixture.concat()).predictions
    assert flatten(found) == list(range(SIZE))


@pytest.mark.parametrize("at", [3, 8], ids=["input", "last target"])
def test_a_token_beyond_the_vocabulary(tmp_path, at):
    def trainer(token, model):
        tokens = [1] * at + [token] + [1] * (8 - at)
        corpus = shardeck.Corpus.write(tmp_path / str(token), [tokens], "int32")
        data = shardeck.Sequences(corpus, 8, style="transformers")
        return trainer_of(model, data, tmp_path)

    with pytest.raises(ValueError, match=r"token 70,000, but LlamaForCausalLM .* vocabulary of 32"):
        trainer(70_000, tiny()).train()
    model = tiny()
    assert trainer(31, model).train().global_step == 1
    with pytest.raises(ValueError, match="token 32,"):
        trainer(32, model).train()
    model.resize_token_embeddings(33, mean_resizing=False)
    assert trainer(32, model).train().global_step == 1


def test_the_vocabulary_of_other_datasets(tmp_path):
    class Prompted(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            return super().forward(input_ids.clamp(max=31), labels=labels)

    data, model = [{"input_ids": torch.tensor([50, 1]), "labels": torch.tensor([-100, 1])}], tiny()
    with pytest.raises(ValueError, match="input_ids has token 50"):
        trainer_of(model, None, tmp_path).evaluate(data)
    model.__class__ = Prompted  # whose placeholders never reach the embeddings
    assert trainer_of(model, None, tmp_path).evaluate(data)["eval_loss"] > 0
