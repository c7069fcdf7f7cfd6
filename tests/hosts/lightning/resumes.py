"""Lightning's resume under the settings that change how it counts. One process is enough."""

import os
from contextlib import nullcontext
from itertools import product
from unittest.mock import patch

import lightning
import pytest
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities import CombinedLoader
from support.streams import flatten
from torchdata.stateful_dataloader import StatefulDataLoader

from hosts.lightning.parts import Recorder, SaveEverywhere, trainer
from shardeck import DataLoader, DistributedSampler, MixtureSampler, Permutation, TokenBatchSampler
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
        first = batch[0] if isinstance(batch, list) else batch
        return super().training_step(torch.zeros(0) if first is None else first)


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


def assert_every_checkpoint_resumes(make, settings, callbacks=(), per_epoch=3):
    per_epoch = settings.get("limit_train_batches", per_epoch)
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


def check_a_short_loader_has_a_new_order_in_each_lap():
    for long, settings in ((60, {}), (28, {}), (28, RELOAD)):
        steps = long // 4

        def make(_, long=long):
            return [loader(12, seed=1), loader(long)]

        whole = fit(make, max_epochs=4, **settings)
        laps = -(-steps // 3)
        for epoch in range(4):
            order = flatten(Permutation(12, 1, epoch * laps + lap) for lap in range(laps))
            assert flatten(whole[epoch * steps :][:steps]) == order[:long]
    for settings in ({}, RELOAD):
        assert_every_checkpoint_resumes(lambda _: [loader(8, seed=1), loader(20)], settings, (), 5)


def check_other_ways_to_combine_loaders():
    for mode, sizes, steps in (("min_size", (20, 12), 3), ("max_size", (8, 16), 4)):

        def make(_, mode=mode, sizes=sizes):
            return CombinedLoader([loader(size) for size in sizes], mode)

        assert_every_checkpoint_resumes(make, {}, (), steps)


def check_a_dataset_that_grows():
    def make(epoch):
        return loader(8 if epoch == 0 else 12)

    saver = SaveEverywhere("grows")
    whole = fit(make, callbacks=[saver], max_epochs=3, **RELOAD)
    assert len(whole) == 2 + 3 + 3
    for path, step in saver.saved:
        for callbacks in ([], [ElasticResume()]):
            is_between = pytest.warns(UserWarning, match="does not continue the checkpoint's data")
            with is_between if step == 2 else nullcontext():
                assert fit(make, path, callbacks=callbacks, max_epochs=3, **RELOAD) == whole[step:]


def check_elastic_resume_after_the_steps_were_estimated():
    class Estimating(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches > 0
            return super().configure_optimizers()

    whole = fit(lambda _: loader(24), callbacks=[SaveEverywhere("estimated")], max_epochs=3)
    for step, size in product((2, 8), (4, 2, 8)):
        model = Estimating(lambda _, size=size: loader(24, size))
        resumed = trainer(strategy="auto", callbacks=[ElasticResume()], max_epochs=3)
        resumed.fit(model, ckpt_path=f"estimated-batch-{step}.ckpt")
        assert flatten(model.trained) == flatten(whole[step:])


def check_an_ignored_seed_everything_is_warned_of():
    def iterate(loader):
        list(lightning.Fabric(accelerator="cpu").setup_dataloaders(loader))

    def train(loader):
        fit(lambda _: loader, max_epochs=1)

    with patch.dict(os.environ):
        for run in (train, iterate):
            lightning.seed_everything(0)
            run(DataLoader(range(8), shuffle=True))
            lightning.seed_everything(2)
            run(DataLoader(range(8), shuffle=True, seed=0))
            run(DataLoader(range(8)))
            for unseeded in (
                DataLoader(range(8), shuffle=True),
                torch.utils.data.DataLoader(range(8), sampler=MixtureSampler([4, 4], [1, 1])),
            ):
                with pytest.warns(UserWarning, match=r"seed_everything\(2\) does not change"):
                    run(unseeded)


def check_a_new_trainer_that_repeats_batches_is_warned_of():
    shared = loader(40)
    fit(lambda _: shared, fast_dev_run=True)
    first = fit(lambda _: shared, max_steps=2, callbacks=[SaveEverywhere("again")])
    with pytest.warns(UserWarning, match="a new Trainer .* repeats the batches"):
        assert fit(lambda _: shared, max_steps=2) == first
    assert (
        flatten(fit(lambda _: shared, "again-batch-2.ckpt", max_steps=4))
        == list(Permutation(40))[8:16]
    )


def check_the_deepspeed_strategy_finds_a_batch_size():
    """The strategy itself needs a GPU, but this method of it does not."""

    class Asking(lightning.Callback):
        def on_fit_start(self, trainer, _):
            assert DeepSpeedStrategy._auto_select_batch_size(trainer.strategy) == 1

    batches = TokenBatchSampler(DistributedSampler(12), [5] * 12, 20, steps_per_epoch=3)
    tokens = DataLoader(range(12), batch_sampler=batches)
    assert len(fit(lambda _: tokens, callbacks=[Asking()], max_epochs=1)) == 3
    assert not hasattr(batches, "batch_size")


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
