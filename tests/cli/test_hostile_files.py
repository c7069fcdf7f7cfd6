"""No file makes the command act on the terminal, or allocate much more than the file's size."""

import io
import json
import pickle
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from support.command import ask, refusal, run

import shardeck

ESCAPE = "\x1b]0;x\x07\x9b2J\n\u202e"
SHOWN = r"\x1b]0;x\x07\x9b2J\n\u202e"
JOB = "-w 1 -b 1"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(size):
    return b"X" + struct.pack("<I", size) + b"a" * size


def zipped(data, method):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("run/data.pkl", data)
    return file.getvalue()


def many(shared, each):
    """A list of 2,000 objects, each made by a few bytes from the class 0 and the large object 1."""
    return b"\x80\x02" + shared + b"](" + each * 2000 + b"e."


A_CLASS, LARGE = b"cos\nx\nq\0", struct.pack("<Q", 2**27)
KEYS = b"".join(b"M" + struct.pack("<H", key) + b"N" for key in range(5000))
NESTED_KEY = text(1000) + b"2\x86" * 16
GREEDY = {
    "memo": (b"\x80\x02Nr" + struct.pack("<I", 2**23) + b".", "numbers an object 8,388,608"),
    "memo in text": (b"(dp8388608\n.", "numbers an object 8,388,608"),
    "bytes": (b"\x80\x04\x8e" + LARGE + b".", "ends too soon"),
    "bytearray": (b"\x80\x05\x96" + LARGE + b".", "ends too soon"),
    "string": (b"\x80\x02X" + LARGE[:4] + b".", "ends too soon"),
    "frame": (b"\x80\x04\x95" + LARGE + b"N.", "ends too soon"),
    "arguments": (many(A_CLASS + b"(" + b"N" * 5000 + b"tq\1", b"h\0h\1R"), "copies far more"),
    "attributes": (many(A_CLASS + b"}q\1(" + KEYS + b"u", b"h\0)Rh\1b"), "copies far more"),
    "encodings": (
        many(b"c_codecs\nencode\nq\0" + text(50_000) + b"N\x86q\1", b"h\0h\1R"),
        "copies far more",
    ),
    "long key": (many(text(50_000) + b"q\1", b"}h\1]s"), "holds no shardeck state"),
    "nested key": (b"\x80\x02}" + NESTED_KEY + b"]s.", "holds no shardeck state"),
    "deflated": (zipped(b"\x80\x02" + text(2**24) + b".", zipfile.ZIP_DEFLATED), "unpack to"),
    "bzip2": (zipped(b"\x80\x02N.", zipfile.ZIP_BZIP2), "not written by torch.save"),
}


@pytest.mark.parametrize("kind", GREEDY)
def test_a_small_file_allocates_little(kind):
    contents, named = GREEDY[kind]
    Path("run.pt").write_bytes(contents)
    tracemalloc.start()
    try:
        assert named in refusal(f"plan --state run.pt {JOB}")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("protocol", range(6))
def test_an_honest_pickle_of_many_objects_is_read(protocol):
    state = shardeck.DistributedSampler(7).state_dict()
    more = [(str(at), b"%d" % at, bytearray(3), 2 ** (at % 2100), Path("a")) for at in range(3000)]
    saved = pickle.dumps({"more": more, "large": bytes(2**21), "state": state}, protocol)
    Path("run.pt").write_bytes(saved)
    assert ask(f"plan --state run.pt {JOB}")["steps"] == 7


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_whose_values_share_their_bytes_is_refused():
    dcp.save({"large": "x" * 10**5, "a": 1, "b": 2}, checkpoint_id="run")
    path = Path("run/.metadata")
    index = pickle.loads(path.read_bytes())
    largest = max(index.storage_data.values(), key=lambda place: place.length)
    index.storage_data = dict.fromkeys(index.storage_data, largest)
    path.write_bytes(pickle.dumps(index))
    assert "values overlap" in refusal(f"plan --state run {JOB}")


@pytest.mark.parametrize(
    "command",
    [
        "plan",  # in a cell, and in the header of the phases
        "step 0 --documents --corpus files",
        "sample 0",
        "document 0 --corpus files",
        "step 0 --documents",  # in an error
        f"plan --key '{ESCAPE}' --state '{ESCAPE}'",
        "plan --state folder",  # in a note of a skipped file
        f"sample 0 '{ESCAPE}'",  # in argparse's own error
        f"corpus '{ESCAPE}'",
    ],
    ids=range(9),
)
def test_names_and_paths_are_escaped(command):
    for folder in ("files", "folder"):
        Path(folder).mkdir()
    Path(f"folder/{ESCAPE}.json").touch()
    corpus = shardeck.Corpus.write(f"files/{ESCAPE}", [list(range(30))], "uint8")
    sources = {ESCAPE: shardeck.Sequences(corpus, 4), "other": 5}
    mix = shardeck.MixtureSampler(sources, [(0, [3, 1]), (8, [1, 1])])
    state = shardeck.ScheduledBatchSampler(mix, 4, 4, 4).state_dict()
    Path("run.json").write_text(json.dumps(state))
    has_state = "--state" in command or command.startswith("corpus")
    _, out, err = run(command + " --state run.json" * (not has_state))
    assert SHOWN in out + err
    assert all(line.isprintable() for line in (out + err).split("\n"))


def test_a_recipes_names_are_escaped_in_its_plan_and_its_errors():
    shardeck.Corpus.write("web", [list(range(30))], "uint8")
    for tokens in (8, 1):
        stage = {"name": ESCAPE, "tokens": tokens, "seq_len": 4, "batch_tokens": 4}
        recipe = {"sources": {ESCAPE: "web"}, "stages": [stage | {"weights": {ESCAPE: 1}}]}
        Path("recipe.yaml").write_text(json.dumps(recipe))
        status, out, err = run("plan recipe.yaml")
        assert (status, SHOWN in out + err) == (0 if tokens == 8 else 2, True)
        assert all(line.isprintable() for line in (out + err).split("\n"))


def test_a_summary_escapes_names_and_keeps_its_columns():
    _, first, second = shardeck.MixtureSampler({ESCAPE: 5, "é": 5}, [1, 1]).summary().split("\n")
    assert first.split()[0] == SHOWN
    assert (second[0], len(second)) == ("é", len(first))


@pytest.mark.slow
def test_a_plots_labels_are_escaped():
    ask(f"plan --sources 'a{ESCAPE}b=9,c=9' --weights 1,1 --epoch-size 9 {JOB} --plot run.svg")
    assert SHOWN in Path("run.svg").read_text()


def test_a_refusal_of_files_is_one_escaped_line():
    for name in (ESCAPE, "other"):
        np.save(f"{name}.npy", np.arange(1, 30, dtype="uint16"))
    status, _, err = run("corpus '*.npy'")
    assert (status, err.count("\n")) == (2, 1)
    assert SHOWN in err
