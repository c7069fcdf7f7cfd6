"""A digit classifier under Lightning, stopped in mid-epoch and resumed with a larger batch.

torchrun --nproc-per-node 2 examples/with_lightning.py
"""

import os

import lightning
import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

import shardeck


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def predict_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.layer(batch[0]).argmax(1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.03)


images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
train, test = TensorDataset(images[:1500], labels[:1500]), TensorDataset(images[1500:])
devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
job = {"devices": devices, "logger": False, "enable_checkpointing": False}

trainer = lightning.Trainer(max_steps=20, **job)
trainer.fit(Classifier(), shardeck.DataLoader(train, 16, shuffle=True))
trainer.save_checkpoint("digits.ckpt")

model, trainer = Classifier(), lightning.Trainer(max_epochs=3, **job)
trainer.fit(model, shardeck.DataLoader(train, 32, shuffle=True), ckpt_path="digits.ckpt")

loader = shardeck.DataLoader(test, 64)
guesses = shardeck.gather(torch.cat(trainer.predict(model, loader)), loader)
if trainer.is_global_zero:
    print(f"accuracy {(guesses == labels[1500:]).float().mean():.3f} on {len(guesses)} digits")
trainer.strategy.barrier()
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
