"""Lightning's resume under the settings that change how it counts. One process is enough."""

from itertools import product

import lightning
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from on_ranks.lightning_parts import Recorder, SaveEverywhere, trainer
from shardeck import DataLoader, DistributedSampler
from shardeck.integrations.lightning import ElasticResume

RELOAD = {"reload_dataloaders_every_n_epochs": 1}


def loader(n=12, size=4, seed=0):
    return DataLoader(range(n), size, shuffle=True, seed=seed)


class Model(Recorder):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make(self.current_epoch)

    def training_step(self, batch):
        return super().training_step(batch[0] if isinstance(batch, list) else batch)


class FailAt(lightning.Callback):
    """Saves as `OnExceptionCheckpoint` does: with a batch fetched, but not trained on."""

    def __init__(self, step):
        self.step = step

    def on_before_backward(self, trainer, *_):
        if trainer.global_step == self.step:
            raise OSError("preempted")

    def on_exception(self, trainer, *_):
        trainer.save_checkpoint(f"failed-{self.step}.ckpt")


def fit(make, checkpoint=None, **options):
    model, validation = Model(make), DataLoader(range(2), 2)
    trainer(strategy="auto", **options).fit(model, None, validation, ckpt_path=checkpoint)
    return model.trained


def assert_every_checkpoint_resumes(make, settings, callbacks=()):
    per_epoch = settings.get("limit_train_batches", 3)
    for limit in ({"max_epochs": 4}, {"max_steps": 4 * per_epoch}):
        saver, options = SaveEverywhere("any"), settings | limit
        whole = fit(make, callbacks=[saver], **options)
        saved = {path: step for path, step in saver.saved if per_epoch < step <= 2 * per_epoch}
        for step in range(per_epoch, 2 * per_epoch):
            with pytest.raises(OSError, match="preempted"):
                fit(make, callbacks=[FailAt(step)], **options)
            saved[f"failed-{step}.ckpt"] = step
        for path, step in saved.items():
            rest = fit(make, path, callbacks=list(callbacks), **options)
            assert rest == whole[step:], (path, options)


def check_settings_that_change_the_count():
    changes = ({}, RELOAD, {"limit_train_batches": 2}, {"val_check_interval": 2})
    for settings, callbacks in product(changes, ((), [ElasticResume()])):
        assert_every_checkpoint_resumes(lambda _: loader(), settings, callbacks)


def check_several_loaders():
    for other in (12, 8):
        assert_every_checkpoint_resumes(lambda _, n=other: [loader(), loader(n, seed=1)], {})
    with pytest.raises(ValueError, match="With several loaders"):
        fit(lambda _: [loader(size=2), loader(8, 2, 1)], "any-batch-4.ckpt", max_epochs=4)


def check_new_data_in_each_epoch():
    def make(epoch):
        return loader(seed=epoch)

    whole = fit(make, callbacks=[SaveEverywhere("new")], max_epochs=3, **RELOAD)
    for path in ("new-batch-3.ckpt", "new-validation-3.ckpt", "new-epoch-3.ckpt"):
        with pytest.warns(UserWarning, match="does not continue the checkpoint's data"):
            assert fit(make, path, max_epochs=3, **RELOAD) == whole[3:]


def check_a_hook_may_peek():
    class Peek(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            assert isinstance(next(iter(trainer.train_dataloader)), torch.Tensor)

    with pytest.warns(UserWarning, match="keeps being abandoned"):
        peeked = fit(lambda _: loader(), callbacks=[Peek()], max_epochs=2)
    assert peeked == fit(lambda _: loader(), max_epochs=2)


def check_torchdatas_loader_warns_under_max_steps():
    def make(_):
        return StatefulDataLoader(range(12), 4, sampler=DistributedSampler(12))

    whole = fit(make, callbacks=[SaveEverywhere("stateful")], max_epochs=2)
    assert fit(make, "stateful-batch-4.ckpt", max_epochs=2) == whole[4:]
    with pytest.warns(UserWarning, match="can skip an epoch"):
        fit(make, "stateful-batch-4.ckpt", max_steps=6)
