"""A digit classifier under accelerate, which resumes from its checkpoint when rerun.

torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

from pathlib import Path

import torch
import torch.distributed.nn  # If first imported under a process group, it keeps that group alive.
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

import shardeck
from shardeck.integrations.accelerate import prepare

CHECKPOINT = Path("digits-accelerate")

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
train = shardeck.DataLoader(TensorDataset(images[:1500], labels[:1500]), 16, shuffle=True)
test = shardeck.DataLoader(TensorDataset(images[1500:], labels[1500:]), 64)
train, test = prepare(accelerator, train), prepare(accelerator, test, checkpoint=False)

model = torch.nn.Linear(64, 10)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.03))
if CHECKPOINT.exists():
    accelerator.load_state(CHECKPOINT)

for _ in range(train.epoch, 3):
    for inputs, targets in train:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(CHECKPOINT)

with torch.no_grad():
    hits = torch.cat([accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in test])
accelerator.print(f"accuracy {hits.float().mean():.3f} on {len(hits)} digits")
accelerator.wait_for_everyone()
# The wrapped model holds the process group, whose gloo threads could abort Python's exit.
del model
accelerator.free_memory()
accelerator.end_training()  # which calls destroy_process_group
