"""examples/pretrain.py under torchrun's elastic agents."""

import re
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
import torch
from support.processes import ROOT, environment, free_port, kill, logs, run_job, wait
from support.traces import sequences_by_update, traced

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "examples/pretrain.py"
UPDATES = 80  # The batch grows at updates 20 and 40.


def command(name):
    flags = {"folder": name, "trace": f"{name}.jsonl", "updates": UPDATES, "save-every": 7}
    return [str(SCRIPT), *(f"--{flag}={value}" for flag, value in flags.items())]


@contextmanager
def agent(number, port, folder, store):
    """Each time that it starts a worker, the file `tokens.txt` says where the tokens are."""
    settings = f"is_host={int(number == 0)},last_call_timeout=5,keep_alive_interval=2"
    launcher = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={settings}"),
        *("--rdzv-id=pretrain", "--local-addr=127.0.0.1", "--no-python"),
        *("sh", "-c", 'exec "$@" --tokens "$(cat tokens.txt)"', "sh", sys.executable),
    ]
    # A store that outlives a restart keeps the lost worker's address.
    env = environment(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", **store.environment)
    with open(folder / f"rank{number}.log", "w") as log:
        process = subprocess.Popen(
            launcher + command("elastic"), env=env, cwd=folder, stdout=log, stderr=log
        )
    try:
        yield process
    finally:
        kill(process)


def results(output):
    found = re.findall(r"(\w+): (\d+) sequences, validation loss ([\d.]+) on (\d+)", output)
    return {name: (int(drawn), float(loss), int(count)) for name, drawn, loss, count in found}


def test_losing_an_agent_and_the_bucket_in_mid_ramp_changes_no_token(tmp_path, store):
    unbroken = results(run_job(2, command("unbroken"), tmp_path))
    bucket = store.bucket()
    bucket.upload(tmp_path / "unbroken", under="tokens/")
    (tmp_path / "tokens.txt").write_text(bucket.url("tokens/"))
    port, trace = free_port(), tmp_path / "elastic.jsonl"
    with ExitStack() as stack:
        kept, lost = (stack.enter_context(agent(at, port, tmp_path, store)) for at in range(2))
        deadline = time.monotonic() + 200
        while not any(update >= 23 and len(shares) == 2 for _, update, shares in traced(trace)):
            assert time.monotonic() < deadline, logs(tmp_path)
            assert kept.poll() is None, logs(tmp_path)
            time.sleep(0.01)
        (tmp_path / "tokens.txt").write_text("unbroken")
        kill(lost)
        bucket.delete("tokens/code.bin")  # so that only the local copy can finish the run
        assert wait([kept], 300), logs(tmp_path)
    assert lost.returncode == -9
    assert store.proxy.counts().keys[f"{bucket.name}/tokens/code.bin"] > 100

    lines = traced(trace)
    resumed_at = min(update for process, update, _ in lines if process == lines[-1][0])
    assert (len(lines[-1][2]), 20 < resumed_at < 40) == (1, True)
    expected = sequences_by_update(traced(tmp_path / "unbroken.jsonl"))
    assert sequences_by_update(lines) == expected
    assert [len(expected[update]) for update in (0, 19, 20, 39, 40, 79)] == [8, 8, 16, 16, 32, 32]
    weights = [torch.load(tmp_path / name / "checkpoint.pt") for name in ("elastic", "unbroken")]
    torch.testing.assert_close(*(saved["model"] for saved in weights), atol=1e-3, rtol=0)

    elastic = results((tmp_path / "rank0.log").read_text())
    # 3:1 over the first 1,248 sequences, and 1:3 over the last 512.
    for name, drawn in (("code", 936 + 128), ("manual", 312 + 384)):
        assert elastic[name] == pytest.approx(unbroken[name], abs=2e-3)
        assert unbroken[name][0] == drawn
        assert unbroken[name][1] < 3.5  # from 5.5 untrained


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_trains_on_cuda(tmp_path):
    found = results(run_job(1, command("cuda"), tmp_path, CUDA_VISIBLE_DEVICES="0"))
    assert [loss < 3.5 for _, loss, _ in found.values()] == [True, True]


@pytest.mark.parametrize("is_training", [True, False])  # torch has a fast path for the latter
def test_a_token_sees_only_the_earlier_ones_of_its_own_document(monkeypatch, is_training):
    @torch.no_grad()
    def moved_by(row, place):
        inputs = batch["input_ids"].clone()
        inputs[row, place] += 1
        return (model(batch | {"input_ids": inputs}) != model(batch)).nonzero().tolist()

    monkeypatch.syspath_prepend(SCRIPT.parent)
    torch.manual_seed(0)
    model, tokens = (
        runpy.run_path(str(SCRIPT))["GPT"]().train(is_training),
        torch.randint(255, (2, 64)),
    )
    positions = torch.stack([torch.arange(64) % 10, torch.arange(64) % 40])
    batch = {"input_ids": tokens, "targets": tokens, "position_ids": positions}
    assert moved_by(0, 13) == [[0, place] for place in range(13, 20)]
    assert moved_by(1, 13) == [[1, place] for place in range(13, 40)]


def test_the_readme_opens_with_its_data_code():
    source = SCRIPT.read_text()
    body = source[source.index("    train, valid = {}, {}") : source.index("    return loader, v")]
    lines = [line.removeprefix("    ") for line in body.splitlines()]
    assert len(lines) <= 15
    assert "\n".join(lines) in (ROOT / "README.md").read_text().split("```")[1]
