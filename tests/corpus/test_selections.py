"""Selections and splits by file, against lists of documents."""

import pickle
import shutil
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import corpora
from support.command import ask, refusal
from support.corpora import as_lists, numbered
from support.released import as_released

from shardeck import Corpus, DataLoader, MixtureSampler, Sequences

FILES = st.lists(st.lists(st.integers(0, 9), max_size=12), min_size=1, max_size=4)
STEPS = st.sampled_from(["mask", "numbers", "split", "by file", "save", "pickle"])


def in_pieces(prefix, documents):
    pieces = [piece for document in documents for piece in (document[:1], document[1:]) if piece]
    groups = np.cumsum([0, *(min(len(document), 2) for document in documents)])
    return corpora.megatron(prefix, pieces, groups=groups)


def written(folder, files, write=corpora.megatron):
    """The corpus, and each document's (tokens, file, row)."""
    documents, paths, model = iter(numbered(sum(files, []))), [], []  # noqa: RUF017
    for at, lengths in enumerate(files):
        own = [next(documents) for _ in lengths]
        paths.append(write(folder / f"{at}", own))
        path = str(paths[-1]).replace(".idx", ".bin")
        model += [(tokens, path, row) for row, tokens in enumerate(own)]
    return Corpus(paths), model


def middles(model, key):
    """The middle part of a split 1,2,1 among the documents that have the same key."""
    kept = []
    for group in set(map(key, model)):
        own = [at for at, each in enumerate(model) if key(each) == group]
        kept += own[round(len(own) / 4) : round(len(own) * 3 / 4)]
    return [model[at] for at in sorted(kept)]


@settings(max_examples=300)
@given(
    FILES, st.lists(STEPS, max_size=5), st.sampled_from([corpora.megatron, in_pieces]), st.randoms()
)
def test_any_chain_of_views_is_the_corpus_of_its_documents(
    tmp_path_factory, files, steps, write, random
):
    folder = tmp_path_factory.mktemp("views")
    corpus, model = written(folder, files, write)
    source = None  # what a selection has chosen from
    for at, step in enumerate(steps):
        source = source or (model if step in ("mask", "numbers") else None)
        if step == "mask":
            mask = [random.random() < 0.7 for _ in model]
            corpus, model = (
                corpus.select(mask),
                [m for m, keep in zip(model, mask, strict=True) if keep],
            )
        elif step == "numbers":
            numbers = [random.randrange(len(model)) for _ in model * 2]
            corpus, model = corpus.select(numbers), [model[number] for number in numbers]
        elif (
            step == "split"
            and corpus._contents.selection
            and corpus._contents.selection.has_repeats
        ):
            with pytest.raises(ValueError, match="repeats documents"):
                corpus.split("1,2,1")
        elif step == "split":
            corpus, model = corpus.split("1,2,1")[1], middles(model, lambda each: 0)
        elif step == "by file":
            kept = middles(source or model, lambda each: each[1])
            corpus, model = corpus.split("1,2,1", by="file")[1], [m for m in model if m in kept]
            source = source and kept
        elif step == "save":
            corpus.save(folder / f"{at}.corpus")
            corpus = Corpus(folder / f"{at}.corpus", mmap=random.choice([None, False]))
        else:
            corpus = pickle.loads(pickle.dumps(corpus))
    documents = [tokens for tokens, _, _ in model]
    assert as_lists(corpus) == documents
    assert corpus.lengths().tolist() == list(map(len, documents))
    assert list(map(corpus.origin, range(len(corpus)))) == [each[1:] for each in model]
    copy = Corpus(corpora.megatron(folder / "copy", documents))
    assert corpus._contents.core.fingerprint() == copy._contents.core.fingerprint()
    ways = [
        {},
        {"shuffle": "cuts"},
        {"packing": "best_fit"},
        {"packing": "whole", "too_long": "split"},
    ]
    for way in ways if corpus.num_tokens > 4 else ():
        own, copied = (DataLoader(Sequences(each, 4, **way), 64) for each in (corpus, copy))
        assert list(map(as_lists, own)) == list(map(as_lists, copied))
        copied.load_state_dict(own.state_dict())
        assert as_released(own.state_dict()) == as_released(copied.state_dict())


@pytest.mark.parametrize("write", [corpora.megatron, in_pieces, corpora.datatrove])
@pytest.mark.parametrize("way", ["rising", "sparse", "shuffled", "in runs"])
def test_many_documents_in_any_order(tmp_path, way, write):
    random = np.random.default_rng(0)
    lengths = random.integers(0, 4, 300_000)
    corpus, _ = written(
        tmp_path, [each.tolist() for each in np.split(lengths, [7, 9, 99_999])], write
    )
    numbers = {
        "rising": np.flatnonzero(lengths != 2),
        "sparse": random.integers(len(lengths), size=5000),
        "shuffled": random.permutation(len(lengths)),
        "in runs": np.arange(600_000) % 250_001,
    }[way]
    selected = corpus.select(numbers)
    assert np.array_equal(corpus.lengths(), lengths)
    assert np.array_equal(selected.lengths(), lengths[numbers])
    assert all(
        np.array_equal(selected[at], corpus[numbers[at]]) for at in range(0, len(numbers), 997)
    )


@pytest.fixture
def corpus(tmp_path):
    return written(tmp_path, [[3, 1, 4, 1, 5] * 2, [9, 2, 6, 5, 3] * 2])[0]


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, pa.array])
def test_what_may_hold_the_numbers_or_the_mask(corpus, kind):
    for documents in ([2, 19], [at in (2, 19) for at in range(20)]):
        assert as_lists(corpus.select(kind(documents))) == as_lists([corpus[2], corpus[19]])


@pytest.mark.parametrize(
    ("documents", "error", "message"),
    [
        ([0, 20], IndexError, r"documents\[1\] is 20, but there are 20 documents"),
        ([3, 4, -1], IndexError, r"documents\[2\] is -1"),
        (np.array([2**64 - 1], np.uint64), IndexError, "is 18446744073709551615"),
        ([True] * 19, ValueError, "a mask of 19 values, but there are 20"),
        ([1, 0] * 10, ValueError, r"astype\(bool\)"),
        (np.full(20, 0.5), TypeError, "pass a comparison"),
        ([[1, 2]], ValueError, "one dimension"),
        (3, ValueError, "one dimension"),
        ({1, 2}, TypeError, "documents must hold"),
        (pa.array([True, None] * 10), (TypeError, ValueError), "documents"),
    ],
)
def test_bad_documents(corpus, documents, error, message):
    with pytest.raises(error, match=message):
        corpus.select(documents)


def test_a_selection_keeps_loss_masks_and_arrow_rows():
    tokens = pa.chunked_array([[[1, 2, 3], [4, 5]], [[6, 7, 8]]])
    corpus = Corpus.from_arrow(tokens, pa.chunked_array([[[0, 0, 1], [1, 1]], [[1, 0, 1]]]))
    selected = pickle.loads(pickle.dumps(corpus.select([2, 0])))
    assert Sequences(selected, 5, shuffle=False)[0]["targets"].tolist() == [-100, 8, -100, -100, 3]
    assert selected.origin(0) == ("the Arrow column", 2)


def test_files_with_no_index_are_split_by_their_tokens_and_cannot_be_selected_from(tmp_path):
    files = numbered([8, 0, 12])
    whole = Corpus([corpora.npy(tmp_path / f"{at}", [own]) for at, own in enumerate(files)], eos=99)
    train, valid = whole.split("3,1", by="file")
    valid.save(tmp_path / "valid.corpus")
    assert as_lists(train) == [files[0][:6], [], files[2][:9]]
    assert as_lists(Corpus(tmp_path / "valid.corpus")) == [[6, 7], [], [17, 18, 19]]
    assert as_lists(valid.split("3,2")[0]) == [[6, 7], [], [17]]
    # A document may run on from one file's end into the next, but not over what is left out.
    assert Sequences(valid, 4, shuffle=False)[0]["targets"].tolist() == [7, -100, 18, 19]
    assert Sequences(train, 7, shuffle=False)[0]["targets"].tolist() == [1, 2, 3, 4, 5, -100, 9]
    assert Sequences(whole, 9, shuffle=False)[0]["targets"].tolist() == list(range(1, 10))
    with pytest.raises(ValueError, match="select needs a document index"):
        whole.select([0])


def test_a_split_by_file_moves_no_document_when_files_are_appended(tmp_path):
    files = [[2] * count for count in (50, 31, 77)]
    corpora_ = (written(tmp_path, files[:count])[0] for count in (1, 2, 3))
    parts = (list(map(as_lists, each.split("9,1", by="file"))) for each in corpora_)
    for earlier, later in pairwise(parts):
        for old, new in zip(earlier, later, strict=True):
            assert len(old) < len(new)
            assert new[: len(old)] == old


def test_selecting_and_splitting_by_file_commute(tmp_path):
    random = np.random.default_rng(0)
    corpus, _ = written(tmp_path, [random.integers(1, 4, n).tolist() for n in (300_000, 7, 999)])
    parts = corpus.select(corpus.lengths() > 1).split("90,7,3", by="file")
    for first, whole in zip(parts, corpus.split("90,7,3", by="file"), strict=True):
        later = whole.select(whole.lengths() > 1)
        states = [DataLoader(Sequences(each, 4)).state_dict() for each in (first, later)]
        assert states[0] == states[1]
        assert first.origin(-1) == later.origin(-1)


def test_a_column_is_one_file_however_it_is_chunked():
    documents = numbered([2] * 39)
    for cuts in ([], [13, 26], [1, 38]):
        chunks = [documents[a:b] for a, b in pairwise([0, *cuts, 39])]
        corpus = Corpus.from_arrow(pa.chunked_array(chunks))
        assert as_lists(corpus.split("2,1", by="file")[1]) == documents[26:]
        assert as_lists(corpus.select([38, 25, 26]).split("2,1", by="file")[1]) == [
            documents[38],
            documents[26],
        ]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_resume_refuses_a_selection_with_one_document_swapped(tmp_path, is_saved):
    corpus = Corpus(corpora.sparse(tmp_path / "even", [50] * 20_000))

    def loader(numbers):
        chosen = corpus.select(numbers)
        if is_saved:
            chosen.save(tmp_path / "chosen.corpus")
        return DataLoader(Sequences(Corpus(tmp_path / "chosen.corpus") if is_saved else chosen, 8))

    numbers = np.arange(0, 20_000, 2)
    state = DataLoader(Sequences(corpus.select(numbers), 8)).state_dict()
    loader(numbers).load_state_dict(state)
    for at in np.random.default_rng(0).integers(10_000, size=20):
        swapped = loader(numbers + (np.arange(10_000) == at))
        with pytest.raises(ValueError, match="It selects other documents"):
            swapped.load_state_dict(state)
        with pytest.raises(ValueError, match="select and split as before"):
            Sequences(swapped.dataset.corpus, 8, after=state)


def test_the_check_reads_all_of_a_table(tmp_path):
    Corpus(corpora.sparse(tmp_path / "even", [50] * 2000)).select(range(0, 2000, 2)).save(
        path := tmp_path / "even.corpus"
    )
    assert ask(f"corpus {path} --check")["check"] == "passed"
    np.memmap(f"{path}.selection", np.int64)[1008] += 1
    assert "even.corpus.selection is damaged" in refusal(f"corpus {path} --check")


def test_splits_that_may_leak_or_are_misspelt(corpus, tmp_path):
    corpus.select([1, 2, 1]).save(tmp_path / "twice.corpus")
    for repeating in (corpus.select([1, 2, 1]), Corpus(tmp_path / "twice.corpus")):
        with pytest.raises(ValueError, match=r'repeats documents.* by="file"'):
            repeating.split("1,1")
        assert list(map(len, repeating.split("1,0"))) == [3, 0]
        parts = repeating.split("2,8", by="file")
        assert [[part.origin(d)[1] for d in range(len(part))] for part in parts] == [[1, 1], [2]]
    with pytest.raises(ValueError, match="""by must be None or "file", got 'files'"""):
        corpus.split("1,1", by="files")


def test_views_of_the_same_files_mix_under_max_laps_unless_they_overlap(corpus):
    def mixed(*parts):
        return MixtureSampler([Sequences(part, 2) for part in parts], [1, 1], max_laps=9)

    is_long = corpus.lengths() > 4
    assert mixed(corpus.select(is_long), corpus.select(~is_long)).names == [0, 1]
    mixed(*corpus.split("1,1", by="file"))
    with pytest.raises(ValueError, match="some of the same data"):
        mixed(corpus.split("1,1", by="file")[0], corpus.split("1,3")[0])


def test_a_saved_selection_moves_with_its_folder_and_pickles_as_its_path(tmp_path):
    (folder := tmp_path / "first").mkdir()
    corpus, _ = written(folder, [[1, 2] * 5000])
    corpus.select(np.arange(1, 10_000, 2)).save(folder / "good.corpus")
    shutil.move(folder, tmp_path / "second")
    good = Corpus(tmp_path / "second/good.corpus")
    assert (good.num_tokens, good.origin(2)) == (10_000, (str(tmp_path / "second/0.bin"), 5))
    assert len(pickle.dumps(good)) < 2000
    assert ask(f"corpus {tmp_path}/second/good.corpus --check")["shortest"] == 2
    assert len(Corpus(tmp_path / "second")) == 10_000
    with pytest.raises(ValueError, match="manifest of a selection, so it must be opened alone"):
        Corpus([tmp_path / "second/good.corpus", corpora.megatron(tmp_path / "more", [[1]])])


def test_a_table_that_is_missing_replaced_or_damaged(tmp_path):
    corpus, _ = written(tmp_path, [[1, 2, 3] * 300])
    manifest, table = tmp_path / "good.corpus", tmp_path / "good.corpus.selection"
    corpus.select(np.arange(1, 601)).save(manifest)
    other = table.read_bytes()
    corpus.select(np.arange(600)).save(manifest)
    words = np.fromfile(table, np.int64)
    for word, value in [
        (1008, 900),
        (1008, -1),
        (1008, 501),
        (1009, 0),
        (1009, 2**62),
        (1009, 999),
    ]:
        np.concatenate([words[:word], [value], words[word + 1 :]]).tofile(table)
        with pytest.raises(ValueError, match=r"good\.corpus\.selection is damaged"):
            list(DataLoader(Sequences(Corpus(manifest), 7), 8))
    table.write_bytes(other)
    with pytest.raises((OSError, ValueError), match=r"good\.corpus\.selection"):
        Corpus(manifest)
    table.unlink()
    with pytest.raises(FileNotFoundError, match=r"good\.corpus\.selection"):
        Corpus(manifest)
