import logging

import lightning
import torch
from support.ranks import world

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated, self.validated_after = [], [], []

    def training_step(self, batch):
        self.trained.append(batch.tolist())
        return self.weight * 0

    def validation_step(self, batch):
        self.validated.append(batch.tolist())

    def on_validation_start(self):
        self.validated_after.append(len(self.trained))

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SaveEverywhere(lightning.Callback):
    """Saves at every hook from which Lightning's own callback can."""

    def __init__(self, prefix):
        self.prefix, self.saved = prefix, []

    def save(self, trainer, hook):
        self.saved.append((f"{self.prefix}-{hook}-{trainer.global_step}.ckpt", trainer.global_step))
        trainer.save_checkpoint(self.saved[-1][0])

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch")


def trainer(**options):
    job = {"accelerator": "cpu", "devices": world(), "strategy": "ddp", "num_sanity_val_steps": 0}
    return lightning.Trainer(**QUIET | job | options)
