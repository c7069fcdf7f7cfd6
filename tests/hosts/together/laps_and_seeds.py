"""Laps and sample seeds, through accelerate, Fabric and Lightning's Trainer."""

from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from support.corpora import megatron, numbered
from support.for_workers import NoisyPairs, input_ids
from support.ranks import everyone, world
from support.streams import flatten
from torch.utils.data import DataLoader as TorchLoader

from hosts.accelerate.parts import accelerator_with
from hosts.lightning.parts import Recorder, trainer
from shardeck import Corpus, DataLoader, DistributedSampler, Permutation, Sequences
from shardeck.integrations.accelerate import prepare


def twice(loader):
    return [flatten(batch.tolist() for batch in loader) for _ in range(2)]


def plain(loader, **configuration):
    return twice(accelerator_with(**configuration).prepare(loader))


def helper(loader, **configuration):
    return twice(prepare(accelerator_with(**configuration), loader))


def fabric(loader):
    host = lightning.Fabric(accelerator="cpu", devices=world(), strategy="ddp")
    host.launch()
    return twice(host.setup_dataloaders(loader))


def fitted(loader, **options):
    model = Recorder()
    trainer(max_epochs=2, **options).fit(model, loader)
    rows = flatten(model.trained)
    return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]


def joined(epochs):
    return [sorted(flatten(shares)) for shares in zip(*everyone(epochs), strict=True)]


def check_each_epoch_is_a_lap():
    prefix = Path(f"corpus{dist.get_rank()}")
    data = Sequences(Corpus(megatron(prefix, numbered([3, 5, 8, 9] * 4))), 8)
    assert len(data) == 12

    def lap(number):
        spans = (data.spans(index, number) for index in range(12))
        return sorted(flatten(data.corpus[d][a:b].tolist() for d, a, b in s)[:-1] for s in spans)

    assert lap(0) != lap(1)
    cutting = [partial(plain, **{name: True}) for name in ("split_batches", "dispatch_batches")]
    for host in (plain, *cutting, helper, fabric, fitted):
        for make, workers in ((DataLoader, 0), (DataLoader, 1), (TorchLoader, 0)):
            sampler = DistributedSampler(12 if make is DataLoader else data)
            loader = make(data, 2, sampler=sampler, collate_fn=input_ids, num_workers=workers)
            assert joined(host(loader)) == [lap(0), lap(1)], (host, make, workers)


def seeded(**options):
    return DataLoader(NoisyPairs(), batch_size=2, seed_samples=True, **options)


def check_sample_seeds_survive():
    alone = twice(seeded(shuffle=True, num_replicas=1))
    assert [row[0] for row in alone[1]] == list(Permutation(12, 0, 1))
    for host in (helper, partial(helper, split_batches=True), fabric, fitted):
        for workers in (0, 1):
            found = joined(host(seeded(shuffle=True, num_workers=workers)))
            assert found == list(map(sorted, alone)), (host, workers)


def check_sample_seeds_survive_lightnings_rebuilt_loaders():
    class FromHooks(Recorder):
        def predict_dataloader(self):
            return seeded()

    alone = twice(seeded(num_replicas=1))
    for model, loader in (
        (Recorder(), seeded()),
        (Recorder(), seeded(num_workers=1)),
        (FromHooks(), None),
    ):
        assert joined([torch.cat(trainer().predict(model, loader)).tolist()]) == alone[:1]
    overfitted = joined(fitted(seeded(shuffle=True), overfit_batches=1))
    assert overfitted == [epoch[: 2 * world()] for epoch in alone]


def check_accelerates_own_loader_refuses_sample_seeds():
    accelerator = accelerator_with()
    for replace in (accelerator.prepare, accelerator.skip_first_batches):
        with pytest.raises(ValueError, match=r"lose seed_samples=True.*accelerate\.prepare"):
            replace(seeded())
