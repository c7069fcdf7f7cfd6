"""examples/stages.py, killed in each of its stages, and between two."""

import re
import time

import pytest
import torch
from support.command import ask
from support.processes import ROOT, job, logs, run_job
from support.traces import sequences_by_update, traced

SCRIPT = ROOT / "examples/stages.py"


def command(name):
    """Each stage has 20 updates. It saves after 13, 20, 26, 39, 40, 52, 60, 65, 78 and 80."""
    flags = {"folder": name, "trace": f"{name}.jsonl", "scale": 0.4, "save-every": 13}
    return [str(SCRIPT), *(f"--{flag}={value}" for flag, value in flags.items())]


def validation_losses(output):
    return {at: float(loss) for at, loss in re.findall(r"(.*): validation loss (.*)", output)}


@pytest.mark.slow
def test_killed_in_each_stage_it_resumes_on_another_number_of_processes(tmp_path):
    unbroken = run_job(2, command("unbroken"), tmp_path)
    trace = tmp_path / "killed.jsonl"
    for reached, processes in ((13, 1), (26, 2), (40, 1), (52, 2), (65, 1)):
        with job(processes, command("killed"), tmp_path) as ranks:
            deadline = time.monotonic() + 200
            while not any(update >= reached for _, update, _ in traced(trace)):
                assert time.monotonic() < deadline, logs(tmp_path)
                assert ranks[0].poll() is None, logs(tmp_path)
                time.sleep(0.002)
    output = run_job(2, command("killed"), tmp_path)

    lines = traced(trace)
    starts = {process: (update, len(shares)) for process, update, shares in reversed(lines)}
    assert sorted(starts.values()) == [(0, 1), (13, 2), (26, 1), (40, 2), (52, 1), (65, 2)]
    expected = sequences_by_update(traced(tmp_path / "unbroken.jsonl"))
    assert sequences_by_update(lines) == expected
    assert [len(expected[update]) for update in (0, 39, 40, 79)] == [32, 32, 8, 8]
    saved = [torch.load(tmp_path / name / "checkpoint.pt") for name in ("killed", "unbroken")]
    torch.testing.assert_close(*(each["model"] for each in saved), atol=1e-3, rtol=0)
    assert "shardeck:" not in unbroken + output

    losses, last = validation_losses(unbroken), validation_losses(output)
    assert (len(losses), len(last)) == (16, 4)
    assert last == pytest.approx({at: losses[at] for at in last}, abs=5e-3)
    assert losses["after chat, chat"] < losses["after long, chat"]

    folder = tmp_path / "killed"
    logged = re.findall(r"(\w+), \d+ updates, (\w+): (\d+) tokens, loss \d", unbroken)
    for row in ask(f"plan {folder}/recipe.yaml --scale 0.4")["sources"]:
        tokens = sum(int(n) for *at, n in logged if at == [row["stage"], row["source"]])
        assert tokens == pytest.approx(row["tokens"], rel=0.02 if row["source"] == "chat" else 0)
    answer = ask(f"step 0-79 --state {folder}/checkpoint.pt --recipe {folder}/recipe.yaml")
    assert "samples_with_no_corpus" not in answer
    assert {row["corpus"] for row in answer["documents"]} == {
        "web@1",
        "web",
        "good",
        "long",
        "chat",
    }


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_trains_on_cuda(tmp_path):
    losses = validation_losses(run_job(1, command("cuda"), tmp_path, CUDA_VISIBLE_DEVICES="0"))
    assert losses["after chat, web"] < 3.5  # from 5.5 untrained


def test_its_data_code_fits_in_10_lines():
    source = SCRIPT.read_text()
    loop = source[source.index("    recipe = ") : source.index("save(checkpoint, parts)")]
    assert loop.count("\n") + 1 <= 10
