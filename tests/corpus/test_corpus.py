"""Opening, writing, splitting and pickling corpora."""

import copy
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from support import corpora
from support.corpora import as_lists, numbered
from support.processes import python
from support.tape_twin import document_order
from support.twin import absorb, key

import shardeck
from shardeck import Corpus

DOCUMENTS = numbered([3, 0, 5, 1, 0, 40, 2, 0])
TOKENS = list(range(51))


@pytest.mark.parametrize(
    ("write", "dtype"),
    [(corpora.megatron, dtype) for dtype in corpora.MEGATRON_CODES]
    + [(corpora.datatrove, "uint16"), (corpora.datatrove, "uint32")],
)
def test_indexed_files(tmp_path, write, dtype):
    documents = [*DOCUMENTS, [np.iinfo(dtype).max, 0]]
    corpus = Corpus(write(tmp_path / "c", documents, dtype))
    assert (len(corpus), corpus.num_tokens, as_lists(corpus)) == (9, 53, documents)
    assert corpus[-1].dtype == dtype
    assert not corpus[0].flags.writeable
    data = shardeck.Sequences(corpus, 52, shuffle=False)
    assert data[0]["input_ids"].tolist() == [*TOKENS, np.iinfo(dtype).max]


@pytest.mark.parametrize(
    ("write", "dtype"),
    [(corpora.llmc, "uint16"), (corpora.llmc, "uint32")]
    + [(corpora.npy, dtype) for dtype in ("uint8", "uint16", "int32", "uint64")],
)
def test_flat_files_with_a_header(tmp_path, write, dtype):
    path = write(tmp_path / "c", DOCUMENTS, dtype)
    assert as_lists(Corpus(path)) == as_lists(Corpus(path, dtype=dtype)) == [TOKENS]
    assert as_lists(Corpus(path, format="flat", dtype=dtype)) == [TOKENS]


@pytest.mark.parametrize("name", ["train.bin", "part-0.npy"])
@pytest.mark.parametrize("dtype", ["uint32", np.uint32, np.dtype("<u4"), torch.uint32])
def test_bare_tokens(tmp_path, name, dtype):
    path = corpora.bare(tmp_path / name, DOCUMENTS, "uint32")
    assert as_lists(Corpus(path, dtype=dtype)) == [TOKENS]


def test_a_row_of_an_npy_is_a_document(tmp_path):
    rows = np.arange(18, dtype="uint16").reshape(6, 3)
    for name, some in (("0", rows[:4]), ("1", rows[:0]), ("2", rows[4:])):
        np.save(tmp_path / name, some)
    corpus = Corpus(tmp_path)
    assert as_lists(corpus) == as_lists(pickle.loads(pickle.dumps(corpus))) == rows.tolist()
    assert as_lists(corpus.split("5,1")[1]) == [[15, 16, 17]]
    item = shardeck.Sequences(corpus, 5, shuffle=False)[0]
    assert item["position_ids"].tolist() == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(("code", "dtype"), [(6, "uint16"), (7, "uint32"), (8, "uint64")])
def test_deepspeeds_type_codes(tmp_path, code, dtype):
    documents = [*DOCUMENTS, [min(262_143, np.iinfo(dtype).max), 0]]
    corpus = Corpus(corpora.megatron_with_code(tmp_path / "c", documents, dtype, code))
    assert (as_lists(corpus), corpus[0].dtype) == (documents, dtype)


def test_megatron_documents_of_any_number_of_sequences(tmp_path):
    # As many documents as sequences, yet not one sequence each.
    index = corpora.megatron(tmp_path / "c", [[1, 2], [3], [4, 5]], groups=[0, 2, 2, 3])
    assert as_lists(Corpus(index)) == [[1, 2, 3], [], [4, 5]]
    index.write_bytes(index.read_bytes() + bytes(3))  # a multimodal file's modes
    assert as_lists(Corpus(index)) == [[1, 2, 3], [], [4, 5]]


def test_every_way_to_name_files(tmp_path, monkeypatch):
    folder = tmp_path / "x[1] é"
    folder.mkdir()
    for name, token in (("a9", 3), ("a8", 2), ("a11", 1), ("a10", 0)):
        corpora.megatron(folder / name, [[token]])
    (folder / "a8" / "cache").mkdir(parents=True)  # as Megatron leaves it
    for other in ("README.md", "._a9.bin", "a8/cache/index.npy"):
        (folder / other).write_text("not tokens")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    every = [folder, os.fsencode(folder), ".", "~", "*", "*.bin", "**/*.idx", "../x*"]
    every += [["a1*", "a8", "a9.bin"], ["a1[0]", "a[1]1", "a?"], folder.glob("[!.]*.bin")]
    for paths in [*every, {"a9", "a10", "a8", "a11"}]:
        assert as_lists(Corpus(paths)) == [[0], [1], [2], [3]], paths
    for paths in ("a8", "a8.bin", "a8.idx", ["a8.bin", "a8.idx"]):
        assert as_lists(Corpus(paths)) == [[2]]
    assert as_lists(Corpus(("a9", "a10"))) == [[3], [0]]
    corpora.npy(folder / "other", [[7]])
    assert (len(Corpus(".", format="megatron")), len(Corpus("*", format="npy"))) == (4, 1)


def test_a_name_that_is_not_unicode(tmp_path):
    assert as_lists(Corpus(corpora.npy(tmp_path / os.fsdecode(b"\xff"), [[1]]))) == [[1]]


def test_token_types_and_formats_join(tmp_path):
    corpora.megatron(tmp_path / "a", [[65_535]], "uint16")
    corpora.datatrove(tmp_path / "b", [[2**32 - 1, 7]], "uint32")
    corpora.datatrove(tmp_path / "c", [])
    corpus = Corpus([tmp_path / name for name in ("a", "b.ds", "c.ds")])
    assert [document.dtype for document in corpus] == [np.uint32] * 2
    item = shardeck.Sequences(corpus, 2, shuffle=False, isolate_documents=False)[0]
    assert (item["input_ids"].tolist(), item["targets"][1]) == ([65_535, 2**32 - 1], 7)


@pytest.mark.parametrize("dtype", corpora.MEGATRON_CODES)
def test_write_gives_megatrons_bytes(tmp_path, dtype):
    forms = [list, np.array, torch.tensor, lambda tokens: np.repeat(tokens, 2)[::2]]
    documents = (forms[at % 4](tokens) for at, tokens in enumerate(DOCUMENTS))
    assert as_lists(Corpus.write(tmp_path / "new" / "v1.0", documents, dtype)) == DOCUMENTS
    corpora.megatron(tmp_path / "c", DOCUMENTS, dtype)
    assert sorted(os.listdir(tmp_path / "new")) == ["v1.0.bin", "v1.0.idx"]
    for suffix in (".bin", ".idx"):
        ours, theirs = (tmp_path / f"{name}{suffix}" for name in ("new/v1.0", "c"))
        assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(
    ("document", "error", "message"),
    [
        ([65_536], ValueError, r"documents\[1\] has the token 65536, which uint16 cannot hold"),
        ([-1], ValueError, "the token -1"),
        ([1.5], TypeError, r"documents\[1\]\[0\] must be an integer"),
        ("text", TypeError, r"documents\[1\] must hold integers"),
        (7, ValueError, r"documents\[1\] must have one dimension"),
    ],
)
def test_a_failed_write_changes_nothing(tmp_path, document, error, message):
    Corpus.write(tmp_path / "c", DOCUMENTS, "uint16")
    with pytest.raises(error, match=message):
        Corpus.write(tmp_path / "c", [[1], document], "uint16")
    assert sorted(os.listdir(tmp_path)) == ["c.bin", "c.idx"]
    assert as_lists(Corpus(tmp_path)) == DOCUMENTS


def test_the_next_write_names_what_a_killed_one_left(tmp_path):
    code = """
import os, signal, sys, shardeck
documents = (os.kill(os.getpid(), signal.SIGTERM) for _ in range(1))
shardeck.Corpus.write(sys.argv[1], documents, "uint16")
"""
    killed = subprocess.run([sys.executable, "-c", code, tmp_path / "c"], check=False)
    drafts = sorted(os.listdir(tmp_path))
    assert (killed.returncode, len(drafts)) == (-signal.SIGTERM, 2)
    corpora.megatron(tmp_path / "b", DOCUMENTS)
    with pytest.raises(ValueError, match=f"unfinished.*{drafts[0]}"):
        Corpus(tmp_path)
    for file in tmp_path.glob("b.*"):
        file.unlink()
    with pytest.warns(UserWarning, match=f"was killed.* delete .*: {', '.join(drafts)}$"):
        assert as_lists(Corpus.write(tmp_path / "c", DOCUMENTS, "uint16")) == DOCUMENTS
    assert as_lists(Corpus(tmp_path)) == DOCUMENTS
    assert len(Corpus.write(tmp_path / "other", DOCUMENTS, "uint16")) == 8


@pytest.mark.parametrize("prefix", ["s3://b/a", Path("gs://b/a"), "simplecache::s3://b/a"])
def test_write_refuses_a_url(tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"must be on a mounted file system.*upload"):
        Corpus.write(prefix, DOCUMENTS, "uint16")
    assert os.listdir() == []


def test_a_corpus_can_be_written_over_its_own_files(tmp_path):
    old = Corpus.write(tmp_path / "c", DOCUMENTS, "uint16")
    new = Corpus.write(tmp_path / "c", (document[:1] for document in old), "int32")
    assert (as_lists(old), as_lists(new)) == (DOCUMENTS, [tokens[:1] for tokens in DOCUMENTS])
    assert len(Corpus.write(tmp_path / "c", [], "uint16")) == 0


def test_splits_are_contiguous(tmp_path):
    documents = numbered([at % 3 for at in range(1500)])
    corpus = Corpus(corpora.megatron(tmp_path / "c", documents))
    for shares in ("969,30,1", " 969, 30 ,1", "969/30/1", [969.0, 30, 1], np.array([969, 30, 1])):
        parts = corpus.split(shares)
        assert list(map(len, parts)) == [1454, 44, 2]
    assert [document for part in parts for document in as_lists(part)] == documents
    assert [part.num_tokens for part in parts] == [1453, 44, 3]
    assert list(map(len, corpus.split("0,1,0"))) == [0, 1500, 0]


def test_one_share_of_less_than_all_is_refused(tmp_path):
    corpus = Corpus(corpora.megatron(tmp_path / "c", DOCUMENTS))
    for shares in ("0.75", [0.75]):
        with pytest.raises(ValueError, match=r"write split\(\[0.75, 0.25\]\)"):
            corpus.split(shares)
    assert [list(map(len, corpus.split(shares))) for shares in ([1], [0.75, 0.25])] == [[8], [6, 2]]


def test_flat_files_split_by_tokens(tmp_path):
    for name, tokens in zip("0123", numbered([4, 0, 4, 2]), strict=True):
        corpora.npy(tmp_path / name, [tokens])
    parts = Corpus(tmp_path).split([0, 4, 1, 0, 5, 0])
    expected = [[], [[0, 1, 2, 3]], [[4]], [], [[5, 6, 7], [8, 9]], []]
    assert list(map(as_lists, parts)) == expected
    assert list(map(as_lists, parts[4].split("2,3"))) == [[[5, 6]], [[7], [8, 9]]]
    assert list(map(as_lists, parts[3].split("1,1") + parts[5].split("1"))) == [[], [], []]


@pytest.mark.parametrize("write", [corpora.megatron, corpora.npy])
def test_it_pickles_as_its_paths(tmp_path, monkeypatch, write):
    write(tmp_path / "a", numbered([500] * 100))
    monkeypatch.chdir(tmp_path)
    part = Corpus(".").split("1,3")[1].split("1,1")[1]
    saved = pickle.dumps(part)
    assert len(saved) < 1000
    monkeypatch.chdir("/")
    write(tmp_path / "0", [[1]])  # a file that came later is no part of it
    assert as_lists(pickle.loads(saved)) == as_lists(copy.deepcopy(part)) == as_lists(part)
    for changed in (numbered([500] * 100)[::-1], [[1]]):
        write(tmp_path / "a", changed)
        with pytest.raises(ValueError, match=r"/a\.\w+ has changed"):
            pickle.loads(saved)[0]


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
def test_arrow_columns(kind, dtype):
    array = pa.array(DOCUMENTS, kind(pa.type_for_alias(dtype)))
    chunked = pa.chunked_array([array[:2], array[2:2], array[2:]])
    for column in (array, chunked, pa.table({"id": range(8), "tokens": chunked})):
        corpus = Corpus.from_arrow(column)
        assert as_lists(corpus) == as_lists(pickle.loads(pickle.dumps(corpus))) == DOCUMENTS
        assert np.shares_memory(corpus[5], array.values.to_numpy())
    assert as_lists(Corpus.from_arrow(chunked[3:7])) == DOCUMENTS[3:7]
    assert len(Corpus.from_arrow(chunked[:0])) == 0


def test_arrow_lists_of_one_size():
    column = pa.array(numbered([2] * 4), pa.list_(pa.int32(), 2))
    assert as_lists(Corpus.from_arrow(column[1:3])) == [[2, 3], [4, 5]]


@pytest.mark.slow
def test_a_datasets_column(tmp_path):
    import datasets

    documents = numbered([at % 50 for at in range(2500)])
    datasets.Dataset.from_dict({"ids": documents, "mask": documents}).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path)
    corpus = Corpus.from_arrow(dataset["ids"])
    saved = pickle.dumps(corpus)
    assert as_lists(corpus) == as_lists(pickle.loads(saved)) == documents
    assert len(saved) < 5000
    assert as_lists(Corpus.from_arrow(dataset.select(range(5, 9))["ids"])) == documents[5:9]
    assert as_lists(Corpus.from_arrow(dataset.select_columns("ids"))) == documents
    for mapped in (
        dataset.shuffle(0),
        dataset.select([3, 1]),
        dataset.filter(lambda r: r["ids"][:1] == [0]),
    ):
        with pytest.raises(ValueError, match=r"indices mapping.*flatten_indices"):
            Corpus.from_arrow(mapped["ids"])
        assert as_lists(Corpus.from_arrow(mapped.flatten_indices()["ids"])) == mapped["ids"][:]
    with pytest.raises(ValueError, match="has a transform"):
        Corpus.from_arrow(dataset.with_transform(dict)["ids"])


@pytest.mark.slow
def test_ten_thousand_files_under_a_low_limit_and_without_torch_or_pyarrow(tmp_path):
    for number in range(10_000):
        corpora.megatron(tmp_path / f"{number:05}", [[2 * number], [2 * number + 1]])
    code = """
import pickle, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import shardeck
corpus = pickle.loads(pickle.dumps(shardeck.Corpus(sys.argv[1])))
assert [int(document[0]) for document in corpus] == list(range(20_000))
assert not {"torch", "pyarrow"} & set(sys.modules)
data = shardeck.Sequences(corpus, 7, isolate_documents=False)
print(len({token for item in data for token in item["targets"].tolist()}))
"""
    assert python("-c", code, str(tmp_path)) == "19999\n"


def test_more_than_2_to_the_32_tokens(tmp_path):
    lengths, seq_len = [2**27 + at for at in range(70)], 64
    corpora.megatron_index(tmp_path / "c", lengths, "uint16")
    with open(tmp_path / "c.bin", "wb") as sparse:
        for document, end in enumerate(np.cumsum(lengths).tolist()):
            sparse.seek(2 * end - 2)
            sparse.write(np.uint16(document + 1).tobytes())
    corpus = Corpus(tmp_path / "c")
    assert corpus.num_tokens == sum(lengths) > 2**33
    assert [int(document[-1]) for document in corpus] == list(range(1, 71))

    k = key(10, 0, 0)
    place = -(absorb(k, 0) * sum(lengths) >> 64)
    data = shardeck.Sequences(corpus, seq_len)
    for document in document_order(lengths, seq_len, k):
        place += lengths[document]
        index, at = divmod((place - 1) % sum(lengths), seq_len)
        assert data[index]["input_ids"].tolist() == [(document + 1) * (i == at) for i in range(64)]
    assert len(shardeck.Sequences(corpus, 1)) == sum(lengths) - 1
