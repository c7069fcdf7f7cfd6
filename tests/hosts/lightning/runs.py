"""Lightning's Trainer and Fabric."""

import os
from itertools import islice, product
from unittest.mock import patch

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from support.ranks import assert_stream, everyone, steps_of, world
from support.streams import LENGTHS, SAMPLERS, SIZE, flatten, global_order
from torch.utils.data import DataLoader as TorchLoader

import shardeck
from hosts.lightning.parts import Recorder, SaveEverywhere, trainer
from shardeck import DataLoader, DistributedBatchSampler, DistributedSampler
from shardeck.integrations.lightning import ElasticResume


def loader_of(kind="shuffle", size=4, **options):
    return DataLoader(range(SIZE), size, sampler=SAMPLERS[kind](), **options)


def fit(loader, checkpoint=None, validation=None, **options):
    model = Recorder()
    trainer(**options).fit(model, loader, validation, ckpt_path=checkpoint)
    return model


def assert_epochs(trained, orders, global_batch):
    for order in orders:
        steps = -(-len(order) // global_batch)
        assert_stream(steps_of(trained[:steps]), order, global_batch)
        trained = trained[steps:]
    assert trained == []


def check_fit_with_every_sampler():
    for kind, make in SAMPLERS.items():
        model = fit(
            loader_of(kind),
            validation=DataLoader(range(9), 2),
            max_epochs=2,
            num_sanity_val_steps=2,
        )
        assert_epochs(model.trained, [global_order(kind, epoch) for epoch in range(2)], 4 * world())
        bare = fit(TorchLoader(range(SIZE), 4, sampler=make()), max_epochs=2)
        assert_epochs(bare.trained, [global_order(kind, epoch) for epoch in range(2)], 4 * world())


def check_validate_and_predict():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            written.append(prediction.tolist() == list(indices))

    class FromHook(Recorder):
        def predict_dataloader(self):
            return DataLoader(range(1013), batch_size=8, drop_last=True)

    model, loader, written = Recorder(), DataLoader(range(1013), 8), []
    trainer().validate(model, loader, verbose=False)
    assert shardeck.gather(flatten(model.validated), loader) == list(range(1013))
    for predictions in (
        trainer().predict(FromHook()),
        trainer().predict(model, TorchLoader(range(1013), 8, sampler=DistributedSampler(1013))),
        trainer(callbacks=[Writer()]).predict(model, loader),
    ):
        assert sorted(flatten(everyone(torch.cat(predictions).tolist()))) == list(range(1013))
    assert written == [True] * len(predictions)
    assert shardeck.gather(torch.cat(predictions), loader).tolist() == list(range(1013))


def check_resume_from_every_kind_of_checkpoint():
    per_epoch, validation = len(loader_of("mixture", 8)), DataLoader(range(6), 3)
    for limit in ({"max_epochs": 3}, {"max_steps": 3 * per_epoch}):
        saver = SaveEverywhere("any")
        whole = fit(loader_of("mixture", 8), None, validation, callbacks=[saver], **limit).trained
        for path, step in (saved for saved in saver.saved if per_epoch < saved[1] <= 2 * per_epoch):
            rest = fit(loader_of("mixture", 8), path, validation, **limit).trained
            assert rest == whole[step:], (path, limit)


def check_resume_with_workers():
    saver = SaveEverywhere("workers")
    whole = fit(loader_of(num_workers=1), callbacks=[saver], max_epochs=2).trained
    for persistent, (hook, step) in product(
        (False, True), (("batch", 2), ("epoch", len(whole) // 2))
    ):
        loader = loader_of(num_workers=1, persistent_workers=persistent)
        assert fit(loader, f"workers-{hook}-{step}.ckpt", max_epochs=2).trained == whole[step:]


def check_resume_at_another_batch_size():
    saver, validation = SaveEverywhere("elastic"), DataLoader(range(6), 3)
    fit(loader_of(size=6), None, validation, callbacks=[saver], max_epochs=1)
    for (path, step), size in product(saver.saved, (3, 12)):
        model = fit(loader_of(size=size), path, validation, max_epochs=2)
        rest = global_order("shuffle")[step * 6 * world() :]
        assert_epochs(model.trained, [rest, global_order("shuffle", 1)], size * world())
        ends = [-(-len(rest) // (size * world()))] * bool(rest) + [len(model.trained)]
        assert [after for after in model.validated_after if after] == ends, (path, size)


def check_a_run_stopped_in_mid_epoch():
    stopped = trainer(max_steps=2)
    stopped.fit(Recorder(), loader_of())
    stopped.save_checkpoint("stopped.ckpt")
    orders = [global_order("shuffle")[8 * world() :], global_order("shuffle", 1)]
    limits = ({"max_epochs": 2}, {"max_steps": 2 * len(loader_of())})
    for limit, callbacks in zip(limits, ([], [ElasticResume()]), strict=True):
        model = fit(loader_of(), "stopped.ckpt", callbacks=callbacks, **limit)
        assert_epochs(model.trained, orders, 4 * world())


def check_ranks_with_seeds_of_their_own():
    def unseeded(**seed):
        return DataLoader(range(SIZE), 4, shuffle=True, **seed)

    def iterate(batches):
        assert_epochs([batch.tolist() for batch in batches], [order], 4 * world())

    fabric = lightning.Fabric(accelerator="cpu", devices=world(), strategy="ddp")
    fabric.launch()
    order = list(shardeck.Permutation(SIZE, 1337))
    with patch.dict(os.environ):
        lightning.seed_everything(1337)
        early = fabric.setup_dataloaders(unseeded())
        lightning.seed_everything(1337 + dist.get_rank())
        iterate(early)
        assert_epochs(fit(unseeded(), max_epochs=1).trained, [order], 4 * world())
        iterate(fabric.setup_dataloaders(unseeded(seed=1337)))
        late = fabric.setup_dataloaders(unseeded())
        try:
            refusal = next(iter(late)) is None
        except ValueError as error:
            refusal = "one seed= for all" in str(error)
        assert any(everyone(refusal))


def check_a_remixed_history_survives_a_resume_between_epochs():
    def remixed():
        return DataLoader(range(SIZE), 4, sampler=shardeck.MixtureSampler([40, 13], [5, 1], 71))

    loader, saver = remixed(), SaveEverywhere("remixed")
    before = loader_of("mixture")
    loader.load_state_dict(before.state_dict() | {"position": 30}, remix=True)
    loader.batch_sampler.seek(0)
    whole = fit(loader, callbacks=[saver], max_epochs=3).trained
    step = 2 * len(loader)
    assert fit(remixed(), f"remixed-epoch-{step}.ckpt", max_epochs=3).trained == whole[step:]


def check_token_batches():
    def loader(kind="shuffle", **options):
        batches = shardeck.TokenBatchSampler(SAMPLERS[kind](), LENGTHS, 60, **options)
        return DataLoader(range(SIZE), batch_sampler=batches)

    with pytest.raises(ValueError, match="steps_per_epoch"):
        fit(loader(), max_epochs=1, reload_dataloaders_every_n_epochs=1)
    with pytest.raises(ValueError, match="shuffle=False"):
        fit(loader_of(), None, loader(), max_epochs=1)
    whole = fit(
        loader(steps_per_epoch=3), callbacks=[SaveEverywhere("tokens")], max_epochs=2
    ).trained
    assert fit(loader(steps_per_epoch=3), "tokens-batch-4.ckpt", max_epochs=2).trained == whole[4:]
    predictions = torch.cat(trainer().predict(Recorder(), loader("sequence"))).tolist()
    assert sorted(flatten(everyone(predictions))) == list(range(SIZE))


def check_limited_and_overfitted_epochs():
    model = fit(loader_of(), limit_train_batches=2, max_epochs=4)
    assert_epochs(
        model.trained, [global_order("shuffle", e)[: 8 * world()] for e in range(4)], 4 * world()
    )
    model = fit(DataLoader(range(SIZE), 4, shuffle=True, seed=3), overfit_batches=2, max_epochs=2)
    assert_epochs(model.trained, [list(range(8 * world()))] * 2, 4 * world())


def check_torchs_loader_over_our_batch_sampler():
    loader = TorchLoader(
        range(SIZE), batch_sampler=DistributedBatchSampler(DistributedSampler(SIZE), 4)
    )
    with pytest.raises(TypeError, match=r"use shardeck\.DataLoader"):
        fit(loader, max_epochs=1)
    model = fit(loader, use_distributed_sampler=False, max_epochs=2)
    assert_epochs(
        model.trained, [global_order("shuffle", epoch) for epoch in range(2)], 4 * world()
    )


def check_a_one_device_trainer_reads_everything_and_leaves_no_trace():
    class Counting(Recorder):
        def on_validation_start(self):
            self.replicas = loader.sampler.num_replicas

    loader = DataLoader(range(9), 2)
    if dist.get_rank() == 0:
        model = Counting()
        trainer(devices=1, strategy="auto").validate(model, loader, verbose=False)
        assert (flatten(model.validated), model.replicas) == (list(range(9)), 1)
    assert_stream(steps_of(loader), list(range(9)), 2 * world())


def check_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=world(), strategy="ddp")
    fabric.launch()
    for loader in (loader_of(), TorchLoader(range(SIZE), 4, sampler=DistributedSampler(SIZE))):
        wrapped = fabric.setup_dataloaders(loader)
        assert_epochs(
            [*wrapped, *wrapped], [global_order("shuffle", e) for e in range(2)], 4 * world()
        )
        loader.sampler.set_epoch(7)
        assert_epochs(list(wrapped), [global_order("shuffle", 7)], 4 * world())
    for epoch, steps, workers in ((0, 2, 0), (1, 2, 1), (0, 99, 0), (2, 99, 0)):
        loader = loader_of(num_workers=workers)
        loader.set_epoch(epoch)
        taken = len(list(islice(fabric.setup_dataloaders(loader), steps)))
        fabric.save("fabric.ckpt", {"loader": loader})
        loader = loader_of(num_workers=workers)
        wrapped = fabric.setup_dataloaders(loader)
        fabric.load("fabric.ckpt", {"loader": loader})
        rest = global_order("shuffle", epoch)[taken * 4 * world() :]
        orders = [rest] * bool(rest) + [global_order("shuffle", epoch + ahead) for ahead in (1, 2)]
        assert_epochs(flatten(wrapped for _ in orders), orders, 4 * world())
