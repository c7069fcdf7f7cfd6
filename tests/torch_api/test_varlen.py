"""`varlen=True`: each style's boundaries, by whatever way a batch is made."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
from support.corpora import numbered
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import shardeck
from shardeck import Corpus, MixtureSampler, Sequences

STYLES = ["plain", "transformers", "megatron"]
X = -100


@pytest.fixture
def corpus(tmp_path):
    """At a length of 4, its rows hold documents of 3 and 1, of 4, and of 1, 1 and 2 tokens."""
    return Corpus.write(tmp_path / "c", numbered([3, 6, 1, 3]), "uint8")


def sequences(corpus, style, **options):
    return Sequences(corpus, 4, **{"shuffle": False, "style": style, "varlen": True} | options)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_same(found, expected):
    assert {key: type(value) for key, value in found.items()} == {
        key: type(value) for key, value in expected.items()
    }
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def expected_batch(corpus, style):
    rows = default_collate(list(sequences(corpus, style, varlen=False)))
    offsets = int32([0, 3, 4, 8, 9, 10, 12])
    if style == "plain":
        return rows | {"cu_seqlens": offsets, "max_seqlen": 4}
    if style == "megatron":
        filled = int32([[0, 3, 4, 4, 4], [0, 4, 4, 4, 4], [0, 1, 2, 4, 4]])
        return rows | {"cu_seqlens": filled, "max_seqlen": int32([3, 4, 2])}
    return {
        "input_ids": torch.arange(12)[None],
        "labels": torch.tensor([[X, 1, 2, X, X, 5, 6, 7, X, X, X, 11]]),
        "shift_labels": torch.tensor([[1, 2, X, 4, 5, 6, 7, 8, X, X, 11, 12]]),
        "position_ids": torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 0, 0, 0, 1]]),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": 4,
        "max_length_k": 4,
        "seq_idx": int32([[0, 0, 0, 1, 2, 2, 2, 2, 3, 4, 5, 5]]),
    }


class Edited:
    def __init__(self, data, edit):
        self.data, self.edit = data, edit

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.edit(self.data[index])


def pickled(value):
    return pickle.loads(pickle.dumps(value))


WAYS = {
    "the fast path": lambda data: shardeck.DataLoader(data, 3),
    "a worker": lambda data: shardeck.DataLoader(data, 3, num_workers=1),
    "torch's loader": lambda data: DataLoader(data, 3),
    "torch's worker": lambda data: DataLoader(data, 3, num_workers=1),
    "items": lambda data: [default_collate(list(data))],
    "a pickle": lambda data: shardeck.DataLoader(pickled(data), 3),
    "a Subset": lambda data: shardeck.DataLoader(Subset(data, range(3)), 3),
    "a ConcatDataset": lambda data: DataLoader(ConcatDataset([data]), 3),
    "a new dict": lambda data: shardeck.DataLoader(Edited(data, dict), 3, seed_samples=True),
    "copied items": lambda data: DataLoader(Edited(data, copy.deepcopy), 3),
    "pickled items": lambda data: DataLoader(Edited(data, pickled), 3),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("style", STYLES)
def test_a_batch_has_its_boundaries(corpus, style, way):
    (batch,) = WAYS[way](sequences(corpus, style))
    assert_same(batch, expected_batch(corpus, style))


@pytest.mark.parametrize(
    ("style", "added"),
    [
        ("plain", {"cu_seqlens": [0, 1, 2, 4], "max_seqlen": 2}),
        ("megatron", {"cu_seqlens": [0, 1, 2, 4, 4], "max_seqlen": 2}),
        (
            "transformers",
            dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), (0, 1, 2, 4))
            | {"max_length_q": 2, "max_length_k": 2, "seq_idx": [0, 1, 2, 2]},
        ),
    ],
)
def test_an_item_gains_its_own_boundaries_and_nothing_else(corpus, style, added):
    item, released = sequences(corpus, style)[2], sequences(corpus, style, varlen=False)[2]
    assert {key: value.tolist() for key, value in item.items()} == {
        key: torch.as_tensor(value).tolist() for key, value in (released | added).items()
    }
    assert type(item["position_ids"] + 1) is torch.Tensor
    assert repr(item["position_ids"]) == "tensor([0, 0, 0, 1])"


def test_without_isolation_each_row_is_one_document(corpus):
    (batch,) = shardeck.DataLoader(sequences(corpus, "plain", isolate_documents=False), 3)
    assert (batch["cu_seqlens"].tolist(), batch["max_seqlen"]) == ([0, 4, 8, 12], 4)


@pytest.mark.parametrize("style", STYLES)
def test_through_nested_mixtures(tmp_path, style):
    def loader(varlen, **options):
        a, b, c = (Sequences(each, 7, style=style, varlen=varlen) for each in corpora)
        inner = MixtureSampler({"a": a, "b": b}, {"a": 1, "b": 2})
        mix = MixtureSampler({"inner": inner, "c": c}, {"inner": 1, "c": 1}, epoch_size=60)
        return shardeck.DataLoader(mix.concat("source"), 5, sampler=mix, **options)

    corpora = [
        Corpus.write(tmp_path / name, numbered([size, 2, 9] * 4), "uint8")
        for size, name in enumerate("abc")
    ]
    by_item = loader(True, collate_fn=lambda items: default_collate(items))
    for fast, slow, rows in zip(loader(True), by_item, loader(False), strict=True):
        assert_same(fast, slow)
        assert all(torch.equal(fast[key].flatten(), rows[key].flatten()) for key in rows)
        assert fast["source"].shape == (5,)
        offsets = fast.get("cu_seq_lens_q", fast.get("cu_seqlens")).reshape(-1).tolist()
        counted = [at for start, stop in pairwise(offsets) for at in range(stop - start)]
        assert counted == rows["position_ids"].flatten().tolist()


@pytest.mark.parametrize("style", ["plain", "transformers"])
def test_sources_with_and_without_are_refused(corpus, tmp_path, style):
    other = Corpus.write(tmp_path / "d", numbered([5, 5]), "uint8")
    given, without = sequences(corpus, style), sequences(other, style, varlen=False)
    for source in (without, Edited(without, dict), MixtureSampler([without], [1])):
        with pytest.raises(ValueError, match="give it to all or to none"):
            MixtureSampler([given, source], [1, 1]).concat()
    with pytest.raises(ValueError, match="give it to all or to none"):
        default_collate([given[0], without[0]])


def test_varlen_is_a_flag(corpus):
    with pytest.raises(TypeError, match="varlen must be True or False"):
        sequences(corpus, "plain", varlen="flash")
