"""What lies beside bare tokens, and says that they would be read wrongly."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from support.command import ask, refusal

from shardeck import Corpus, Sequences


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dolma(name, tokens, ends):
    np.array(tokens, "uint16").tofile(f"{name}.npy")
    rows = (f"{start},{stop},id{start},a.json.gz,1\r\n" for start, stop in zip([0, *ends], ends))  # noqa: B905
    Path(f"{name}.csv.gz").write_bytes(gzip.compress("".join(rows).encode()))


@pytest.mark.parametrize("written", [0, 3000])
@pytest.mark.parametrize("format", [None, "flat"])
def test_a_part_that_was_allocated_and_not_finished(written, format):
    tokens = np.arange(1, 4097)
    dolma("part-0-00000", tokens, [4096])
    dolma("part-1-00000", tokens * (tokens <= written), [])
    with pytest.raises(ValueError, match=r"part-1-00000\.npy ends in nothing but zeros"):
        Corpus("*.npy", format=format, dtype="uint16")
    assert Corpus("part-0-*.npy", format=format, dtype="uint16").num_tokens == 4096
    assert Corpus("part-1-00000.npy", format="flat", dtype="uint16").num_tokens == 4096


def test_one_blank_file_among_many_is_found_but_padding_is_not():
    for at in range(200):
        (np.arange(2048, dtype="uint16") * (np.arange(2048) < 9 * (at != 1))).tofile(f"{at:03}.bin")
    with pytest.raises(ValueError, match=r"^\S*001\.bin ends in nothing but zeros"):
        Corpus(".", dtype="uint16")


@pytest.mark.parametrize(
    ("tokens", "how"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 9], "the one from token 0 to 4 does not end with it"),
        ([1, 9, 3, 9, 5, 9, 7, 9], "most of them also have it inside"),
    ],
)
def test_a_list_of_documents_that_eos_does_not_mark(tokens, how):
    dolma("chats", tokens, [4, 8])
    for paths in (".", "chats.npy"):
        with pytest.raises(ValueError, match=rf"eos=9 does not mark .*chats\.csv\.gz lists: {how}"):
            Corpus(paths, dtype="uint16", eos=9)
    assert Corpus(["chats.npy"], dtype="uint16", eos=9).num_tokens == 8


def test_the_check_reads_all_of_a_list():
    lengths = np.random.default_rng(0).integers(2, 9, 20_000)
    tokens = np.ones(lengths.sum(), int)
    tokens[lengths.cumsum() - 1] = 9
    flags = "--dtype uint16 --eos 9 --check"
    dolma("chats", tokens, lengths.cumsum())
    assert ask(f"corpus . {flags}")["check"] == "passed"
    dolma("chats", tokens[:-9], lengths.cumsum())
    assert f"lists at least {len(tokens):,}" in refusal(f"corpus . {flags}")
    dolma("chats", [*tokens[:-1], 1], lengths.cumsum())
    assert f"to {len(tokens):,} does not end with it" in refusal(f"corpus . {flags}")


@pytest.mark.parametrize("text", [None, b"", b"start,end\n", b"1,5000\n2,17\n", b"\xff\0"])
def test_a_list_that_agrees_or_says_nothing(text):
    dolma("web", [1, 9, 3, 9, 5, 6, 7, 9, 1, 2, 3, 9], [4, 8, 12])
    if text is not None:
        Path("web.csv.gz").write_bytes(gzip.compress(text) if text.isascii() else text)
    data = Sequences(Corpus(".", dtype="uint16", eos=9), 8, shuffle=False)
    assert data[0]["position_ids"].tolist() == [0, 1, 0, 1, 0, 1, 2, 3]


@pytest.mark.parametrize("save", [np.save, lambda path, values: values.tofile(path)])
def test_a_mask_that_was_not_named(save):
    for at in range(2):
        save(f"input_ids_{at}.npy", np.arange(1, 7 + at, dtype="uint32"))
        save(f"labels_mask_{at}.npy", np.arange(6 + at) > 2)
    for paths in ("input_ids_0.npy", "input_ids_*"):
        with pytest.raises(ValueError, match=r"labels_mask_0\.npy seems to be the loss mask of"):
            Corpus(paths, dtype="uint32")
    assert "seems to be the loss mask" in refusal("corpus input_ids_1.npy --dtype uint32 --check")
    flags = "--dtype uint32 --loss-masks 'labels_mask_*' --check"
    assert ask(f"corpus 'input_ids_*' {flags}")["percent_targets"] == 53.85
    assert Corpus(["input_ids_0.npy"], dtype="uint32").num_tokens == 6


def test_masks_of_other_files_or_of_attention_are_passed_over():
    np.save("ids_0.npy", np.arange(6))
    for name, length in (("mask_1", 6), ("mask_0", 7), ("attention_mask_0", 6)):
        np.save(name, np.ones(length, bool))
    assert Corpus("ids_0.npy").num_tokens == 6
