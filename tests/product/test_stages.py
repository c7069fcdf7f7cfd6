"""examples/stages.py, killed in each of its stages."""

import time

import pytest
import torch
from support.command import ask
from support.processes import ROOT, job, logs, run_job
from support.traces import sequences_by_update, traced

SCRIPT = ROOT / "examples/stages.py"
UPDATES = 20


def command(name):
    flags = {"folder": name, "trace": f"{name}.jsonl", "updates": UPDATES, "save-every": 3}
    return [str(SCRIPT), *(f"--{flag}={value}" for flag, value in flags.items())]


@pytest.mark.slow
def test_killed_in_each_stage_it_resumes_on_another_number_of_processes(tmp_path):
    unbroken = run_job(2, command("unbroken"), tmp_path)
    trace = tmp_path / "killed.jsonl"
    for stage, processes in enumerate((1, 2, 1, 2)):
        with job(processes, command("killed"), tmp_path) as ranks:
            deadline = time.monotonic() + 200
            while not any(update >= stage * UPDATES + 5 for _, update, _ in traced(trace)):
                assert time.monotonic() < deadline, logs(tmp_path)
                assert ranks[0].poll() is None, logs(tmp_path)
                time.sleep(0.002)
    output = run_job(1, command("killed"), tmp_path)

    lines = traced(trace)
    starts = {process: (update, len(shares)) for process, update, shares in reversed(lines)}
    resumed = [(update // UPDATES, processes) for update, processes in sorted(starts.values())]
    assert resumed == [(0, 1), (0, 2), (1, 1), (2, 2), (3, 1)]
    expected = sequences_by_update(traced(tmp_path / "unbroken.jsonl"))
    assert sequences_by_update(lines) == expected
    assert [len(expected[update]) for update in (0, 39, 40, 79)] == [32, 32, 8, 8]
    weights = [torch.load(tmp_path / name / "chat.pt")["model"] for name in ("killed", "unbroken")]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
    consumed = "{'chat': 160, 'web@1': 640, 'web@2': 160, 'good': 480, 'web': 40, 'long': 120}"
    for printed in (unbroken, output):
        assert f"after chat: {consumed}" in printed
        assert "shardeck:" not in printed

    folder = tmp_path / "killed"
    tokens = [str(path.relative_to(folder)) for path in sorted(folder.rglob("*.bin"))]
    assert tokens == ["chat.bin", "new/3.bin", "web/0.bin", "web/1.bin", "web/2.bin"]
    answer = ask(f"step 0-79 --state {folder}/chat.pt --corpora {folder}")
    assert "samples_with_no_corpus" not in answer
    new = {row["corpus"] for row in answer["documents"] if row["file"].endswith("3.idx")}
    assert new == {"web@2", "good", "web", "long"}


def test_its_data_code_fits_in_40_lines():
    source = SCRIPT.read_text()
    assert source[source.index("def sources_of") : source.index("def main")].count("\n") <= 40
