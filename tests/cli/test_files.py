"""`--state` finds the state in what torch and the frameworks really write."""

import argparse
import collections
import gzip
import json
import os
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.command import ask, refusal, run
from support.processes import python

import shardeck

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

STATE = shardeck.DistributedSampler(100, seed=3).state_dict() | {"epoch": 1, "position": 12}
JOB = "-w 1 -b 4"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def place_in(arguments):
    plan = ask(f"plan {JOB} --state {arguments}")
    return plan["saved_epoch"], plan["saved_position"]


def test_a_tokenizers_vocabulary_is_no_state():
    words = ["version", "epoch", "position", "order", *map(str, range(5000))]
    Path("run/checkpoint-1").mkdir(parents=True)
    for folder in ("run", "run/checkpoint-1"):
        vocabulary = {word: number for number, word in enumerate(words)}
        Path(folder, "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    Path("run/checkpoint-1/state.json").write_text(json.dumps(STATE))
    assert place_in("run") == place_in("run/checkpoint-1") == (1, 12)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def checkpoint(data):
    model = torch.nn.Linear(2, 2)
    return {"model": model.state_dict(), "more": [model, MakesAFolder(), np.ones(2)], "data": data}


WRITERS = {
    "torch": torch.save,
    **{
        f"pickle {n}": lambda data, path, n=n: Path(path).write_bytes(pickle.dumps(data, n))
        for n in range(6)
    },
}
HOLDERS = {
    "list": [STATE],
    "defaultdict": collections.defaultdict(dict, loader=STATE),
    "itself a defaultdict": collections.defaultdict(int, STATE),
    "OrderedDict": collections.OrderedDict(STATE),
    "UserDict": collections.UserDict(STATE),
    "deque": collections.deque([STATE]),
    "object": argparse.Namespace(loader=STATE),
    "pickled again": {"dp_rank_0": pickle.dumps(STATE)},
}


@pytest.mark.parametrize("writer", WRITERS)
def test_any_pickle_is_read_without_running_its_code(writer):
    for name, holder in HOLDERS.items():
        WRITERS[writer](checkpoint(holder), "run.pt")
        assert place_in("run.pt") == (1, 12), name
    assert not Path("made").exists()


@pytest.mark.slow
def test_torch_is_not_imported():
    torch.save(checkpoint(STATE), "run.pt")
    dcp.save({"data": STATE, "weights": torch.ones(3)}, checkpoint_id="sharded")
    code = "import sys, shardeck._cli.command as c; c.main(); print('torch' in sys.modules)"
    for path in ("run.pt", "sharded"):
        command = f"plan --state {path} {JOB}"
        assert python("-c", code, *command.split()) == run(command)[1] + "False\n"


@pytest.mark.parametrize("writer", ["torch", "pickle 2", "pickle 5"])
def test_a_file_that_was_cut_short_says_so(writer):
    WRITERS[writer]({"data": STATE}, "whole.pt")
    whole = Path("whole.pt").read_bytes()
    for size in range(4, whole.index(b"shuffle"), 7):
        Path("run.pt").write_bytes(whole[:size])
        assert "ends too soon" in refusal(f"plan --state run.pt {JOB}"), size


@pytest.mark.parametrize(
    ("contents", "named"),
    [
        (gzip.compress(json.dumps(STATE).encode()), "compressed"),
        ((128).to_bytes(8, "little") + b'{"weight":{}}', "safetensors"),
        (b"\x93NUMPY\x01\x00", "neither text in UTF-8 nor a pickle"),
        (b"\x80\x02\xff\xff", "damaged"),
    ],
    ids=range(4),
)
def test_another_kind_of_file_is_named(contents, named):
    Path("run.pt").write_bytes(contents)
    assert named in refusal(f"plan --state run.pt {JOB}")


def test_torchs_format_from_before_1_6_must_be_saved_again():
    torch.save({"data": STATE}, "run.pt", _use_new_zipfile_serialization=False)
    assert "torch's format from before 1.6" in refusal(f"plan --state run.pt {JOB}")
    torch.save(torch.load("run.pt", weights_only=False), "run.pt")
    assert place_in("run.pt") == (1, 12)


def test_one_of_several_states_is_chosen_by_a_part_of_its_path():
    for step in (4, 8):
        Path(f"run/step-{step}").mkdir(parents=True)
        train = STATE | {"position": step}
        torch.save({"train": train, "test": STATE | {"epoch": 0}}, f"run/step-{step}/data.pt")
    assert "['test', 'train']: choose one with --key" in refusal(
        f"plan --state run/step-4/data.pt {JOB}"
    )
    assert "'step-8/data.pt/train']" in refusal(f"plan --state run {JOB} --key train")
    assert place_in("run/step-4 --key train") == (1, 4)
    assert place_in("run --key step-8/data.pt/train") == (1, 8)
    assert place_in("run --key test") == (0, 12)


def test_a_file_that_cannot_be_read_in_a_folder_is_mentioned():
    Path("data.json").write_text(json.dumps(STATE))
    Path("log.json").write_text("{}\n{}\n")
    status, _, err = run(f"plan --state . {JOB}")
    assert status == 0
    assert "skipped: log.json cannot be read" in err


def test_a_distributed_checkpoint():
    sampler = shardeck.DistributedSampler(100)
    sampler.load_state_dict(sampler.state_dict() | {"epoch": 2, "position": 8})
    saved = {"app": {"train.data": sampler.state_dict(), "step": 3}, "weights": torch.ones(3)}
    dcp.save(saved | {"valid": shardeck.DistributedSampler(9)}, checkpoint_id="run")
    for path in ("run", "run/.metadata", "run/__0_0.distcp", "."):
        assert place_in(f"{path} --key train.data") == (2, 8)
    assert place_in("run --key valid") == (0, 0)
    part = Path("run/__0_0.distcp")
    part.write_bytes(part.read_bytes()[:500])
    assert "__0_0.distcp ends too soon" in refusal(f"plan --state run {JOB}")
    part.unlink()
    assert "__0_0.distcp: No such file" in refusal(f"plan --state run {JOB}")
    Path("run/.metadata").rename(part)
    assert ".metadata is missing" in refusal(f"plan --state run {JOB}")


@pytest.mark.slow
def test_a_folder_from_accelerate():
    from accelerate import Accelerator

    from shardeck.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(torch.nn.Linear(2, 2))
    list(islice(prepare(accelerator, shardeck.DataLoader(range(100), 4)), 3))
    accelerator.save_state("run")
    assert place_in("run") == (0, 12)
    assert run(f"plan --state run {JOB}")[2] == ""


class Regression(torch.nn.Linear):
    def forward(self, labels):
        return {"loss": super().forward(labels[:, None]).sum()}


@pytest.mark.slow
def test_a_folder_from_transformers():
    from transformers import TrainingArguments

    from shardeck.integrations.transformers import Trainer

    options = {"use_cpu": True, "report_to": "none", "per_device_train_batch_size": 4}
    arguments = TrainingArguments("run", max_steps=4, save_steps=2, **options)
    Trainer(Regression(1, 1), arguments, train_dataset=[{"labels": 1.0}] * 100).train()
    assert place_in("run/checkpoint-2") == (0, 8)
    assert place_in("run --key checkpoint-4") == (0, 16)
    assert run(f"plan --state run/checkpoint-2 {JOB}")[2] == ""


@pytest.mark.slow
def test_a_folder_from_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.demos.boring_classes import BoringModel

    saver = ModelCheckpoint("run/checkpoints", every_n_train_steps=3)
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=4, callbacks=saver, limit_val_batches=0, **options)
    trainer.fit(BoringModel(), shardeck.DataLoader(torch.ones(100, 32), 4))
    assert place_in("run") == (0, 12)
