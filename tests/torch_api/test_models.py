"""Real models on sequences."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

import shardeck
from shardeck import Corpus, Sequences

pytestmark = pytest.mark.slow

VOCABULARY, TOPICS = 48, 12


def by_topic(count, seed):
    """Documents sorted by topic. Each topic has its own word frequencies and its own lengths."""
    frequencies = np.random.default_rng(0).dirichlet(np.full(VOCABULARY, 0.1), TOPICS)
    random = np.random.default_rng(seed)
    return [
        random.choice(VOCABULARY, random.integers(2, 12 + topic), p=frequencies[topic])
        for topic in range(TOPICS)
        for _ in range(count // TOPICS)
    ]


class Tiny(torch.nn.Module):
    """It sees a token and the mean of all before it, so a document's neighbours matter to it."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, 16)
        self.head = torch.nn.Linear(32, VOCABULARY)

    def forward(self, batch):
        own = self.embed(batch["input_ids"])
        context = own.cumsum(1) / (1 + batch["position_ids"][..., None])
        logits = self.head(torch.cat([own, context], -1))
        return cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())


def test_the_tape_trains_as_well_as_a_full_shuffle_of_documents(tmp_path):
    def written(name, documents, seed=None):
        order = np.random.default_rng(seed).permutation(len(documents))
        documents = documents if seed is None else [documents[at] for at in order]
        return Corpus.write(tmp_path / name, documents, "uint8")

    def sequences(corpus, **options):
        return Sequences(corpus, 32, isolate_documents=False, **options)

    def loss_after(data, seed, shuffle):
        torch.manual_seed(seed)
        model = Tiny()
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        loader = shardeck.DataLoader(
            data,
            8,
            sampler=shardeck.DistributedSampler(data, shuffle=shuffle, seed=seed),
            drop_last=True,
        )
        for step, batch in enumerate(loader):
            optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / len(loader))
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        return model(held_out).item()

    documents = by_topic(4800, 1)
    stored = written("sorted", documents)
    held_out = default_collate(
        list(sequences(written("valid", by_topic(1200, 2), 0), shuffle=False))
    )
    # Read in its own order too, where no shuffle of sequences can hide a poor tape.
    for shuffle in (True, False):
        ours, full, unmixed = (
            np.array([loss_after(data(seed), seed, shuffle) for seed in range(5)])
            for data in (
                lambda seed: sequences(stored, seed=seed),
                lambda seed: sequences(written("full", documents, seed), shuffle=False),
                lambda seed: sequences(stored, shuffle=False),
            )
        )
        assert abs(ours.mean() - full.mean()) < 0.005
        assert unmixed.mean() > full.mean() + 0.05


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
@pytest.mark.parametrize("isolate", [True, False])
def test_transformers_shifts_once(tmp_path, family, isolate):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCABULARY, intermediate_size=16, initializer_range=0.5, use_cache=False, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    corpus = Corpus.write(tmp_path / "c", by_topic(48, 0), "uint8")
    plain, batch = (
        default_collate(
            list(islice(Sequences(corpus, 32, isolate_documents=isolate, style=style), 4))
        )
        for style in ("plain", "transformers")
    )
    output = model(**batch)
    logits, targets = output.logits.transpose(1, 2), plain["targets"]
    torch.testing.assert_close(output.loss, cross_entropy(logits, targets))
    del batch["shift_labels"]  # as Trainer's remove_unused_columns does
    torch.testing.assert_close(
        model(**batch).loss, cross_entropy(logits[..., :-1], targets[:, :-1])
    )

    # Restarted positions keep attention inside a document.
    batch["input_ids"][:, 0] = (batch["input_ids"][:, 0] + 1) % VOCABULARY
    assert torch.allclose(model(**batch).logits[:, -1], output.logits[:, -1]) == isolate
