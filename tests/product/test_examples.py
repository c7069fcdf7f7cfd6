"""Each example, run as a user would."""

import json
import re
import time

import pytest
import torch
from support.processes import ROOT, job, logs, python, run_job

import shardeck

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def accuracy(output):
    correct, rows = re.search(r"accuracy ([\d.]+) on (\d+)", output).groups()
    return float(correct), int(rows)


def test_the_demo():
    output = python(EXAMPLES / "demo.py")
    assert re.sub(r"[\d.]+(?= ms| times)", "?", output).splitlines() == [
        f"shardeck {shardeck.__version__}, {shardeck.backend()} back end, 2 processes",
        "Ten billion samples",
        "  ok  each rank has 5e9 samples (first batch: ? ms)",
        "  ok  the ranks' first 200,000 samples are all different",
        "  ok  they are spread over the whole dataset",
        "  ok  state from two ranks continues exactly on one",
        "Handwritten digits",
        "  ok  epoch 0 sees all 1,797 digits, plus 1 repeat",
        "  ok  epoch 1 sees all 1,797 digits, plus 1 repeat",
        "  ok  the two epochs have different orders",
        "  ok  gather returns each digit once, in dataset order",
        "Tokens",
        "  ok  20 updates hold the same sequences with and without balanced steps",
        "  ok  without balancing, the steps wait for ? times as much attention",
        "  ok  one rank resumes with the next update of the two",
        "Records",
        "  ok  one batch has records of all four shards",
        "  ok  the ranks together read each of the 1,797 records",
    ]


def test_the_demo_notices_a_wrong_stream(tmp_path):
    # Python imports this at the start of every process, so the demo's ranks get the fault too.
    (tmp_path / "sitecustomize.py").write_text(
        "import shardeck\nshardeck.DistributedSampler.load_state_dict = lambda *_: None\n"
    )
    with pytest.raises(AssertionError, match="not true: state from two ranks continues"):
        python(EXAMPLES / "demo.py", path=str(tmp_path))


def test_a_killed_run_resumed_on_three_processes_matches_an_unbroken_one(tmp_path):
    def command(name):
        return [
            EXAMPLES / "train_ddp.py",
            f"--checkpoint={name}.pt",
            f"--trace={name}.jsonl",
            "--epochs=4",
            "--save-every=7",
        ]

    def steps(name):
        path = tmp_path / f"{name}.jsonl"
        return (
            [json.loads(line) for line in path.read_text().split("\n")[:-1]]
            if path.exists()
            else []
        )

    unbroken = accuracy(run_job(2, command("unbroken"), tmp_path))
    with job(2, command("killed"), tmp_path) as ranks:  # leaving the block sends SIGKILL
        deadline = time.monotonic() + 200
        while len(steps("killed")) < 42:
            assert time.monotonic() < deadline, logs(tmp_path)
            assert ranks[0].poll() is None, logs(tmp_path)
            time.sleep(0.001)
    assert [process.returncode for process in ranks] == [-9, -9]
    saved, before = torch.load(tmp_path / "killed.pt")["loader"], steps("killed")
    (tmp_path / "killed.jsonl").unlink()
    assert accuracy(run_job(3, command("killed"), tmp_path)) == unbroken

    kept = [step for step in before if step[:2] <= [saved["epoch"], saved["position"]]]
    assert 32 < len(kept) < len(steps("unbroken"))
    assert kept + steps("killed") == steps("unbroken")
    weights = [torch.load(tmp_path / f"{name}.pt")["model"] for name in ("killed", "unbroken")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    assert unbroken[0] > 0.85
    assert unbroken[1] == 298


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_training_script_on_cuda(tmp_path):
    correct, rows = accuracy(
        run_job(1, [EXAMPLES / "train_ddp.py"], tmp_path, CUDA_VISIBLE_DEVICES="0")
    )
    assert correct > 0.85
    assert rows == 298


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_the_digit_examples(framework, tmp_path):
    correct, rows = accuracy(run_job(2, [EXAMPLES / f"with_{framework}.py"], tmp_path))
    assert correct > 0.8
    assert rows == 297


def test_fine_tuning_a_pretrained_model(tmp_path):
    from huggingface_hub import hf_hub_download

    model = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        hf_hub_download(model, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{model} is not cached and cannot be downloaded: {type(error).__name__}")
    output = run_job(2, [EXAMPLES / "with_transformers.py"], tmp_path)
    correct, rows = accuracy(output)
    assert correct > 0.7
    assert f"{rows} of {rows} rows" in output


def test_the_four_failures_side_by_side(tmp_path):
    lines = run_job(2, [EXAMPLES / "four_failures.py"], tmp_path).splitlines()
    table = {cells[0]: cells[1:] for cells in (re.split(r"  +", line) for line in lines)}
    assert table["sharded twice"] == [
        "64 of 128 seen, steps a rank: 1",
        "128 of 128 seen, steps a rank: 2",
    ]
    assert table["peers disagree"] == ["0-3 | 4-7", "0-3 4-7 | 0-3 4-7"]
    assert [len(set(cell.split(", then "))) for cell in table["same order every epoch"]] == [1, 2]
    stock, ours = table["padding in evaluation"]
    assert (stock[:4], ours) == ("1024", "1012 of 1012 rows, loss 505.5")


def test_a_block_shuffle_reads_parquet_about_once():
    numbers = re.findall(r"([\d,]+) bytes", python(EXAMPLES / "parquet_blocks.py"))
    on_disk, local, full = (int(number.replace(",", "")) for number in numbers)
    assert on_disk / 2 < local < on_disk * 1.1
    assert full > 10 * local
