"""Lightning's resume under the settings that change how it counts. One process is enough."""

import os
from functools import partial
from itertools import product
from unittest.mock import patch

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from support.for_workers import input_ids
from support.processes import TESTS
from support.streams import flatten
from torch.utils.data import DataLoader as TorchLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from hosts.lightning.parts import Recorder, SaveEverywhere, trainer
from shardeck import (
    Corpus,
    DataLoader,
    DistributedBatchSampler,
    DistributedSampler,
    Permutation,
    ScheduledBatchSampler,
    Sequences,
    TokenBatchSampler,
)
from shardeck._implicit.lightning.host import check_names
from shardeck.integrations.lightning import ElasticResume

RELOAD = {"reload_dataloaders_every_n_epochs": 1}


def loader(n=12, size=4, seed=0):
    return DataLoader(range(n), size, shuffle=True, seed=seed)


def other(make, n=12, size=4, **options):
    return make(range(n), size, sampler=DistributedSampler(n), **options)


def epochs(n, *numbers):
    return flatten(Permutation(n, 0, epoch) for epoch in numbers)


class Model(Recorder):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make(self.current_epoch)

    def training_step(self, batch):
        first = batch[0] if isinstance(batch, list) else batch
        return super().training_step(torch.zeros(0) if first is None else first)


class Estimating(Model):
    """It makes Lightning set the loader up before it restores its counts."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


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


def assert_every_checkpoint_resumes(make, settings, per_epoch=3):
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
            rest = fit(make, path, **options)
            assert rest == whole[step:], (path, options)


def check_settings_that_change_the_count():
    for settings in ({}, RELOAD, {"limit_train_batches": 2}, {"val_check_interval": 2}):
        assert_every_checkpoint_resumes(lambda _: loader(), settings)


def check_other_makes_of_loader_resume():
    for make in (TorchLoader, StatefulDataLoader):
        assert_every_checkpoint_resumes(lambda _, make=make: other(make), {})
    batches = partial(DistributedBatchSampler, batch_size=4)
    assert_every_checkpoint_resumes(
        lambda _: StatefulDataLoader(range(12), batch_sampler=batches(DistributedSampler(12))), {}
    )
    assert_every_checkpoint_resumes(lambda _: [other(TorchLoader, 8), loader(20)], {}, 5)


def check_other_makes_of_loader_resume_with_workers():
    """Lightning starts their workers before it sets the epoch."""
    for make, options in ((TorchLoader, {}), (StatefulDataLoader, {"snapshot_every_n_steps": 2})):
        make = partial(other, make, num_workers=1, **options)
        saver = SaveEverywhere("eager")
        whole = fit(lambda _, make=make: make(), callbacks=[saver], max_steps=6)
        assert flatten(whole) == epochs(12, 0, 1)
        for hook, step in (("epoch", 3), ("batch", 4)):
            rest = fit(lambda _, make=make: make(), f"eager-{hook}-{step}.ckpt", max_steps=6)
            assert rest == whole[step:], (make, hook)


def check_our_loader_takes_over_from_another_make():
    whole = fit(lambda _: other(StatefulDataLoader), callbacks=[SaveEverywhere("td")], max_epochs=2)
    for make in (partial(loader, size=2), partial(other, StatefulDataLoader, size=2)):
        rest = fit(lambda _, make=make: make(), "td-batch-4.ckpt", max_epochs=2)
        assert flatten(rest) == flatten(whole[4:])
    fit(lambda _: other(TorchLoader), callbacks=[SaveEverywhere("bare")], max_epochs=2)
    assert fit(lambda _: loader(), "bare-epoch-3.ckpt", max_epochs=2) == whole[3:]
    with pytest.raises(ValueError, match=r"kept no position.*loader\.set_epoch\(1\)"):
        fit(lambda _: loader(), "bare-batch-4.ckpt", max_epochs=2)
    advised = loader()
    advised.set_epoch(1)
    assert fit(lambda _: advised, "bare-batch-4.ckpt", max_epochs=2) == whole[3:]


def check_several_loaders():
    for other in (12, 8):
        assert_every_checkpoint_resumes(lambda _, n=other: [loader(), loader(n, seed=1)], {})
    rest = fit(lambda _: [loader(size=2), loader(8, 2, 1)], "any-batch-4.ckpt", max_epochs=3)
    assert flatten(rest) == epochs(12, 1, 2)[4:]
    plain = TorchLoader(range(12), 2)
    fit(lambda _: [loader(size=2), plain], callbacks=[SaveEverywhere("mixed")], max_epochs=1)
    with pytest.raises(ValueError, match="With several loaders, resume at the batch sizes"):
        fit(lambda _: [loader(size=1), TorchLoader(range(12))], "mixed-batch-2.ckpt", max_epochs=1)
    rest = fit(lambda _: [loader(size=2), plain], "mixed-batch-2.ckpt", max_epochs=1)
    assert flatten(rest) == epochs(12, 0)[4:]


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
        assert_every_checkpoint_resumes(lambda _: [loader(8, seed=1), loader(20)], settings, 5)


def check_other_ways_to_combine_loaders():
    for mode, sizes, steps in (("min_size", (20, 12), 3), ("max_size", (8, 16), 4)):

        def make(_, mode=mode, sizes=sizes):
            return CombinedLoader([loader(size) for size in sizes], mode)

        assert_every_checkpoint_resumes(make, {}, steps)


def check_a_dataset_that_grows():
    def make(epoch):
        return loader(8 if epoch == 0 else 12)

    saver = SaveEverywhere("grows")
    whole = fit(make, callbacks=[saver], max_epochs=3, **RELOAD)
    assert len(whole) == 2 + 3 + 3
    for path, step in saver.saved:
        assert fit(make, path, max_epochs=3, **RELOAD) == whole[step:]


def check_another_batch_size_after_the_steps_were_estimated():
    whole = fit(lambda _: loader(24), callbacks=[SaveEverywhere("estimated")], max_epochs=3)
    for step, size in product((2, 8), (4, 2, 8)):
        model = Estimating(lambda _, size=size: loader(24, size))
        trainer(strategy="auto", max_epochs=3).fit(model, ckpt_path=f"estimated-batch-{step}.ckpt")
        assert flatten(model.trained) == flatten(whole[step:])


def check_a_resume_after_max_steps_finishes_the_epoch():
    def of_the_epoch(epoch):
        return loader(100, 10, seed=epoch)

    same, own = epochs(100, 0, 1), epochs(100, 0) + list(Permutation(100, 1, 1))
    cases = [(lambda _: loader(100, 10), {}, same), (of_the_epoch, RELOAD, own)]
    cases += [
        (lambda _, m=m: other(m, 100, 10), {}, same) for m in (TorchLoader, StatefulDataLoader)
    ]
    for make, settings, order in cases:
        stopped = trainer(strategy="auto", max_steps=4, callbacks=[SaveEverywhere("s")], **settings)
        stopped.fit(Model(make))
        stopped.save_checkpoint("stopped.ckpt")
        limits = (({"max_epochs": 1}, 100), ({"max_epochs": 2}, 200), ({"max_steps": 20}, 200))
        for path, kind in (("stopped", Model), ("s-epoch-4", Model), ("stopped", Estimating)):
            for limit, total in limits:
                model, resumed = kind(make), trainer(strategy="auto", **limit, **settings)
                resumed.fit(model, ckpt_path=f"{path}.ckpt")
                assert flatten(model.trained) == order[40:total], (path, kind, limit, settings)
                assert resumed.current_epoch == total // 100


def check_one_trainer_that_is_fitted_again_goes_on():
    makes = (
        partial(loader, 40),
        partial(other, TorchLoader, 40),
        partial(DataLoader, range(40), 4),
    )
    for make, is_shared, callbacks in product(makes, (True, False), ([], [ElasticResume()])):
        shared, again = make(), trainer(strategy="auto", max_steps=1, callbacks=callbacks)
        model = Model(lambda _, kept=is_shared and shared, make=make: kept or make())
        for steps in (4, 8, 8, 10, 13, 20):
            again.fit_loop.epoch_loop.max_steps = steps
            again.fit(model, None, DataLoader(range(2), 2))
        order = [*range(40)] * 2 if make is makes[2] else epochs(40, 0, 1)
        assert flatten(model.trained) == order, (make, is_shared)
        assert (again.current_epoch, model.validated_after) == (2, [10, 20])


def check_one_trainer_that_is_given_other_data():
    model, again, first = Recorder(), trainer(strategy="auto", max_steps=1), loader(40)
    for steps, data in ((2, first), (5, loader(24)), (7, first)):
        again.fit_loop.epoch_loop.max_steps = steps
        again.fit(model, data)
    assert flatten(model.trained) == epochs(40, 0)[:8] + epochs(24, 1)[:12] + epochs(40, 0)[8:16]


def check_a_fit_after_an_error_tries_the_batch_again():
    shared, failing, model = loader(), FailAt(4), Recorder()
    again = trainer(strategy="auto", max_epochs=2, callbacks=[failing])
    with pytest.raises(OSError, match="preempted"):
        again.fit(model, shared)
    failing.step = None
    model.trained.pop()
    again.fit(model, shared)
    assert flatten(model.trained) == epochs(12, 0, 1)


def check_a_new_trainer_goes_on_where_the_last_one_stopped():
    for shared in (loader(40), other(TorchLoader, 40), other(TorchLoader, 40, num_workers=1)):
        train = partial(fit, lambda _, shared=shared: shared)
        train(fast_dev_run=True)
        trained = train(max_steps=2, callbacks=[SaveEverywhere("again")]) + train(max_steps=9)
        trained += train(max_epochs=1) + train(max_epochs=1)
        assert flatten(trained) == epochs(40, 0, 1, 2)
        assert train("again-batch-2.ckpt", max_steps=4) == trained[2:4]
        shared.sampler.set_epoch(0)
        assert train(max_steps=2) == trained[:2]
    plain = DataLoader(range(40), 4)
    assert fit(lambda _: plain, max_steps=2) == fit(lambda _: plain, max_steps=2)


def check_a_new_trainer_whose_loaders_are_at_odds():
    used, new = loader(), loader(seed=1)
    fit(lambda _: used, max_steps=1)
    with pytest.raises(ValueError, match=r"from batch 0 .* from batch 1.*call set_epoch on each"):
        fit(lambda _: [used, new], max_epochs=1)
    used.set_epoch(1), new.set_epoch(0)
    assert flatten(fit(lambda _: [used, new], max_epochs=1)) == epochs(12, 1)


def check_a_hook_may_choose_the_epoch():
    class Choose(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            shared.set_epoch(5 + trainer.current_epoch)

    shared = loader()
    fit(lambda _: shared, max_steps=2)
    assert flatten(fit(lambda _: shared, callbacks=[Choose()], max_epochs=2)) == epochs(12, 5, 6)


def check_limited_epochs_each_have_a_new_order():
    for limit, rows in ((1, 4), (3, 12), (0.5, 20)):
        shared = loader(40)
        train = partial(fit, lambda _, shared=shared: shared, limit_train_batches=limit)
        trained = train(max_epochs=2) + train(max_steps=rows // 4 + 1)
        heads = flatten(epochs(40, epoch)[:rows] for epoch in range(3))
        assert flatten(trained) == heads + epochs(40, 3)[:4]


def check_the_tuner_leaves_no_trace():
    class Tunable(Model):
        lr, batch_size, validation_step = 0.1, 4, None

    class Later(LearningRateFinder):
        def on_fit_start(self, *_): ...

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                before = len(model.trained)
                self.lr_find(trainer, model)
                del model.trained[before:]

    shared, tuned = loader(40), trainer(strategy="auto", max_epochs=2)
    model = Tunable(lambda _: shared)
    Tuner(tuned).scale_batch_size(model, max_trials=1)
    Tuner(tuned).lr_find(model, num_training=3, update_attr=False)
    model.trained.clear()
    tuned.fit(model)
    assert flatten(model.trained) == epochs(40, 0, 1)
    shared, finder = loader(40), Later(num_training_steps=3, update_attr=False)
    model = Tunable(lambda _: shared)
    trainer(strategy="auto", max_epochs=3, callbacks=[finder]).fit(model)
    assert flatten(model.trained)[:80] == epochs(40, 0, 1)


def check_a_loader_with_no_seed_follows_seed_everything():
    def iterate(loader):
        return flatten(
            b.tolist() for b in lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
        )

    def train(loader):
        return flatten(fit(lambda _: loader, max_epochs=1))

    with patch.dict(os.environ):
        for run, seed in product((train, iterate), (1, 2)):
            lightning.seed_everything(seed)
            for unseeded in (DataLoader(range(12), shuffle=True), other(TorchLoader)):
                assert run(unseeded) == list(Permutation(12, seed))
            assert run(loader(seed=0)) == epochs(12, 0)
            assert run(DataLoader(range(12))) == list(range(12))


def check_a_resume_keeps_the_saved_seed():
    def make(_):
        return DataLoader(range(12), 4, shuffle=True)

    with patch.dict(os.environ):
        lightning.seed_everything(1)
        whole = fit(make, callbacks=[SaveEverywhere("seeded")], max_epochs=3, **RELOAD)
        lightning.seed_everything(2)
        for path, step in (("seeded-batch-2.ckpt", 2), ("seeded-epoch-3.ckpt", 3)):
            assert fit(make, path, max_epochs=3, **RELOAD) == whole[step:]


def check_a_resume_on_other_data_is_refused():
    whole = fit(lambda _: loader(), callbacks=[SaveEverywhere("old")], max_epochs=2)
    for hook, limit in product(("batch", "epoch"), ({"max_epochs": 2}, {"max_steps": 7})):
        path = f"old-{hook}-3.ckpt"
        assert fit(lambda _: loader(), path, **limit)[:3] == whole[3:]
        with pytest.raises(ValueError, match=r"16.*reload_dataloaders_every_n_epochs=1"):
            fit(lambda _: loader(16), path, **limit)
        assert flatten(fit(lambda _: loader(16), path, **limit, **RELOAD)) == epochs(16, 1)
    with pytest.raises(ValueError, match="16"):
        fit(lambda _: loader(16), "old-batch-2.ckpt", max_epochs=2, **RELOAD)


def check_a_resume_on_another_corpus_of_the_same_size_is_refused():
    def over(name, first):
        corpus = Corpus.write(name, [range(first, first + 49)], "uint16")
        return lambda _: DataLoader(Sequences(corpus, 4), 4, shuffle=True, collate_fn=input_ids)

    old, new = over("old", 0), over("new", 100)
    whole = fit(old, callbacks=[SaveEverywhere("corpus")], max_epochs=2)
    assert fit(old, "corpus-epoch-3.ckpt", max_epochs=2) == whole[3:]
    with pytest.raises(ValueError, match=r"other data.*reload_dataloaders_every_n_epochs=1"):
        fit(new, "corpus-epoch-3.ckpt", max_epochs=2)
    assert fit(new, "corpus-epoch-3.ckpt", max_epochs=2, **RELOAD) == fit(new, max_epochs=2)[3:]


def check_a_scheduled_run_goes_on():
    def make(_=None):
        batches = ScheduledBatchSampler(
            DistributedSampler(40), 4, global_batch_size=4, num_updates=9
        )
        return DataLoader(range(40), batch_sampler=batches)

    shared, whole = make(), fit(make, max_steps=9)
    fit(lambda _: shared, fast_dev_run=2)
    first = fit(lambda _: shared, max_steps=4, callbacks=[SaveEverywhere("run")])
    assert first + fit(lambda _: shared, max_steps=3) == whole[:7]
    assert fit(make, "run-epoch-4.ckpt", max_epochs=1) == whole[4:]


def check_checkpoints_of_every_release_resume():
    """Each ran under `seed_everything(7)` and with no seed of its own, which gave seed 0."""
    paths = sorted((TESTS / "fixtures/checkpoints/lightning").glob("*.ckpt"))
    assert len(paths) == 6
    with patch.dict(os.environ):
        lightning.seed_everything(7)
        for path, limit in product(paths, ({"max_epochs": 2}, {"max_steps": 20})):
            rest = fit(lambda _: DataLoader(range(100), 10, shuffle=True), path, **limit)
            step = int(path.stem.rpartition("-")[2])
            assert flatten(rest) == epochs(100, 0, 1)[10 * step :], (path, limit)


def check_a_renamed_function_is_refused():
    check_names.cache_clear()
    renamed = patch("lightning.pytorch.loops.fit_loop._FitLoop", object)
    with renamed, pytest.raises(RuntimeError, match=r"has no .*setup_data.*install lightning 2.6"):
        fit(lambda _: loader(), max_epochs=1)
    assert flatten(fit(lambda _: loader(), max_epochs=1)) == epochs(12, 0)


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
        assert fit(make, path, max_epochs=3, **RELOAD) == whole[3:]
        assert fit(make, path, max_steps=9, **RELOAD) == whole[3:]


def check_a_hook_may_peek():
    class Peek(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            assert isinstance(next(iter(trainer.train_dataloader)), torch.Tensor)

    peeked = fit(lambda _: loader(), callbacks=[Peek()], max_epochs=2)
    assert flatten(peeked) == epochs(12, 0, 1)
