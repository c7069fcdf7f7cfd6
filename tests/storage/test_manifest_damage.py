"""A stale or damaged manifest gives the right tokens, or an error that names the file."""

import json
import os
import random
import re
import shutil
import zlib
from pathlib import Path

import pytest
from support.command import run
from support.corpora import as_lists
from support.damage import damage
from support.processes import TESTS

from shardeck import Corpus, Sequences

MANIFESTS = [
    "indexed.corpus",
    "split.corpus",
    "unindexed.corpus",
    "by_file.corpus",
    "selection.corpus",
]
FILES = {
    "indexed.corpus": [
        *("megatron/grouped.bin", "megatron/grouped.idx", "megatron/ungrouped.idx", "rows.npy"),
        *("masked.ds", "masked.ds.index", "masked.ds.loss"),
    ],
    "unindexed.corpus": ["llmc.bin", "line.npy", "bare.bin"],
}


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_fixture(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "fixtures/manifest_v1", tmp_path / "copy"))


def everything_in(corpus):
    documents = as_lists(corpus)
    laps = (Sequences(corpus, 1, shuffle=shuffle) for shuffle in (False, "cuts", True))
    return documents, [as_lists(data[at]) for data in laps for at in range(len(data))]


# name: (the new bytes or None, the error's cause)
CHANGES = {
    "edited": (lambda old: old[:-1] + bytes([old[-1] ^ 1]), "starts with other bytes"),
    "longer": (lambda old: old + bytes(8), "bytes, where"),
    "shorter": (lambda old: old[:-1], "bytes, where"),
    "emptied": (lambda old: b"", "it has 0 bytes"),
    "removed": (lambda old: None, "missing"),
}


@pytest.mark.parametrize("mmap", [None, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changed_is_named_at_its_first_use(change, mmap):
    changed, cause = CHANGES[change]
    for manifest, file in ((name, Path(path)) for name in FILES for path in FILES[name]):
        old, expected = file.read_bytes(), everything_in(Corpus(manifest))
        file.unlink()
        if (new := changed(old)) is not None:
            file.write_bytes(new)
        corpus = Corpus(manifest, mmap=mmap)
        with pytest.raises((ValueError, OSError), match=cause) as caught:
            everything_in(corpus)
        assert str(file) in str(caught.value)
        file.unlink(missing_ok=True)
        file.write_bytes(old)
        assert everything_in(Corpus(manifest, mmap=mmap)) == expected


@pytest.mark.parametrize("change", CHANGES)
def test_so_is_an_object_in_a_bucket(store, change):
    (changed, cause), bucket = CHANGES[change], store.bucket(".")
    new = changed(Path("line.npy").read_bytes())
    bucket.delete("line.npy") if new is None else bucket.put("line.npy", new)
    corpus = Corpus(bucket.url("unindexed.corpus"), storage_options=store.storage_options)
    assert corpus[2].tolist() == [6, 7, 99]
    with pytest.raises((ValueError, OSError), match=cause) as caught:
        corpus[1]
    assert bucket.url("line.npy") in str(caught.value)


def test_a_file_that_was_only_touched_is_not_stale():
    expected = everything_in(Corpus("indexed.corpus"))
    for file in FILES["indexed.corpus"]:
        os.utime(file, (1, 1))
    assert everything_in(Corpus("indexed.corpus")) == expected


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda old: b"", "is not a manifest"),
        (lambda old: b"<!DOCTYPE html><html>", "is not a manifest"),
        (lambda old: old[:-9], "cut short or edited"),
        (lambda old: old.replace(b"rows", b"Rows"), "cut short or edited"),
        (lambda old: old.replace(b"\n", b"\r\n"), "line endings"),
        (lambda old: old.replace(b"manifest 1", b"manifest 3"), "version 3, .* upgrade"),
        (lambda old: b"shardeck manifest 12 other words\n\xff", "version 12, .* upgrade"),
    ],
)
def test_damage_is_named(spoil, cause):
    Path("bad.corpus").write_bytes(spoil(Path("indexed.corpus").read_bytes()))
    with pytest.raises(ValueError, match=rf"bad\.corpus .*{cause}"):
        Corpus("bad.corpus")


def facts_of(manifest):
    return json.loads(Path(manifest).read_text().partition("\n")[2])


def signed(facts):
    body = json.dumps(facts).encode()
    return b"shardeck manifest 1 %08x\n%s" % (zlib.crc32(body), body)


def test_a_manifest_of_empty_lists_is_not_parsed():
    body = b'{"files": [' + b"[]," * 33_000_000 + b"[]]}"
    Path("huge.corpus").write_bytes(b"shardeck manifest 1 %08x\n" % zlib.crc32(body) + body)
    with pytest.raises(ValueError, match=r"huge\.corpus is damaged: it has 33,000,003 lists"):
        Corpus("huge.corpus")


def test_a_relative_path_may_not_leave_the_folder():
    facts = facts_of("unindexed.corpus")
    facts["files"][0][0] = "../copy/llmc.bin"
    Path("bad.corpus").write_bytes(signed(facts))
    with pytest.raises(ValueError, match="leaves its folder"):
        Corpus("bad.corpus")


def read_or_refused(content, mmap):
    """None if it is refused. Any other type of error fails the test."""
    Path("fuzzed.corpus").write_bytes(content)
    try:
        return everything_in(Corpus("fuzzed.corpus", mmap=mmap))
    except (ValueError, OSError) as error:
        refusal = str(error)
    assert re.search("copy|fuzzed", refusal), refusal
    return None


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_fuzzed_bytes_are_refused_or_harmless(manifest):
    rng, old = random.Random(manifest), Path(manifest).read_bytes()
    expected = everything_in(Corpus(manifest))
    for _ in range(400):
        at = rng.randrange(rng.choice([30, len(old)]))
        new = old[:at] + rng.randbytes(rng.randrange(3)) + old[at + rng.choice([0, 1, 2, 999]) :]
        assert read_or_refused(new, None) in (None, expected), new


def nudged(facts, rng):
    """A count that is a little off passes more checks than junk does."""
    facts = json.loads(json.dumps(facts))
    row = rng.choice([facts["bounds"], *facts["files"], *facts.get("windows", ())])
    at = rng.choice([at for at, value in enumerate(row) if isinstance(value, int)])
    row[at] = rng.choice([row[at] + 1, row[at] - 1, row[at] * 2, row[at] // 2, 2**32, 2**55])
    return facts


@pytest.mark.filterwarnings("ignore:shardeck")
@pytest.mark.parametrize("manifest", MANIFESTS)
def test_fuzzed_values_under_a_right_checksum_are_refused_or_fail_the_check(manifest):
    rng, facts, refusals = random.Random(manifest), facts_of(manifest), 0
    expected = everything_in(Corpus(manifest))
    for turn in range(600):
        new = rng.choice([damage, nudged])(facts, rng)
        found = read_or_refused(signed(new), mmap=[None, False][turn % 2])
        refusals += found is None
        if found not in (None, expected) and all(new[key] == facts[key] for key in ("eos", "bos")):
            # It describes another corpus, which only a look at the files can show.
            assert run("corpus fuzzed.corpus --check")[0] == 2, new
    assert refusals > 400
