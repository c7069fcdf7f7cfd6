"""examples/clip.py, over tar shards and MDS shards."""

import re
import runpy
import time

import pytest
import torch
from support.processes import ROOT, job, logs, run_job
from support.traces import traced

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
CORRUPT, BATCH, STEPS, EPOCHS = 123, 48, 33, 3


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    runpy.run_path(str(EXAMPLES / "clip_data.py"))["write"](folder)
    return folder


def command(name, data, workers=0):
    flags = {"data": data, "checkpoint": f"{name}.pt", "trace": f"{name}.jsonl"}
    flags |= {"workers": workers, "epochs": EPOCHS, "save-every": 7}
    return [EXAMPLES / "clip.py", *(f"--{flag}={value}" for flag, value in flags.items())]


def replaced(output):
    return int(re.search(r"replaced (\d+) images", output)[1])


def assert_learned(output):
    found = re.findall(r"(\w+): accuracy ([\d.]+) on (\d+)", output)
    assert [(name, int(count)) for name, _, count in found] == [("tar", 120), ("mds", 60)]
    assert min(float(correct) for _, correct, _ in found) > 0.7  # from 0.1 untrained


def keys_drawn(digits):
    """What the order asks for at each step, before anything is replaced."""
    mix, _ = runpy.run_path(str(EXAMPLES / "clip.py"))["load_data"](str(digits))
    keys = []
    for epoch in range(EPOCHS):
        mix.set_epoch(epoch)
        for name, at in map(mix.source_of, list(mix)[: STEPS * BATCH]):
            keys.append(f"{at:06}" if name == "tar" else f"shard.{at // 200:05}/{at % 200}")
    return keys


def test_killed_on_two_ranks_it_resumes_on_three_from_a_bucket(
    tmp_path, monkeypatch, digits, store
):
    unbroken = run_job(1, command("unbroken", digits), tmp_path)
    trace = tmp_path / "killed.jsonl"
    with job(2, command("killed", digits), tmp_path) as ranks:  # leaving the block sends SIGKILL
        deadline = time.monotonic() + 200
        while len(traced(trace)) < STEPS + 9:
            assert time.monotonic() < deadline, logs(tmp_path)
            assert ranks[0].poll() is None, logs(tmp_path)
            time.sleep(0.02)
    assert [process.returncode for process in ranks] == [-9, -9]
    saved = torch.load(tmp_path / "killed.pt")["loader"]
    kept = [step for step in traced(trace) if step[:2] <= [saved["epoch"], saved["position"]]]
    trace.unlink()
    bucket = store.bucket(digits)
    resumed = run_job(3, command("killed", bucket.url()), tmp_path, **store.environment)

    steps = traced(tmp_path / "unbroken.jsonl")
    assert STEPS < len(kept) < len(steps) == EPOCHS * STEPS
    assert kept + traced(trace) == steps
    weights = [torch.load(tmp_path / f"{name}.pt")["model"] for name in ("killed", "unbroken")]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
    assert_learned(unbroken)
    assert_learned(resumed)

    keys, checksums = zip(*(image for *_, images in steps for image in images), strict=True)
    assert len(set(checksums)) == len(checksums) > 2 * len(set(keys))  # no augmentation repeats
    monkeypatch.syspath_prepend(EXAMPLES)
    drawn = keys_drawn(digits)
    corrupt = [at for at, key in enumerate(drawn) if key == f"{CORRUPT:06}"]
    assert [at for at, key in enumerate(keys) if key != drawn[at]] == corrupt
    assert replaced(unbroken) == len(corrupt) >= EPOCHS
    assert replaced(resumed) == sum(at >= len(kept) * BATCH for at in corrupt)

    requests = store.proxy.counts().keys
    shards = sum(count for key, count in requests.items() if key.endswith((".tar", ".mds")))
    assert 0 < shards < (len(steps) - len(kept)) * BATCH / 3  # thanks to the chunks


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_trains_on_cuda(tmp_path, monkeypatch, digits):
    output = run_job(1, command("cuda", digits, workers=2), tmp_path, CUDA_VISIBLE_DEVICES="0")
    assert_learned(output)
    monkeypatch.syspath_prepend(EXAMPLES)
    keys = [key for *_, images in traced(tmp_path / "cuda.jsonl") for key, _ in images]
    changed = [asked for asked, key in zip(keys_drawn(digits), keys, strict=True) if asked != key]
    assert changed == [f"{CORRUPT:06}"] * replaced(output) != []
