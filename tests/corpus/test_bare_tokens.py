"""Bare files are judged by their bytes."""

import bz2
import gzip
import io
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import corpora

from shardeck import Corpus

TEXT = Path(__file__).read_bytes()
PAGE = b"\n<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>\n\n"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 10\n"


def drawn(vocabulary, count, seed=0):
    """Tokens with about the frequencies of words: the low ones are common."""
    return (vocabulary ** np.random.default_rng(seed).random(count)).astype(np.int64) % vocabulary


def llmc_header(magic):
    return struct.pack("<256i", magic, 1, 64, *[0] * 253) + bytes(128)


def chunk(count, config=b""):
    offsets = 4 * (count + 2) + len(config) + 16 * np.arange(count + 1, dtype="<u4")
    return struct.pack("<I", count) + offsets.tobytes() + config + bytes(16 * count)


def archive():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("0.bin"))
    return file.getvalue()


def padded(content):
    return content + bytes(len(content) % 2)


def saved_by_torch(**options):
    torch.save(torch.arange(9), file := io.BytesIO(), **options)
    return padded(file.getvalue())


FOREIGN = {
    "a litgpt packed dataset": b"LITPKDS" + struct.pack("<QBQ", 1, 8, 64) + bytes(128),
    "a litdata chunk": chunk(3),
    "a litdata chunk or": chunk(1, b'{"format": "mds"} '),
    "a litdata chunk or a Mosaic MDS shard": chunk(1000, b'{"format": "mds"} '),
    "a safetensors file": struct.pack("<Q", 32) + b'{"input_ids":{"dtype":"U16"}}   ' + bytes(8),
    "an llm.c evaluation file": llmc_header(20240522),
    "an llm.c model": llmc_header(20240326),
    "an llm.c model or tokenizer": llmc_header(20240328),
    "a pickle": padded(pickle.dumps(list(range(99)), 4)),
    "a zip archive or a torch checkpoint": saved_by_torch(),
    "a pickle. Read it": saved_by_torch(_use_new_zipfile_serialization=False),
    "a tar archive": archive(),
    "compressed with bzip2": padded(bz2.compress(TEXT)),
    "compressed with gzip": padded(gzip.compress(TEXT)),
    "text": b"404: Not Found",
    "text or JSON": ('{"text": "Grüße"}\n' * 200).encode(),
    "empty": b"",
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_is_refused_by_name(tmp_path, kind):
    corpora.bare(tmp_path / "0.bin", [[1, 2]])
    (tmp_path / "1.bin").write_bytes(FOREIGN[kind])
    for paths, dtype in ((tmp_path, "uint16"), (tmp_path / "1.bin", None)):
        with pytest.raises(ValueError, match=rf"1\.bin is not a token file: it is {kind}"):
            Corpus(paths, dtype=dtype)
    with pytest.raises(ValueError, match=rf"1\.bin is not a token file: it is {kind}.*name it"):
        Corpus(tmp_path / "*", format="flat", dtype="uint16")
    assert Corpus(tmp_path / "1.bin", format="flat", dtype="uint16")[0].tobytes() == FOREIGN[kind]


@pytest.mark.parametrize("format", [None, "flat", "npy"])
@pytest.mark.parametrize(
    ("content", "kind"),
    [(PAGE, "web page"), (b'<?xml version="1.0"?><Error/>\n', "web page"), (POINTER, "Git LFS")],
)
def test_a_failed_download_is_refused_in_any_format(tmp_path, content, kind, format):
    (tmp_path / "0.npy").write_bytes(content)
    with pytest.raises(ValueError, match=rf"0\.npy .* is a {kind}"):
        Corpus(tmp_path, format=format, dtype="uint16")


def test_tokens_that_begin_nearly_as_a_chunk_does(tmp_path):
    path = corpora.bare(tmp_path / "c.bin", [[1, 13, 24, 7, 8, 2]], "uint32")
    assert Corpus(path, dtype="uint32")[0].tolist() == [1, 13, 24, 7, 8, 2]


def test_a_web_page_may_be_a_corpus_of_bytes(tmp_path):
    (tmp_path / "0.bin").write_bytes(PAGE)
    with pytest.raises(ValueError, match=r'a web page.*format="flat"'):
        Corpus(tmp_path, dtype="uint8")
    assert Corpus(tmp_path / "0.bin", format="flat", dtype="uint8")[0].tobytes() == PAGE


@pytest.mark.parametrize("count", [64, 100_000])
@pytest.mark.parametrize(
    ("vocabulary", "written", "opened", "advised"),
    [
        (50_257, "uint32", "uint16", "uint32"),
        (262_144, "uint32", "uint16", "uint32"),
        (256, "int32", "uint16", "uint32"),
        (50_257, "int64", "uint16", "int64"),
        (128_256, "int64", "int32", "int64"),
        (256, "uint16", "uint8", "uint16"),
        (50_257, "uint16", "uint32", "uint16"),
        (256, "uint16", "int32", "uint16"),
        (128_256, "uint32", "int64", "uint32"),
    ],
)
def test_a_wrong_type(tmp_path, vocabulary, written, opened, advised, count):
    tokens = drawn(vocabulary, count).astype(written)
    tokens.tofile(tmp_path / "c.bin")
    message = rf"c\.bin does not look like tokens of dtype {opened}.* Try '{advised}'"
    with pytest.raises(ValueError, match=f'{message}.*format="flat"'):
        Corpus(tmp_path / "c.bin", dtype=opened)
    assert Corpus(tmp_path, format="flat", dtype=opened)[0].tobytes() == tokens.tobytes()


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_a_mask_alone(tmp_path, dtype):
    (np.arange(4000) % 100 > 30).tofile(tmp_path / "labels_mask_part_0000.npy")
    with pytest.raises(ValueError, match="every byte is 0 or 1, as in a mask"):
        Corpus(tmp_path, dtype=dtype)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "uint32", "int64"])
def test_real_tokens_are_quiet(tmp_path, dtype):
    random, top = np.random.default_rng(0), np.iinfo(dtype).max
    streams = [np.frombuffer(TEXT, np.uint8), np.zeros(999, int), np.arange(min(top, 70_000))]
    for vocabulary in (v for v in (2, 4, 65, 256, 258, 32_000, 65_536, 262_144) if v <= top + 1):
        for seed, count in enumerate([*range(1, 70), 1000, 20_000]):
            streams += [drawn(vocabulary, count, seed), random.integers(vocabulary, size=count)]
        for pad in (0, 1, vocabulary - 1, -100 if "u" not in dtype else 0):
            for longest in (8, 128):
                rows = drawn(vocabulary, 128 * 99).reshape(99, 128)
                rows[np.arange(128) >= random.integers(2, longest, size=(99, 1))] = pad
                streams.append(rows.ravel())
    for number, tokens in enumerate(streams):
        tokens.astype(dtype).tofile(path := tmp_path / f"{number}.bin")
        assert Corpus(path, dtype=dtype).num_tokens == tokens.size


@pytest.mark.parametrize("marker", ["eos", "bos"])
@pytest.mark.parametrize("write", [corpora.llmc, corpora.megatron])
def test_a_marker_at_both_ends_of_each_document(tmp_path, write, marker):
    documents = [[9, *range(1, length), 9] for length in range(2, 8)]
    with pytest.raises(ValueError, match=f"document of one token .* Leave out {marker}"):
        Corpus(path := write(tmp_path / "a", documents), **{marker: 9})
    assert Corpus(path).num_tokens == 33
    for name, cut in (("b", slice(1, None)), ("c", slice(-1))):
        once = [document[cut] for document in documents]
        assert Corpus(write(tmp_path / name, once), **{marker: 9}).num_tokens == 27
