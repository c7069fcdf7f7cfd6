"""Saving a manifest, and opening it wherever its folder has gone."""

import os
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from support import corpora
from support.corpora import as_lists, numbered

from shardeck import Corpus, DataLoader, Sequences

DOCUMENTS = numbered([at * 7 % 13 for at in range(1, 31)])


@pytest.fixture(autouse=True)
def web(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("web").mkdir()
    for at in range(3):
        corpora.megatron(Path(f"web/{at}"), DOCUMENTS[at * 10 :][:10])
    return Corpus("web")


def reopened(corpus, path="saved.corpus", **options):
    corpus.save(path)
    return Corpus(path, **options)


def state(corpus):
    return DataLoader(Sequences(corpus, 4, shuffle="cuts"), 2, shuffle=True).state_dict()


def test_its_folder_may_move(web):
    web.save("web/all.corpus")
    os.rename("web", "moved")
    assert as_lists(Corpus("moved/all.corpus")) == as_lists(Corpus("moved")) == DOCUMENTS


def test_files_outside_its_folder_stay_where_they_are(web):
    web.save("we/all.corpus")  # whose folder's name is the start of theirs
    shutil.move("we", "web/deeper")
    assert as_lists(Corpus("web/deeper/all.corpus")) == DOCUMENTS


def test_it_names_a_buckets_files_and_no_option(store, web):
    bucket, options = store.bucket("web"), {"storage_options": store.storage_options}
    corpus = reopened(Corpus(bucket.url(), **options), **options)
    assert (as_lists(corpus), state(corpus)) == (DOCUMENTS, state(web))
    text = Path("saved.corpus").read_text()
    assert bucket.url("0.bin") in text
    assert [value for value in store.storage_options.values() if value in text] == []
    with pytest.raises(ValueError, match="mmap=True cannot map s3://"):
        Corpus("saved.corpus", mmap=True, **options)


@pytest.mark.parametrize("name", ["web.json", "manifest"])
def test_it_is_known_by_its_content_under_any_name(store, web, name):
    assert as_lists(reopened(web, f"web/{name}")) == DOCUMENTS
    url = store.bucket("web").url(name)
    assert as_lists(Corpus(url, storage_options=store.storage_options)) == DOCUMENTS


@pytest.mark.parametrize("indexed", [True, False])
def test_a_split_is_saved_as_that_split(web, indexed):
    files = [corpora.npy(Path(f"{at}"), DOCUMENTS[at * 10 :][:10]) for at in range(3)]
    for split in (web if indexed else Corpus(files)).split("2,5,3"):
        again = reopened(split)
        assert (as_lists(again), state(again)) == (as_lists(split), state(split))
        assert as_lists(again.split("1,2")[1]) == as_lists(split.split("1,2")[1])


def test_an_empty_split_is_saved_too(web):
    assert [len(reopened(split)) for split in web.split("0,1,0")] == [0, 30, 0]


def positions(corpus):
    data = Sequences(corpus, 6, shuffle=False, isolate_documents="positions")
    return data[0]["position_ids"].tolist()


def test_markers_are_kept_unless_others_are_given():
    path = corpora.npy(Path("line"), [[1, 2, 3, 4, 5, 6, 7]])
    assert positions(reopened(Corpus(path, bos=3))) == [0, 1, 0, 1, 2, 3]
    assert positions(reopened(Corpus(path, eos=3))) == [0, 1, 2, 0, 1, 2]
    assert positions(Corpus("saved.corpus", bos=5)) == [0, 1, 2, 3, 0, 1]


def test_a_list_joins_manifests_and_files_in_its_order(web):
    Corpus("web/0").save("first.corpus")
    Corpus("web/2").save("last.corpus")
    joined = Corpus(["first.corpus", "web/1", "last.corpus"])
    assert (as_lists(joined), state(joined)) == (DOCUMENTS, state(web))
    assert as_lists(reopened(joined)) == DOCUMENTS
    assert as_lists(Corpus(["last.corpus", "first.corpus"])) == DOCUMENTS[20:] + DOCUMENTS[:10]


def test_a_list_refuses_what_cannot_be_joined(web):
    web.save("all.corpus")
    Corpus("web/0").split("1,1")[0].save("half.corpus")
    for eos in (1, 2):
        Corpus(corpora.npy(Path(f"{eos}"), [[1, 2, 3, 4]]), eos=eos).save(f"{eos}.corpus")
    for paths, cause in (
        (["all.corpus", "web/1"], r"1\.bin is named twice"),
        (["all.corpus", "all.corpus"], "is named twice"),
        (["half.corpus", "web/1"], "manifest of a split"),
        (["all.corpus", "1.npy"], "cannot be one corpus"),
        (["1.corpus", "2.corpus"], "differ in their eos and bos"),
    ):
        with pytest.raises(ValueError, match=cause):
            Corpus(paths)
    assert positions(Corpus(["1.corpus", "2.corpus"], eos=4)) == [0, 1, 2, 3, 0, 1]


def test_a_stated_type_and_format_are_checked(web):
    assert len(reopened(web, dtype="int32", format="megatron")) == 30
    with pytest.raises(ValueError, match="is for int32 tokens, but dtype is uint16"):
        Corpus("saved.corpus", dtype="uint16")
    with pytest.raises(ValueError, match="lists megatron files"):
        Corpus("saved.corpus", format="npy")


ODD = ["a b", "100%", "a%20b", "a+b", "a#b", "a?b", "é語", 'a"b', "a\\b", "[a]*", "a..b", "s3:a"]


def oddly_named(names):
    Path("odd").mkdir()
    files = [corpora.megatron(Path("odd", name), [[at]]) for at, name in enumerate(names)]
    Corpus(files).save("odd/all.corpus")
    return [[at] for at in range(len(names))]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid some of the names")
@pytest.mark.parametrize("mmap", [None, False])
def test_any_name_of_a_file_is_kept(mmap):
    expected = oddly_named([*ODD, "a\nb", os.fsdecode(b"latin-\xe9"), "..a", " "])
    assert Path("odd/all.corpus").read_bytes().isascii()
    assert as_lists(Corpus("odd/all.corpus", mmap=mmap)) == expected


def test_odd_names_survive_an_upload(store):
    expected, bucket = oddly_named([name for name in ODD if "\\" not in name]), store.bucket()
    bucket.upload("odd", under="a b/")
    bucket.make_public()
    from_s3 = Corpus(bucket.url("a b/all.corpus"), storage_options=store.storage_options)
    assert as_lists(from_s3) == as_lists(Corpus(bucket.http_url("a%20b/all.corpus"))) == expected


def all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "path", ["web/0.bin", "web/0.idx", "new.npy", "tokens", "link", "web", "new/", "", "s3://a/b"]
)
def test_save_overwrites_no_data(web, path):
    corpora.bare(Path("tokens"), DOCUMENTS)
    Path("link").symlink_to("web/0.bin")
    before = all_files()
    with pytest.raises(ValueError, match="path must be"):
        web.save(path)
    assert all_files() == before


@pytest.mark.parametrize("name", ["saved.corpus", "saved"])
def test_save_replaces_a_manifest_and_leaves_no_draft(web, name):
    before = set(all_files())
    web.save(name)
    assert len(reopened(web.split("1,2")[0], name)) == 10
    assert set(all_files()) == {*before, Path(name)}


def test_save_keeps_another_kind_of_file_that_ends_in_corpus(web):
    Path("text.corpus").write_text("The text from which the tokens were made.")
    with pytest.raises(ValueError, match="a new file or an earlier manifest"):
        web.save("text.corpus")


def test_a_column_in_memory_has_no_manifest():
    with pytest.raises(TypeError, match=r"use Corpus\.write"):
        Corpus.from_arrow(pa.array(DOCUMENTS)).save("saved.corpus")


def test_a_glob_of_bare_tokens_leaves_their_manifest_out(tmp_path):
    corpora.bare(tmp_path / "part", [range(500)])
    options = {"format": "flat", "dtype": "uint16"}
    Corpus(tmp_path / "*", **options).save(tmp_path / "web.corpus")
    assert Corpus(tmp_path / "*", **options).num_tokens == 500
