"""Bad files and bad arguments get an error that names the culprit and the cause."""

import gzip
import os
import random
import re
import struct

import numpy as np
import pyarrow as pa
import pytest
from support import corpora
from support.corpora import numbered

from shardeck import Corpus, Sequences
from shardeck._sources import source_of

DOCUMENTS = numbered([3, 4, 5, 6])
WRITERS = {
    "c.idx": corpora.megatron,
    "c.ds": corpora.datatrove,
    "c.bin": corpora.llmc,
    "c.npy": corpora.npy,
}
# More documents than opening checks.
MANY = 140_000
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:".ljust(128, b"0")


def cut(size):
    return lambda path: os.truncate(path, size if size >= 0 else path.stat().st_size + size)


def put(at, layout, value):
    def change(path):
        with open(path, "r+b") as file:
            file.seek(at)
            file.write(struct.pack(layout, value))

    return change


def replace(content):
    return lambda path: path.write_bytes(content)


@pytest.mark.parametrize(
    ("opened", "damaged", "damage", "cause"),
    [
        ("c.idx", "c.bin", os.remove, "token file is missing"),
        ("c.idx", "c.bin", cut(-4), "truncated or does not match .*c.idx: it has 68 bytes"),
        ("c.idx", "c.bin", replace(bytes(76)), "too long or does not match"),
        ("c.idx", "c.idx", cut(0), "truncated"),
        ("c.idx", "c.idx", cut(20), "truncated"),
        ("c.idx", "c.idx", cut(-8), "truncated.* are expected$"),
        ("c.idx", "c.idx", replace(b"TNTIDX\0\0" + bytes(99)), "not a Megatron index.*'lazy'"),
        ("c.idx", "c.idx", put(9, "<Q", 2), "version 2"),
        ("c.idx", "c.idx", put(17, "<B", 6), "floats"),
        ("c.idx", "c.idx", replace(POINTER), "It is a Git LFS pointer"),
        ("c.idx", "c.bin", replace(POINTER), "It is a Git LFS pointer"),
        ("c.ds", "c.ds", replace(b"<html>404</html>"), "It is a web page"),
        ("c.ds", "c.ds.index", replace(POINTER), "It is a Git LFS pointer"),
        ("c.idx", "c.idx", put(17, "<B", 9), "unknown dtype code 9"),
        ("c.idx", "c.idx", put(18, "<Q", 2**64 - 1), "truncated"),
        ("c.idx", "c.idx", put(38, "<i", 5), "length and the offsets of document 1 disagree"),
        ("c.idx", "c.idx", put(50, "<q", 4), "first or last offset"),
        ("c.idx", "c.idx", put(66, "<q", 4), "go backwards at document 1"),
        ("c.idx", "c.idx", put(66, "<q", 29), "document 2 .* misaligned"),
        ("c.idx", "c.idx", put(66, "<q", -4), "document 2 .* out of range"),
        ("c.idx", "c.idx", put(98, "<q", 0), "go backwards at document 1"),
        ("c.idx", "c.idx", put(114, "<q", 3), "do not cover its tokens"),
        ("c.ds", "c.ds.index", os.remove, "datatrove index is missing"),
        ("c.ds", "c.ds.index", cut(-3), "truncated"),
        ("c.ds", "c.ds.index", cut(-8), "does not match"),
        ("c.ds", "c.ds.index", put(8, "<Q", 1), "go backwards at document 1"),
        ("c.ds", "c.ds", cut(-4), "truncated"),
        ("c.ds", "c.ds.loss", replace(bytes(17)), "truncated"),
        ("c.bin", "c.bin", cut(100), "truncated"),
        ("c.bin", "c.bin", cut(-2), "truncated.* are expected$"),
        ("c.bin", "c.bin", put(4, "<i", 3), "unknown version 3"),
        ("c.bin", "c.bin", replace(bytes(8)), "no header, nor an index .*c.idx.*pass dtype"),
        ("c.bin", "c.bin", replace(gzip.compress(b"x")), "compressed with gzip"),
        ("c.bin", "c.bin", replace(b"version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        ("c.bin", "c.bin", lambda path: (os.remove(path), os.mkfifo(path)), "not a regular file"),
        ("c.bin", "c.bin.loss", replace(bytes(17)), "a loss mask has a byte for each of its"),
        ("c.npy", "c.npy", cut(-4), "truncated"),
        ("c.npy", "c.npy", cut(30), "damaged npy header"),
        ("c.npy", "c.npy", replace(bytes(8)), "no header, so .* pass dtype"),
        ("c.npy", "c.npy", lambda path: np.save(path, np.ones((2, 2, 2), int)), "one dimension"),
        ("c.npy", "c.npy", lambda path: np.save(path, np.ones((2, 1), int)), "two or more"),
        ("c.npy", "c.npy", lambda path: np.save(path, np.ones((2, 3), int).T), "Fortran order"),
        ("c.npy", "c.npy", lambda path: np.save(path, np.ones(2, bool)), "bool.*leave it out"),
        ("c.npy", "c.npy", lambda path: np.save(path, np.ones(2)), "has float64"),
        ("c.npy", "c.npy", lambda path: np.save(path, np.ones(2, ">i4")), "little-endian"),
    ],
)
def test_a_damaged_file(tmp_path, opened, damaged, damage, cause):
    path = WRITERS[opened](tmp_path / "c", DOCUMENTS)
    damage(tmp_path / damaged)
    for paths in (path, tmp_path):
        with pytest.raises((ValueError, FileNotFoundError), match=cause) as raised:
            Corpus(paths)
        assert str(tmp_path / damaged) in str(raised.value)


@pytest.mark.parametrize("code", [6, 7])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_megatrons_floats_are_not_deepspeeds_integers(tmp_path, code, dtype):
    with pytest.raises(ValueError, match=r"c\.idx is for floats"):
        Corpus(corpora.megatron_with_code(tmp_path / "c", DOCUMENTS, dtype, code))


@pytest.mark.parametrize(("code", "dtype"), [(8, "uint16"), (9, "uint32")])
def test_fairseqs_index(tmp_path, code, dtype):
    index = corpora.megatron_with_code(tmp_path / "c", DOCUMENTS, dtype, code)
    megatrons = index.read_bytes()
    index.write_bytes(megatrons[:26] + megatrons[34 : 34 + 12 * len(DOCUMENTS)])
    with pytest.raises(ValueError, match=f'fairseq\'s index.*format="flat", dtype="{dtype}"'):
        Corpus(index)
    assert Corpus(tmp_path / "c.bin", format="flat", dtype=dtype)[0].tolist() == list(range(18))


@pytest.mark.parametrize("count", [3, 5])
def test_offsets_that_wrapped_at_32_bits(tmp_path, count):
    index = corpora.megatron_index(tmp_path / "c", [2**29] * count, "uint16")
    for at, offset in enumerate((np.arange(count) * 2**30).astype(np.int32).tolist()):
        put(34 + 4 * count + 8 * at, "<q", offset)(index)
    (tmp_path / "c.bin").touch()
    cut(count * 2**30)(tmp_path / "c.bin")
    with pytest.raises(ValueError, match=r"c\.idx has offsets that wrapped around at 32 bits"):
        Corpus(index)


def test_a_ds_that_was_written_without_an_index(tmp_path):
    path = corpora.bare(tmp_path / "c.ds", DOCUMENTS, "uint32")
    (tmp_path / "c.ds.metadata").write_text("some/tokenizer|4\n18\n18.0 T")
    with pytest.raises(FileNotFoundError, match='pass format="flat" and dtype="uint32"'):
        Corpus(path)
    assert Corpus(tmp_path, format="flat", dtype="uint32")[0].tolist() == list(range(18))


def test_metadata_tells_half_a_uint32_file_from_a_uint16_one(tmp_path):
    path = corpora.datatrove(tmp_path / "c", DOCUMENTS, "uint32")
    (tmp_path / "c.ds.metadata").write_text("some/tokenizer|4\n18\n18.0 T")
    cut(36)(path)
    with pytest.raises(ValueError, match=r"c\.ds is truncated"):
        Corpus(path)


@pytest.mark.parametrize("wrong", [5, 3 * MANY - 5, 2**63])
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_large_index_is_checked_as_it_is_read(tmp_path, wrong, shuffle):
    ends = np.arange(1, MANY + 1, dtype=np.uint64) * 3
    ends[100_000] = wrong
    ends.tofile(tmp_path / "c.ds.index")
    np.arange(3 * MANY, dtype=np.uint32).tofile(tmp_path / "c.ds")
    corpus = Corpus(tmp_path)
    data, errors = Sequences(corpus, 1000, shuffle=shuffle), []
    for index in range(len(data)):
        try:
            spans = data.spans(index)
        except ValueError as error:
            errors.append(str(error))
        else:
            assert all(stop <= 3 for _, _, stop in spans)
    assert errors
    assert all(re.search(r"c\.ds\.index is damaged: .* 10000[01]", error) for error in errors)
    for document in (100_000, 100_001):
        with pytest.raises(ValueError, match=r"c\.ds\.index is damaged"):
            corpus[document]


def test_paths_that_lead_nowhere(tmp_path):
    corpora.bare(tmp_path / "c.bin", DOCUMENTS)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "empty").mkdir()
    for name, cause in {
        "absent": "no such file, folder or Megatron prefix",
        "*.ds": "this glob matches no file:",
        "*.txt": "matches no file that ends in",
        "empty": "this folder has no",
        "c": "the Megatron index is missing",
    }.items():
        with pytest.raises(FileNotFoundError, match=f"{cause}.*{re.escape(str(tmp_path / name))}"):
            Corpus([tmp_path / "c.bin", tmp_path / name], dtype="uint16")
    with pytest.raises(ValueError, match=r"notes\.txt is not a token file"):
        Corpus(tmp_path / "notes.txt", dtype="uint16")


def test_files_that_cannot_be_joined(tmp_path):
    signed, unsigned = (corpora.npy(tmp_path / name, [[1]], name) for name in ("int32", "uint64"))
    with pytest.raises(ValueError, match=r"no integer type .*uint64\.npy.*int32\.npy"):
        Corpus([signed, unsigned])
    with pytest.raises(ValueError, match=r"c\.idx is a document index, but .*int32\.npy has none"):
        Corpus([signed, corpora.megatron(tmp_path / "c", DOCUMENTS)])
    np.save(tmp_path / "rows", np.ones((2, 2), int))
    with pytest.raises(ValueError, match=r"rows\.npy has rows .*, but .*int32\.npy has none"):
        Corpus([signed, tmp_path / "rows.npy"])
    with pytest.raises(ValueError, match=r"int32\.npy is named twice"):
        Corpus([signed, tmp_path])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: Corpus(7), TypeError, "paths must be a path or a list of paths, got 7"),
        (lambda _: Corpus([]), ValueError, "paths must not be empty"),
        (lambda p: Corpus(p, format="csv"), ValueError, "format must be one of .* 'csv'"),
        (lambda p: Corpus(p, format="llm.c"), ValueError, r"c\.bin has no llm.c header"),
        (lambda p: Corpus(p, dtype="float32"), TypeError, "dtype must be .* 'float32'"),
        (lambda p: Corpus(p, dtype="uint16"), ValueError, "for int32 tokens, but dtype is uint16"),
        (lambda p: Corpus(p, format="flat", dtype="u16"), TypeError, "dtype must be"),
        (lambda p: Corpus(p, eos=2**31), ValueError, "eos must be between 0 and 2147483647"),
        (lambda p: Corpus(p, bos="<s>"), TypeError, "bos must be an integer"),
        (lambda p: Corpus(p, eos=1, bos=1), ValueError, "both 1: pass neither"),
        (lambda p: Corpus(p, format="flat", dtype="int32", eos=1, bos=1), ValueError, "eos alone"),
        (lambda p: Corpus(p).split(0.9), ValueError, r"write split\(\[0.9, 0.1\]\)"),
        (lambda p: Corpus(p).split(np.float32(0.8)), ValueError, r"split\(\[0.8, 0.2\]\)"),
        (lambda _: Corpus("hf://datasets/a/*.bin"), FileNotFoundError, "download the files"),
        (lambda p: Corpus(p)[4], IndexError, "document 4 is out of range"),
        (lambda p: Corpus(p).split("99;1"), ValueError, "shares must be like"),
        (lambda p: Corpus(p).split("1,-1"), ValueError, "not negative"),
        (lambda p: Corpus(p).split("1,nan"), ValueError, "finite"),
        (lambda p: Corpus(p).split([]), ValueError, "not all 0"),
        (lambda p: Corpus.write(p, [], "int32"), ValueError, "prefix must be .* without .bin"),
        (lambda p: Corpus.write(p.parent / "d", [], "uint32"), ValueError, "one of Megatron's"),
        (lambda p: Corpus.write(p.parent / "d", [], None), TypeError, "dtype must be"),
        (lambda p: Corpus.write(p.parent / "d", 7, "int32"), TypeError, "must be iterable"),
        (lambda _: Corpus.from_arrow([[1]]), TypeError, "column must be an Arrow list column"),
        (lambda _: Corpus.from_arrow(pa.array(["a"])), TypeError, "lists of integers, got string"),
        (lambda _: Corpus.from_arrow(pa.array([[1], None])), ValueError, "null documents"),
        (lambda _: Corpus.from_arrow(pa.array([[1, None]])), ValueError, "null tokens"),
        (lambda _: Corpus.from_arrow(pa.table({"a": [[1]], "b": [[1]]})), ValueError, "one column"),
        (lambda p: Sequences(p, 4), TypeError, "corpus must be a shardeck.Corpus"),
        (lambda p: Sequences(Corpus(p), 0), ValueError, "seq_len must be between 1"),
        (lambda p: Sequences(Corpus(p), 18), ValueError, r"shorter than one .* 18 in .*c\.bin"),
        (lambda p: Sequences(Corpus(p), 4, style="hf"), ValueError, "style must be .* 'hf'"),
        (lambda p: Sequences(Corpus(p), 4, exclude=[4]), ValueError, "exclude has document 4"),
        (lambda p: Sequences(Corpus(p), 4, exclude=[-1]), ValueError, "exclude has document -1"),
        (lambda p: Sequences(Corpus(p), 4, exclude=[True]), ValueError, "exclude is a mask of 1"),
        (lambda p: Sequences(Corpus(p), 4, exclude=1), TypeError, "exclude must be a list"),
        (lambda p: Sequences(Corpus(p), 4)[4], IndexError, "index 4 is out of range for 4"),
        (lambda p: Sequences(Corpus(p), 4).spans(0, -1), ValueError, "lap must be between"),
    ],
)
def test_a_bad_argument(tmp_path, call, error, message):
    with pytest.raises(error, match=message):
        call(corpora.megatron(tmp_path / "c", DOCUMENTS))


def mutate(data, rng, reach):
    data, at = bytearray(data), rng.randrange(min(len(data), reach))
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            data[at:at] = rng.randbytes(rng.randrange(1, 9))
        case 3:
            data[at] = rng.choice(b"\0\xff(),'-0159<>|OUV[]{}")
        case 4:
            word = rng.choice([0, 1, 2**31, 2**63 - 1, 2**63, 2**64 - 1, rng.randrange(400)])
            data[at : at + 8] = struct.pack("<Q", word)
    return data


def read_everything(corpus, rng):
    for part in (corpus, *corpus.split("1,2")):
        if part.num_tokens > 9:
            data = Sequences(part, 9, seed=rng.randrange(9), shuffle=rng.random() < 0.8)
            tape = source_of(data)
            for _ in range(8):
                index = rng.randrange(len(tape))
                spans = tape.spans(index, 0)
                tokens = np.concatenate([part[d][start:stop] for d, start, stop in spans])
                assert data[index]["input_ids"].tolist() == tokens[:9].tolist()
                assert any(index in run for run in tape.holding(spans[0][0], 0))


@pytest.mark.filterwarnings("ignore")  # numpy's, about odd headers
@pytest.mark.parametrize("checked_on_opening", [True, False])
@pytest.mark.parametrize(
    ("opened", "damaged", "reach"),
    [
        ("c.idx", "c.idx", 34),
        ("c.idx", "c.idx", 9999),
        ("c.ds", "c.ds.index", 9999),
        ("c.bin", "c.bin", 16),
        ("c.npy", "c.npy", 80),
    ],
)
def test_fuzzed_files_are_read_or_refused(tmp_path, opened, damaged, reach, checked_on_opening):
    rng, damaged = random.Random(0), tmp_path / damaged
    paths = [WRITERS[opened](tmp_path / "c", numbered([at % 5 for at in range(80)]))]
    if not checked_on_opening and opened in ("c.idx", "c.ds"):
        paths.insert(0, corpora.datatrove(tmp_path / "first", [[]] * 2**17))  # spends the budget
    sound, refused = damaged.read_bytes(), []
    for _ in range(150):
        damaged.unlink()  # an earlier corpus may still have it mapped
        damaged.write_bytes(mutate(sound, rng, reach))
        try:
            read_everything(Corpus(paths).split([2**17 * (len(paths) - 1), 80])[1], rng)
        except ValueError as error:
            refused.append(str(error))
    assert len(refused) > 50
    assert all(str(tmp_path / "c.") in message for message in refused)
