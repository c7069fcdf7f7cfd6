"""What a sequence's item holds, and how it reaches a loader."""

import pickle

import numpy as np
import pytest
import torch
from support import corpora
from support.corpora import as_lists, numbered
from torch.utils.data import ConcatDataset, DataLoader, default_collate

import shardeck
from shardeck import Corpus, Sequences
from shardeck._sources import Draws, source_of
from shardeck._sources.draws import Draw

STYLES = ["plain", "transformers", "megatron"]
X = -100


@pytest.fixture
def corpus(tmp_path):
    return Corpus.write(tmp_path / "c", numbered([at % 9 for at in range(100)]), "uint16")


def test_the_styles(tmp_path):
    corpus = Corpus.write(tmp_path / "c", [[1, 2, 3], [], [4, 5], [6, 7]], "uint16")
    items = {style: Sequences(corpus, 6, shuffle=False, style=style)[0] for style in STYLES}
    inputs, targets, positions = [1, 2, 3, 4, 5, 6], [2, 3, X, 5, X, 7], [0, 1, 2, 0, 1, 0]
    assert all(item.pop("position_ids").tolist() == positions for item in items.values())
    assert as_lists(items["plain"]) == {"input_ids": inputs, "targets": targets}
    assert as_lists(items["transformers"]) == {
        "input_ids": inputs,
        "labels": [X, 2, 3, X, 5, X],
        "shift_labels": targets,
    }
    assert as_lists(items["megatron"]) == {
        "tokens": inputs,
        "labels": [2, 3, 4, 5, 6, 7],
        "loss_mask": [1, 1, 0, 1, 0, 1],
    }
    assert items["megatron"].pop("loss_mask").dtype == torch.float32
    assert {tensor.dtype for item in items.values() for tensor in item.values()} == {torch.int64}


@pytest.mark.parametrize(
    ("marks", "targets", "positions"),
    [
        ({}, [9, 2, X, 9, 4, 5], [0, 1, 2, 0, 1, 2]),
        ({"eos": 9}, [9, X, 3, 9, X, 5], [0, 1, 0, 1, 2, 0]),
        ({"bos": 9}, [9, 2, 3, 9, 4, 5], [0, 0, 1, 2, 0, 1]),
        ({"eos": 9, "bos": 4}, [9, X, 3, 9, X, 5], [0, 1, 0, 1, 2, 0]),
        ({"bos": 5}, [9, 2, 3, 9, 4, 5], [0, 1, 2, 3, 4, 5]),
    ],
)
def test_tokens_mark_documents_that_straddle_files(tmp_path, marks, targets, positions):
    corpora.llmc(tmp_path / "part0", [[1, 9, 2]])
    corpora.llmc(tmp_path / "part1", [[3, 9, 4, 5]])
    corpus = Corpus(tmp_path, **marks)
    item = as_lists(Sequences(corpus, 6, shuffle=False)[0])
    assert (item["targets"], item["position_ids"]) == (targets, positions)
    item = as_lists(Sequences(corpus, 6, shuffle=False, isolate_documents=False)[0])
    assert (item["targets"], item["position_ids"]) == ([9, 2, 3, 9, 4, 5], list(range(6)))
    item = as_lists(Sequences(corpus, 6, shuffle=False, isolate_documents="positions")[0])
    assert (item["targets"], item["position_ids"]) == ([9, 2, 3, 9, 4, 5], positions)


def test_a_token_that_starts_documents_is_a_target_unless_another_ends_them(tmp_path):
    def targets(data):
        return sum((item["targets"] == 50256).sum().item() for item in data)

    path = corpora.llmc(tmp_path / "a", [[50256, 1, 2]] * 2000 + [[50256]])
    data = Sequences(Corpus(path, bos=50256), 8, shuffle=False)
    assert targets(pickle.loads(pickle.dumps(data))) == 2000
    assert targets(Sequences(Corpus(path, bos=50256, eos=2), 8, shuffle=False)) == 0


def test_positions_leaves_exclusions_and_loss_masks_in_force(tmp_path):
    corpora.datatrove(tmp_path / "c", [[1, 2], [3, 4], [5, 6], [7, 8]])
    (np.arange(1, 9) != 7).tofile(tmp_path / "c.ds.loss")
    options = {"shuffle": False, "isolate_documents": "positions", "exclude": [1]}
    plain, labelled, masked = (
        as_lists(Sequences(Corpus(tmp_path), 7, style=style, **options)[0]) for style in STYLES
    )
    assert plain["position_ids"] == [0, 1, 0, 1, 0, 1, 0]
    assert plain["targets"] == labelled["shift_labels"] == [2, X, X, 5, 6, X, 8]
    assert labelled["labels"] == [X, 2, X, X, 5, 6, X]
    assert masked["loss_mask"] == [1, 0, 0, 1, 1, 0, 1]


@pytest.mark.parametrize("value", ["position", "True", None, 2])
def test_another_kind_of_isolation_is_refused(corpus, value):
    with pytest.raises(TypeError, match='must be True, False or "positions"'):
        Sequences(corpus, 8, isolate_documents=value)


def test_flat_files_without_marks_ignore_the_target_at_each_end(tmp_path):
    for at, tokens in enumerate(([1, 2, 3], [4, 5])):
        corpora.llmc(tmp_path / f"train_{at}", [tokens])
    for isolate, targets in ((True, [2, 3, X, 5]), (False, [2, 3, 4, 5])):
        data = Sequences(Corpus(tmp_path), 4, shuffle=False, isolate_documents=isolate)
        assert data[0]["targets"].tolist() == targets


def test_marked_documents_are_isolated_in_every_lap(tmp_path):
    tokens = np.arange(1, 1001)
    tokens[np.random.default_rng(0).integers(999, size=30)] = 0
    for name, part in zip("012", np.split(tokens, [300, 301]), strict=True):
        np.save(tmp_path / name, part)
    data = pickle.loads(pickle.dumps(Sequences(Corpus(tmp_path, eos=0), 199)))
    for item in (data[Draw(index, lap)] for index in range(len(data)) for lap in range(5)):
        # The corpus's last token ends a document too: what follows it is the first.
        ends = (item["input_ids"] == 0) | (item["input_ids"] == 1000)
        assert torch.equal(item["targets"] == X, ends)
        assert torch.equal(item["position_ids"][1:] == 0, ends[:-1])


def test_a_loss_file_masks_targets(tmp_path):
    corpus = Corpus(corpora.datatrove(tmp_path / "c", numbered([7] * 40)))
    (np.arange(280) % 3 != 0).tofile(tmp_path / "c.ds.loss")
    whole, masked = (Sequences(each, 16) for each in (corpus, Corpus(tmp_path)))
    for index in range(len(whole)):
        targets = whole[index]["targets"]
        assert torch.equal(masked[index]["targets"], targets.masked_fill(targets % 3 == 0, X))


@pytest.mark.parametrize("style", STYLES)
def test_a_batch_is_its_items(corpus, style):
    data = Sequences(corpus, 8, style=style, exclude=range(0, 100, 5))
    indices = [3, Draw(3, 1), Draw(4, 1), -1, np.int64(3), torch.tensor(0)]
    items = [data[index] for index in indices]
    assert as_lists(items[0]) != as_lists(items[1])
    assert list(map(as_lists, data.__getitems__(indices))) == list(map(as_lists, items))
    torch.testing.assert_close(
        source_of(data).fetch_stacked(Draws.of(indices, len(data))),
        default_collate(items),
        rtol=0,
        atol=0,
    )
    assert data.spans(Draw(3, 1)) == data.spans(3, lap=1) != data.spans(3)


def test_torchs_own_loader_and_a_subclass(corpus):
    class Inputs(Sequences):
        def __getitem__(self, index):
            return super().__getitem__(index)["input_ids"]

    data = Sequences(corpus, 8)
    expected = [item["input_ids"].tolist() for item in data]
    for batches, rows in (
        ([batch["input_ids"] for batch in DataLoader(data, 5)], expected),
        ([batch["input_ids"] for batch in DataLoader(ConcatDataset([data] * 2), 5)], expected * 2),
        (list(DataLoader(Inputs(corpus, 8), 5)), expected),
        (list(shardeck.DataLoader(Inputs(corpus, 8), 5)), expected),
    ):
        assert torch.cat(batches).tolist() == rows


def test_a_pickle_keeps_every_option(corpus):
    options = {"seed": -3, "isolate_documents": False, "style": "megatron", "exclude": {4, 50}}
    data = Sequences(corpus.split("9,1")[0], 8, **options)
    assert list(map(as_lists, pickle.loads(pickle.dumps(data)))) == list(map(as_lists, data))


def test_the_description_follows_the_tokens_and_not_the_files(tmp_path):
    def described(path, **options):
        return Sequences(Corpus(path), 8, **options)._shardeck_source.description.bare()

    documents = numbered([at % 9 for at in range(100)])
    same = described(corpora.megatron(tmp_path / "a", documents))
    halves = [corpora.datatrove(tmp_path / f"b{at}", documents[at : at + 50]) for at in (0, 50)]
    assert described(halves, style="megatron", exclude=[1], isolate_documents=False) == same
    others = [halves[::-1], corpora.npy(tmp_path / "c", documents)]
    documents[40].append(documents[41].pop(0))
    others.append(corpora.megatron(tmp_path / "d", documents))
    documents[40][0] += 1
    others.append(corpora.megatron(tmp_path / "e", documents))
    assert len({same["fingerprint"], *(described(path)["fingerprint"] for path in others)}) == 5
