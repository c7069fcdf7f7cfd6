"""The callback for a resume under another global batch size."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from shardeck._hosts.internals import version_of
from shardeck._hosts.lightning.fit_epochs import FittingEpochs
from shardeck._hosts.lightning.fit_loop import Training
from shardeck._hosts.lightning.internals import check_trainer
from shardeck._torch.loader.loader import DataLoader


class ElasticResume(Callback):
    """Lets `Trainer.fit` finish an interrupted epoch with another global batch size.

    Lightning counts an epoch's batches itself. This resets that count from the position of the
    `shardeck.DataLoader`, so that the rest of the epoch is trained on, and validated, once. It also
    finishes an epoch that `max_steps` or a time limit cut short, which Lightning would leave.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuses a Lightning whose counts are not where they are expected."""
        if not check_trainer("lightning.pytorch"):
            raise RuntimeError(
                f"ElasticResume cannot follow {version_of('lightning')}: install lightning 2.6, "
                "or leave the callback out and resume only between epochs"
            )

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Reopens an epoch that Lightning closed when training stopped in its middle."""
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        states = loop.get("state_dict", {}).get("combined_loader", [])
        if len(states) != 1 or loop["epoch_loop.batch_progress"]["is_last_batch"]:
            return
        epochs, epoch = loop["epoch_progress"], states[0].get("epoch")
        if epochs["current"]["processed"] - 1 == epoch == epochs["current"]["started"] - 1:
            for counts in (epochs["current"], epochs["total"]):
                counts["processed"] = counts["completed"] = counts["started"] - 1

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Recounts the epoch's finished batches at the new batch size."""
        loader, fit_loop = trainer.train_dataloader, trainer.fit_loop
        if not isinstance(loader, DataLoader):
            raise TypeError(
                f"ElasticResume needs one shardeck.DataLoader, got {type(loader).__name__}"
            )
        training = Training(fit_loop, loader)
        if fit_loop.restarting and training.counted:
            FittingEpochs().over(training.reader).recount_resumed(training)
