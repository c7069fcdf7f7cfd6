"""One rank of test_open_clip.py. It runs train.py three times, and notes each batch."""

import gc
import json
import os
import pickle
import re
import runpy
import sys
import zlib
from pathlib import Path

import open_clip
import torch.distributed as dist
from open_clip.task.base_task import TrainingTask
from open_clip_train import main

FLAGS = (
    "--model local-dir:model --train-data shards --val-data valid.tar --val-num-samples 8 "
    "--epochs 3 --warmup 2 --seed 5 --workers 0 --device cpu --precision fp32 --logs logs"
)
RANK = int(os.environ["RANK"])
train_one_epoch, prepare_distributed = main.train_one_epoch, TrainingTask.prepare_distributed
epochs = {}


def train_and_note(state, data, *arguments, **options):
    def note(batch, **options):
        captions = (open_clip.decode(text[text > 0]) for text in batch["text"])
        numbers = [int(re.sub(r"\D", "", caption)) for caption in captions]
        steps.append(list(zip(numbers, map(zlib.crc32, batch["image"].numpy()), strict=True)))
        return TrainingTask.prepare_batch(state.task, batch, **options)

    pickle.dumps(data["train"].dataloader.dataset)  # as for workers that are not forked
    steps = epochs[state.epoch] = []
    state.task.prepare_batch = note
    train_one_epoch(state, data, *arguments, **options)
    del state.task.prepare_batch


def train(name, flags):
    meeting = f"file://{Path(name).absolute()}.store?rank={RANK}&world_size=2"
    sys.argv[1:] = [*f"{FLAGS} --name {name} {flags}".split(), "--dist-url", meeting]
    epochs.clear()
    runpy.run_path("train.py", run_name="__main__")
    Path(f"{name}{RANK}.json").write_text(json.dumps(epochs))
    if dist.is_initialized():
        gc.collect()  # the model, which holds the group
        dist.destroy_process_group()


if __name__ == "__main__":
    main.train_one_epoch = train_and_note
    # open_clip passes `device_ids`, which torch refuses on a CPU.
    TrainingTask.prepare_distributed = lambda task, device_ids: prepare_distributed(task)
    resume = "--resume logs/unbroken/checkpoints/epoch_1.pt"
    train("unbroken", "--batch-size 4")
    train("resumed", f"--batch-size 4 {resume}")
    if RANK == 0:
        os.environ["WORLD_SIZE"] = "1"
        train("alone", f"--batch-size 8 {resume}")
