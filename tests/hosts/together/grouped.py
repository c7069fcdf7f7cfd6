"""Grouped batches, under the collectives and the three frameworks."""

from functools import partial

import pytest
import torch.distributed as dist
from support.ranks import everyone, world
from support.streams import GROUPS, SAMPLERS, SIZE, flatten

import shardeck
from hosts.accelerate.parts import accelerator_with
from hosts.lightning import parts as lightning_parts
from hosts.transformers import parts as hf_parts
from shardeck.integrations.accelerate import prepare

SIZES = [{"batch_size": 3}, {"global_batch_size": 6}]


def batches(kind="shuffle", groups=GROUPS, **options):
    return shardeck.GroupedBatchSampler(SAMPLERS[kind](), groups, **options)


def loader_of(*given, **options):
    return shardeck.DataLoader(range(SIZE), batch_sampler=batches(*given, **options))


def epochs(count, *given, **options):
    """What this rank gets with no framework."""
    loader = loader_of(*given, **options)
    return [batch.tolist() for _ in range(count) for batch in loader]


def check_gather_leaves_out_padding_in_any_step():
    for size in SIZES:
        loader = loader_of(**size)
        steps = [(batch.tolist(), loader.batch_num_real) for batch in loader]
        for rows in (flatten(b for b, _ in steps), flatten(b[:real] for b, real in steps)):
            assert shardeck.gather(rows, loader) == list(range(SIZE))
    assert any(flatten(everyone([len(batch) > real for batch, real in steps[:-1]])))
    for step in zip(*everyone(steps), strict=True):
        assert len({GROUPS[index] for batch, _ in step for index in batch}) == 1


def check_verify_compares_the_groups():
    assert shardeck.verify(loader_of("mixture", "source", batch_size=3)) is None
    labels = [0] * 999 + [dist.get_rank()]  # in a row that the state does not fingerprint
    with pytest.raises(ValueError, match="digest of groups"):
        shardeck.verify(shardeck.GroupedBatchSampler(shardeck.DistributedSampler(1000), labels, 2))


def check_accelerate():
    accelerator = accelerator_with()
    plain = accelerator_with(even_batches=False)
    for size in SIZES:
        prepared = prepare(accelerator, loader_of(**size))
        assert [batch.tolist() for _ in range(2) for batch in prepared] == epochs(2, **size)

    rows = flatten(batch.tolist() for batch in plain.prepare(loader_of(batch_size=3)))
    assert sorted(flatten(everyone(rows))) == list(range(SIZE))
    with pytest.raises(ValueError, match="needs padding"):
        list(plain.prepare(loader_of(global_batch_size=6)))
    for size in SIZES:
        prepared = accelerator.prepare(loader_of(**size))
        assert [batch.tolist() for _ in range(2) for batch in prepared] == epochs(2, **size)


def check_gather_for_metrics_drops_padding_in_any_step():
    accelerator = accelerator_with()
    for way in (accelerator.prepare, partial(prepare, accelerator)):
        for size in (*SIZES, {"batch_size": 3, "steps_per_epoch": 13}):
            loader = way(loader_of(**size))
            rows = flatten(accelerator.gather_for_metrics(batch.tolist()) for batch in loader)
            assert sorted(rows) == list(range(SIZE)), (way, size, rows)
        loader = way(loader_of(global_batch_size=6))
        steps = [accelerator.gather_for_metrics({"rows": b}) for b in loader]
        assert sorted(flatten(step["rows"].tolist() for step in steps)) == list(range(SIZE))


def check_transformers():
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 7}
    for at, size in enumerate(SIZES):
        make = partial(batches, steps_per_epoch=5, **size)
        whole = hf_parts.train(sampler=make(), folder=f"groups{at}", **options)
        assert whole == epochs(2, steps_per_epoch=5, **size)
        checkpoint = f"groups{at}/checkpoint-7"
        assert hf_parts.train(resume=checkpoint, sampler=make(), **options) == whole[7:]
    with pytest.raises(ValueError, match="steps_per_epoch"):
        hf_parts.train(sampler=batches(batch_size=3))


def check_lightning():
    def fit(size, checkpoint=None, **options):
        model, loader = lightning_parts.Recorder(), loader_of(steps_per_epoch=3, **size)
        lightning_parts.trainer(max_epochs=2, **options).fit(model, loader, ckpt_path=checkpoint)
        return model.trained

    for size in SIZES:
        whole = fit(size, callbacks=[lightning_parts.SaveEverywhere("groups")])
        assert whole == epochs(2, steps_per_epoch=3, **size)
        assert fit(size, "groups-batch-4.ckpt") == whole[4:]
    predict = partial(lightning_parts.trainer().predict, lightning_parts.Recorder())
    rows = flatten(batch.tolist() for batch in predict(loader_of("sequence", batch_size=3)))
    assert sorted(flatten(everyone(rows))) == list(range(SIZE))
    with pytest.raises(ValueError, match="pass batch_size instead"):
        predict(loader_of("sequence", global_batch_size=3 * world()))
