"""A short run from a bucket under each host, in this process: its tokens, and who reads ahead."""

import gc
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support.corpora import npy
from support.for_workers import input_ids

from shardeck import Corpus, DataLoader, DistributedSampler, Sequences

pytestmark = pytest.mark.slow

ROWS = 4


@pytest.fixture(scope="module")
def opened(store, tmp_path_factory):
    """The same sequences from the bucket and from the disk."""
    path = npy(tmp_path_factory.mktemp("tokens") / "flat", [np.arange(8 * 32 + 1)])
    far = Corpus(store.bucket(path.parent).url(path.name), storage_options=store.storage_options)
    return [Sequences(corpus, 8, style="transformers") for corpus in (far, Corpus(path))]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gc.freeze()  # Trainers collect garbage, which would walk all that has been imported.
    yield
    gc.unfreeze()
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


def ours(data, shuffle=True, **options):
    return DataLoader(data, ROWS, shuffle, collate_fn=input_ids, **options)


def twice(loader):
    return [batch.tolist() for _ in range(2) for batch in loader]


def of_another_make(make, data):
    sampler = DistributedSampler(data)
    loader, batches = make(data, ROWS, sampler=sampler, collate_fn=input_ids), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches += [batch.tolist() for batch in loader]
    return batches


def torchs_loader(data, **options):
    return of_another_make(torch.utils.data.DataLoader, data)


def torchdatas_loader(data, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return of_another_make(StatefulDataLoader, data)


def plain_prepare(data, **options):
    from hosts.accelerate.parts import accelerator_with

    warns = pytest.warns(UserWarning, match=r"does not read ahead.*accelerate\.prepare")
    with nullcontext() if options else warns:
        return twice(accelerator_with().prepare(ours(data, **options)))


def helper(data, **options):
    from hosts.accelerate.parts import accelerator_with

    from shardeck.integrations.accelerate import prepare

    batches = twice(loader := prepare(accelerator_with(), ours(data, **options)))
    assert loader.read_stats()["requests"] > len(data)
    return batches


def trainer(data, prepares=False, **options):
    import transformers

    from shardeck.integrations.transformers import TrainerMixin

    class Recorder(torch.nn.Linear):
        def forward(self, input_ids, labels, shift_labels, position_ids, **_):
            batches.append(input_ids.tolist())
            return {"loss": self.weight.sum()}

    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(data, ROWS, shuffle=True, **options)
            return self.accelerator.prepare(loader) if prepares else loader

    class Mixed(TrainerMixin, Own if options or prepares else transformers.Trainer):
        pass

    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": ROWS, "num_train_epochs": 2, "data_seed": 0}
    batches, settings = [], transformers.TrainingArguments("run", use_cpu=True, **quiet, **sizes)
    Mixed(Recorder(1, 1), settings, train_dataset=data).train()
    return batches


def trainer_that_prepares(data, **options):
    return trainer(data, prepares=True, **options)


def lightning_trainer():
    import lightning
    from hosts.lightning.parts import QUIET, Recorder

    return lightning.Trainer(**QUIET, accelerator="cpu", devices=1, max_epochs=2), Recorder()


def fit(data, **options):
    host, model = lightning_trainer()
    host.fit(model, ours(data, **options))
    return model.trained


def predict(data, **options):
    """It builds the loader anew."""
    host, model = lightning_trainer()
    return [batch.tolist() for batch in host.predict(model, ours(data, False, **options))]


def fabric(data, **options):
    import lightning

    host = lightning.Fabric(accelerator="cpu", devices=1)
    return twice(host.setup_dataloaders(ours(data, **options)))


READING_AHEAD = [helper, trainer, trainer_that_prepares, fit, predict, fabric]


@pytest.mark.parametrize("options", [{}, {"read_ahead": 0}], ids=["default", "off"])
@pytest.mark.parametrize("host", [*READING_AHEAD, plain_prepare, torchs_loader, torchdatas_loader])
def test_a_run_from_a_bucket(store, opened, host, options):
    far, near = opened
    whole = DataLoader(near, ROWS, collate_fn=input_ids)
    expected = twice(whole)[: len(whole)] if host is predict else twice(ours(near))
    store.proxy.set(delay=0.02)
    assert host(far, **options) == expected
    at_once = store.proxy.counts().most_at_once
    rows = 1 if host is predict else ROWS  # Unshuffled, a batch is one request.
    if host in READING_AHEAD and not options:
        assert at_once > 2 * rows
    else:
        assert min(rows, 2) <= at_once <= 2 * rows
