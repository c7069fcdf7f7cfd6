"""One blocklist serves every view, and a resume may add to it but not lose from it."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import corpora

from shardeck import Corpus, DataLoader, Sequences


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    """Each token is its document's number among all the files'."""
    monkeypatch.chdir(tmp_path)
    for at in range(3):
        Corpus.write(f"web/{at}", [[10 * at + row] * 5 for row in range(10)], "uint8")
    return Corpus("web")


def ignored(corpus, exclude):
    data = Sequences(corpus, 1, isolate_documents=False, exclude=exclude)
    tokens = {token for document in corpora.as_lists(corpus) for token in document}
    return tokens - {item["targets"].item() for item in data}


def test_one_blocklist_serves_every_split_and_selection(corpus):
    blocklist = {}
    for file, row in map(corpus.origin, (1, 9, 14, 29)):
        blocklist.setdefault(file, []).append(row)
    blocklist["code/1.bin"] = [99]
    corpus.select([14, 3, 14, 29]).save("twice.corpus")
    for view, expected in (
        (corpus, {1, 9, 14, 29}),
        (corpus.split("1,2")[1], {14, 29}),
        (corpus.split("8,2", by="file")[1], {9, 29}),
        (corpus.split("1,2")[1].select([19, 0, 4]), {14, 29}),
        (Corpus("twice.corpus"), {14, 29}),
        (Corpus("web/0"), {1, 9}),
    ):
        assert ignored(view, blocklist) == expected


@pytest.mark.parametrize(
    "file", ["web/1.bin", "web/1.idx", "web/1", Path("web/1.bin"), "link/1.bin"]
)
@pytest.mark.parametrize("rows", [[4, 2, 4], {2, 4}, np.isin(np.arange(10), [2, 4])])
def test_how_a_file_and_its_rows_may_be_given(corpus, file, rows):
    os.symlink("web", "link")
    assert ignored(corpus, {file: rows}) == {12, 14}


def test_a_mask_a_whole_file_and_a_column(corpus):
    assert ignored(corpus, np.arange(30) % 14 == 1) == {1, 15, 29}
    assert ignored(corpus, {"web/2": "all"}) == set(range(20, 30))
    import pyarrow as pa

    column = Corpus.from_arrow(pa.chunked_array([[[0, 0]], [[1, 1], [2, 2, 2]]]))
    assert ignored(column, dict([(column.origin(2)[0], [2])])) == {2}  # noqa: C406


def test_every_copy_goes(corpus):
    assert ignored(corpus.select([5, 5, 5, 6]), [0]) == {5}


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        ({"web/1": [10]}, r"exclude\['web/1'\] has document 10, but that file has 10"),
        ({"web/1": [-1]}, "has document -1"),
        ({"web/1": [True]}, "is a mask of 1 values"),
        ({"web/1": "every"}, r"exclude\['web/1'\]"),
        ({"web/1": 3}, r"exclude\['web/1'\]"),
        *(({key: "all"}, "keys must be token files") for key in ("web", "web/*", "web.corpus")),
        ({3: [1]}, "keys must be paths"),
        ({"/moved/web/1.bin": [1]}, "may be an earlier path of"),
        ({"s3://bucket/web/1.bin": [1]}, "may be an earlier path of"),
        ({"1.bin": [1]}, "may be an earlier path of"),
    ],
)
def test_a_bad_blocklist(corpus, exclude, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Sequences(corpus, 4, exclude=exclude)


def test_files_of_the_same_name_elsewhere_are_passed_over(corpus):
    shutil.copytree("web", "old/web")
    assert ignored(corpus, {"old/web/1.bin": [1], "/gone/code/1.bin": [1]}) == set()


def test_documents_that_only_eos_marks_have_no_numbers():
    files = [corpora.npy(Path(f"{at}"), [[at, at, 9, at, at]]) for at in range(2)]
    for exclude in ([0], {"0.npy": [0]}):
        with pytest.raises(ValueError, match=r'no document index.*path: "all"'):
            Sequences(Corpus(files, eos=9), 2, exclude=exclude)
    assert ignored(Corpus(files), [0]) == ignored(Corpus(files, eos=9), {"0.npy": "all"})
    assert ignored(Corpus(files), [0]) & {0, 1} == {0}


def test_a_resume_may_add_but_not_lose(corpus):
    def loader(*exclude):
        return DataLoader(Sequences(corpus, 4, exclude=exclude), 4, shuffle=True)

    def recorded(state):
        return json.loads(state["order"])["data"]["dataset"][0].get("excluded")

    list(islice(first := loader(7, 3), 2))
    state = first.state_dict()
    assert [recorded(state)[key] for key in ("count", "digest")] == [2, "615f358df6a04f3b"]
    assert recorded(loader().state_dict()) is None
    for exclude, lost in (((), "3, 7"), ((3,), "7"), ((3, 8), "7"), ((1, 2, 4, 7), "3")):
        for remix in (False, True):
            with pytest.raises(ValueError, match=rf"this one does not, \[{lost}\]: give exclude"):
                loader(*exclude).load_state_dict(state, remix=remix)
    (same := loader(3, 7, 7)).load_state_dict(state)
    assert same.state_dict() == state
    (more := loader(3, 7, 9)).load_state_dict(state)
    assert [position for position, _ in recorded(more.state_dict())["added"]] == [0, 8]


def test_a_million_documents_take_little_room(tmp_path):
    many = Corpus(corpora.sparse(tmp_path / "many", np.ones(4_000_000, int)))
    exclude = np.random.default_rng(0).random(len(many)) < 0.25
    assert len(DataLoader(Sequences(many, 8, exclude=exclude)).state_dict()["order"]) < 800_000
