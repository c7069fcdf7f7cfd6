"""A folder or a glob is one whole family, or it is refused."""

import glob
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import corpora
from support.corpora import as_lists

from shardeck import Corpus
from shardeck._files import in_order


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(names, write=None):
    """Each file has one token: its place in the list. With no writer, the token is bare."""
    for token, name in enumerate(names.split()):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        (write or corpora.bare)(Path(name), [[token]], "uint16")


def tokens(paths, **options):
    return [token for (token,) in as_lists(Corpus(paths, dtype="uint16", **options))]


def refused(paths, **options):
    """The message, with its paths made relative."""
    with pytest.raises(ValueError, match=r"\.") as caught:
        Corpus(paths, **{"dtype": "uint16"} | options)
    return str(caught.value).replace(os.path.join(os.getcwd(), ""), "")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("write", "name"),
    [
        (corpora.datatrove, "{:05}_unshuffled"),
        (corpora.datatrove, "web_00007_{:05}_doc_shuffled"),
        (corpora.datatrove, "{:05}_00000_chunk_shuffled"),
        (corpora.datatrove, "{:03}_fineweb-10BT"),
        (corpora.megatron, "web_{}_text_document"),
        (corpora.megatron, "CC-MAIN-2013-20_{:05}_tokens"),
        (corpora.llmc, "fineweb_train_{:06}"),
        (corpora.npy, "edufineweb_train_{:06}"),
        (corpora.npy, "train-{:05}-of-00012"),
        (None, "part-{:02}-00000.npy"),
        (None, "document-{:05}-of-00011.bin"),
        (None, "data_{}_of_12.bin"),
    ],
)
def test_numbered_shards_are_quiet(write, name, first):
    names = [name.format(number) for number in range(first, first + 12)]
    make(" ".join(sorted(names, key=lambda name: f"{name}.")), write)
    for other in ("README.md", "index.json", "part-00-00000.csv.gz", "tokenizer.model"):
        Path(other).touch()
    assert tokens(".") == tokens("*") == list(range(12))


@pytest.mark.parametrize(
    "names",
    [
        "part-0-00000 part-0-00001 part-1-00000 part-2-00000 part-2-00001 part-2-00002",
        "worker0-0 worker0-2 worker1-1 worker1-3",
        "2019 2021 2022",
        "CC-MAIN-2013-20 CC-MAIN-2013-48 CC-MAIN-2014-10",
        "from-0 from-1000 from-2000",
        "shard-0-81234 shard-1-81236 shard-2-81237",
        "00098 00099",
        "2024-01-01 2024-01-02 2024-01-05 2024-03-01",
        "web_2023_01_000 web_2023_01_001 web_2023_03_000 web_2024_01_000",
        "2024-05-01T00 2024-05-01T06 2024-05-02T01",
        "20240101 20240102 20240105",
        "arXiv_0001_001 arXiv_0012_001 arXiv_0101_001 arXiv_9912_001",
        "shard_09 shard_0a shard_f0 shard_ff",
        "CC-MAIN-2023-06_00000 CC-MAIN-2023-06_00001 CC-MAIN-2023-14_00000",
        "CC-MAIN-20240220211055-20240221001055-00000 CC-MAIN-20240220211055-20240221001055-00001",
        "shard-1a2b3c4 shard-9f00e1d shard-abcdefa",
        "0CC175B9C0F1B6A8 92EB5FFEE6AE2FEC",
        "0cc175b9c0f1b6a8 92eb5ffee6ae2fec",
        "2a1f0c9e-77b1-4c0e-9d55-0a8e6f3b12cd f81d4fae-7dec-11d0-a765-00a0c91e6bf6",
    ],
)
def test_other_numberings_are_quiet(names):
    make(names, corpora.npy)
    assert tokens(".") == list(range(len(names.split())))


@pytest.mark.parametrize(
    ("names", "globs"),
    [
        ("code.bin web.bin", "code.bin web.bin"),
        ("input_ids.npy label_mask.npy offsets.npy", "input_ids.npy label_mask.npy offsets.npy"),
        ("web_0_text.bin web_1_text.bin web_text.bin", "web_*_text.bin web_text.bin"),
        ("fw_en_001.bin fw_en_002.bin fw_fr_000.bin", "fw_en_*.bin fw_fr_000.bin"),
        ("p0.npy p0_mask.npy p1.npy p1_mask.npy", "p*[0-9].npy p*_mask.npy"),
        ("0-of-1.bin 0-of-2.bin 1-of-2.bin", "0-of-1.bin *-of-2.bin"),
        ("en/0.bin en/1.bin fr/0.bin", "en/*.bin fr/0.bin"),
    ],
)
def test_several_families_get_a_glob_each(names, globs):
    make(names)
    everything = list(range(len(names.split())))
    message = refused("*/*" if "/" in names else ".")
    assert re.search(r"Open one of (.*)\. If", message)[1] == ", ".join(globs.split())
    assert sorted(token for pattern in globs.split() for token in tokens(pattern)) == everything
    assert tokens(names.split()) == everything


def test_megatrons_partitions_beside_their_merge():
    make("web_0_text_document web_1_text_document web_text_document", corpora.megatron)
    for paths in (".", "web*", ["*.idx"]):
        assert "web_*_text_document.bin, web_text_document.bin" in refused(paths)
    assert tokens("web_*_text_document.bin") == [0, 1]


def test_one_name_with_two_formats_or_types():
    corpora.llmc(Path("0"), [[0]])
    corpora.bare(Path("1.bin"), [[1]])
    assert "0.bin (llm.c, uint16), 1.bin (flat, uint16)" in refused(".")
    corpora.llmc(Path("1"), [[1]], "uint32")
    assert "0.bin (llm.c, uint16), 1.bin (llm.c, uint32)" in refused(".", dtype=None)
    assert as_lists(Corpus(["0.bin", "1.bin"])) == [[0], [1]]


@pytest.mark.parametrize(
    ("names", "lacks"),
    [
        ("pile-00000-of-00003 pile-00001-of-00003 pile-00003-of-00003", "pile-00002-of-00003.npy"),
        ("00000-of-00003 00001-of-00003", "00002-of-00003.npy"),
        ("00001-of-00003 00002-of-00003", "00003-of-00003.npy"),
        ("00002-of-00003 00003-of-00003", "00001-of-00003.npy"),
        ("0-of-1000000000000", "1-of-1000000000000.npy and 999,999,999,998 more"),
        ("web_0 web_2", "web_1.npy"),
        ("000041 000042 000045", "000043.npy and 1 more"),
        ("part-0-000 part-0-001 part-2-000", "part-1-*.npy"),
        ("part-0-000 part-0-001 part-1-001", "part-1-000.npy"),
    ],
)
def test_a_gap_is_named(names, lacks):
    make(names, corpora.npy)
    for paths in (".", "*.npy"):
        assert re.search(r"it lacks (.*)\. Restore", refused(paths))[1] == lacks
    assert tokens(sorted(glob.glob("*"))) == list(range(len(names.split())))


def test_each_dump_has_its_own_total():
    dumps = {"CC-MAIN-2024-10": 2, "CC-MAIN-2024-18": 3}
    make(" ".join(f"{dump}/train-{at}-of-{n}.bin" for dump, n in dumps.items() for at in range(n)))
    assert tokens("*/*") == list(range(5))
    os.remove("CC-MAIN-2024-18/train-1-of-3.bin")
    assert "it lacks CC-MAIN-2024-18/train-1-of-3.bin" in refused("*/*")


def test_a_glob_may_pass_over_files():
    make("0-of-4.bin 1-of-4.bin 2-of-4.bin 3-of-4.bin")
    assert tokens("[02]*") == [0, 2]


@pytest.mark.parametrize("name", ["B.NPY", "c.npy.gz", "e.npy.part", "f.npy.00", "a.npy.aria2"])
def test_a_file_that_is_nearly_taken(name):
    make(f"a.npy {name}")
    for paths in (".", "*", "*.npy"):
        assert f"misnamed: {name}. " in refused(paths)
    assert tokens("a.npy") == [0]


def test_what_is_no_loss_is_left_out_quietly():
    make("a.npy a.npy.gz a.npy.md5 val.npy.part b.bin.gz")
    assert tokens("a*") == tokens("[a]*.npy") == [0]
    os.remove("val.npy.part")
    assert tokens("*.npy") == [0]


@pytest.mark.parametrize(("lost", "left"), [("bin", "idx"), ("idx", "bin")])
def test_a_glob_that_misses_half_a_pair(lost, left):
    make("0 1", corpora.megatron)
    os.remove(f"1.{lost}")
    assert f"index are missing: 1.{left}" in refused(f"*.{lost}")


@pytest.mark.parametrize(
    "cache",
    [
        "c_train_0_indexmap_100ns_2048sl_1234s_doc_idx.npy",
        "c_valid_indexmap_3ep_512msl_0.10ssp_1234s.npy",
        "0cc175b9c0f1b6a831c399e269772661_sample_idx.npy",
        "c.jsonl.idx.npy",
        "c.jsonl.idx.info",
    ],
)
def test_old_caches_beside_a_prefix_are_not_tokens(cache):
    make("c", corpora.megatron)
    with open(cache, "wb") as file:
        np.save(file, np.ones((2, 2), "uint16"))
    assert tokens(".") == tokens("*") == [0]


def test_pythias_pile():
    make("document-00000-of-00001.bin document-00001-of-00001.bin")
    corpora.megatron_index(Path("document"), [1, 1], "uint16")
    with pytest.raises(FileNotFoundError, match=r"cut into pieces.*Join them"):
        tokens(".")
    assert tokens("*.bin") == [0, 1]


def test_a_shard_of_which_only_metadata_is_left_is_not_a_total():
    make("000_web", corpora.datatrove)
    Path("001_web.ds.metadata").touch()
    with pytest.raises(FileNotFoundError, match=r"001_web\.ds'"):
        tokens(".")


def test_dots_after_a_link_lead_where_the_system_goes():
    make("data/a disk/data/a", corpora.megatron)
    os.mkdir("disk/run")
    os.symlink("disk/run", "run")
    for path in ("run/../data/a", "run/../data/a.bin", "run/../data", "run/../data/*.idx"):
        assert tokens(path) == [1]
    assert as_lists(Corpus.write("run/../data/a", [[7]], "uint16")) == [[7]]
    assert (tokens("data/a"), tokens("disk/data/a")) == ([0], [7])


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_one_file_under_two_names(link):
    make("0.bin")
    link("0.bin", "1.bin")
    for paths in (".", ["0.bin", "1*"]):
        assert "read twice a lap: 1.bin is 0.bin" in refused(paths)
    assert tokens(["0.bin", "1.bin"]) == [0, 0]
    assert tokens("1.bin") == [0]


def test_one_folder_by_two_paths():
    make("v1/0.bin v1/1.bin")
    os.symlink("v1", "latest")
    assert "latest/1.bin is v1/1.bin" in refused(["v1", "latest"])
    with pytest.raises(ValueError, match=r"v1/1\.bin is named twice"):
        tokens(["v1/*", "*1/1*"])


def test_a_prefix_that_is_also_a_folder():
    make("web web/0", corpora.megatron)
    assert "Write web.idx for the prefix, or web/ for the" in refused("web")
    assert (tokens("web.idx"), tokens("web/")) == ([0], [1])


def test_a_folder_whose_name_looks_like_a_glob():
    make("v[2]/0.bin v[2]/1.bin")
    assert tokens("v[2]/*.bin") == tokens("v[2]/**/*.bin") == tokens("v[2]") == [0, 1]
    make("v2/0.bin")
    assert refused("v[2]/*.bin").endswith("write v[[]2]/*.bin")
    assert tokens("v[[]2]/*.bin") == [0, 1]


def test_a_folder_of_another_format_says_what_it_has():
    make("shard.00000.mds index.json")
    with pytest.raises(FileNotFoundError, match=r"only \.json, \.mds"):
        tokens(".")


def test_windows_sorts_nested_paths_as_linux_does():
    linux = ["1-2/0.bin", "1.5/0.bin", "1/0.bin", "10/0.bin", "1A/0.bin"]
    make(" ".join(linux))
    assert tokens(set(linux)) == [0, 1, 2, 3, 4]
    windows = [path.replace("/", "\\") for path in linux]
    assert in_order(reversed(windows), "\\") == windows != sorted(windows)


@pytest.mark.parametrize(
    ("names", "held"),
    [
        ("train.bin val.bin", "val.bin"),
        ("fineweb_train_000001.bin fineweb_val_000000.bin", "fineweb_val_000000.bin"),
        ("web_0.bin web_validation.bin", "web_validation.bin"),
        ("test/0.bin train/0.bin", "test/0.bin"),
        ("a/Train.bin a/dev1.bin", "a/dev1.bin"),
    ],
)
def test_a_held_out_file_is_refused_even_in_a_list(names, held):
    make(names)
    for paths in ("**/*.bin", names.split(), sorted(glob.glob("**/*.bin", recursive=True))):
        assert refused(paths).startswith(f"{held} may be held out from training")
    for at, name in enumerate(names.split()):
        Corpus(name, dtype="uint16").save(f"{at}.corpus")
    assert tokens(["0.corpus", "1.corpus"]) == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        "val_0.bin val_1.bin",
        "test.bin val.bin",
        "code_tests.bin dev_docs.bin web.bin",
        "interval.bin values.bin",
        "test_run/train.bin val/train.bin",
    ],
)
def test_other_uses_of_those_words_are_quiet(names):
    make(names)
    assert tokens(names.split()) == list(range(len(names.split())))


def test_shards_of_two_tokenizers():
    make("0 1 2", corpora.datatrove)
    for at, name in enumerate(["gpt2", "gpt2", "llama"]):
        Path(f"{at}.ds.metadata").write_text(f"{name}|2\n1\n1 T")
    assert "different tokenizers: 0.ds (gpt2), 2.ds (llama)" in refused(".")
    assert (tokens("[01].ds"), tokens(["0.ds", "2.ds"])) == ([0, 1], [0, 2])
