"""Training and resuming under transformers' Trainer."""

import json
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers
from support.ranks import assert_stream, everyone, steps_of, world
from support.streams import LENGTHS, SAMPLERS, SIZE, flatten, global_order
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

import shardeck
from hosts.transformers.parts import Echo, arguments, rows, train
from shardeck.integrations.transformers import Trainer, TrainerMixin


def check_every_sampler_trains_and_resumes_in_a_later_epoch():
    for kind, make in SAMPLERS.items():
        per_epoch = -(-len(global_order(kind)) // (4 * world()))
        options = {
            "folder": kind,
            "num_train_epochs": 3,
            "save_strategy": "steps",
            "save_steps": per_epoch + 2,
        }
        whole = train(sampler=make(), **options)
        for epoch in range(3):
            steps = steps_of(whole[epoch * per_epoch :][:per_epoch])
            assert_stream(steps, global_order(kind, epoch), 4 * world())
        assert (
            train(resume=f"{kind}/checkpoint-{per_epoch + 2}", sampler=make(), **options)
            == whole[per_epoch + 2 :]
        )


def check_resume_with_accumulation_workers_and_token_batches():
    def tokens():
        return shardeck.TokenBatchSampler(
            shardeck.DistributedSampler(SIZE), LENGTHS, 60, steps_per_epoch=5
        )

    options = {
        "num_train_epochs": 3,
        "gradient_accumulation_steps": 2,
        "dataloader_num_workers": 1,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    whole = train(sampler=tokens(), folder="tokens", **options)
    assert len(whole) == 15
    for updates, batches in ((3, 5), (4, 7)):  # an epoch's end, and inside the next
        assert (
            train(
                resume=f"tokens/checkpoint-{updates}", sampler=tokens(), folder="again", **options
            )
            == whole[batches:]
        )


def check_resume_on_another_world_size_at_the_same_global_batch():
    """Six ranks' position, with a batch of 2, is taken up by this job's two or three."""
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 7}
    train(
        sampler=shardeck.DistributedSampler(SIZE, 6, dist.get_rank()),
        folder="six",
        per_device_train_batch_size=2,
        **options,
    )
    rest = train(
        resume="six/checkpoint-7",
        folder="fewer",
        per_device_train_batch_size=12 // world(),
        **options,
    )
    assert_stream(steps_of(rest), global_order("shuffle", 1)[24:], 12)
    saved = json.loads(Path("six/checkpoint-7/trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["shardeck"]["position"] == 24
    with pytest.raises(ValueError, match="keep the global batch size"):
        train(resume="six/checkpoint-7", folder="fewer", per_device_train_batch_size=1, **options)


def check_a_stock_trainer_that_only_swaps_the_sampler():
    class SamplerOnly(transformers.Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return shardeck.DistributedSampler(SIZE)

    options = {"folder": "stock", "num_train_epochs": 3, "save_strategy": "steps", "save_steps": 9}
    whole = train(SamplerOnly, **options)
    assert set(flatten(flatten(everyone(whole)))) == set(range(SIZE))
    assert train(SamplerOnly, "stock/checkpoint-9", **options) == whole[9:]
    with pytest.raises(ValueError, match="not saved by a shardeck Trainer"):
        train(Trainer, "stock/checkpoint-9", **options)
    assert train(Trainer, "stock/checkpoint-9", ignore_data_skip=True, **options)


def check_the_mixin_and_its_refusals():
    class Custom(TrainerMixin, transformers.Trainer):
        pass

    assert_stream(steps_of(train(Custom, num_train_epochs=1)), global_order("shuffle"), 4 * world())
    loaded = SAMPLERS["shuffle"]()
    loaded.load_state_dict(loaded.state_dict() | {"epoch": 1})
    cases = {
        "starts at step 0": {"sampler": loaded},
        "steps_per_epoch": {
            "sampler": shardeck.TokenBatchSampler(SAMPLERS["shuffle"](), LENGTHS, 60)
        },
        "pad=False": {"sampler": SAMPLERS["shuffle"](pad=False)},
        "shardeck sampler": {"sampler": range(SIZE)},
        "group_by_length": {"train_sampling_strategy": "group_by_length"},
    }
    for message, options in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            train(**options)


def check_a_checkpoint_that_a_callback_saves_is_exact():
    whole = train()

    class Preempt(transformers.TrainerCallback):
        """What SIGTERM leads to, at a chosen moment."""

        def __init__(self, trainer, event):
            callbacks = trainer.callback_handler.callbacks
            (jit,) = (each for each in callbacks if isinstance(each, JITCheckpointCallback))

            def request(args, state, control, **_):
                jit.jit_manager.is_checkpoint_requested = state.global_step == 9

            setattr(self, event, request)
            callbacks.insert(0, self)

    class Tidy(Trainer):
        """transformers has every rank look for one marker file and remove it, which is a race."""

        def _save_checkpoint(self, *args, **kwargs):
            super()._save_checkpoint(*args, **kwargs)
            dist.barrier()
            marker = Path(self.args.output_dir, "checkpoint-9", "checkpoint-is-incomplete.txt")
            marker.unlink(missing_ok=True)

    for event in ("on_step_begin", "on_pre_optimizer_step", "on_step_end"):
        settings = arguments(event, enable_jit_checkpoint=True)
        trainer = Tidy(Echo(), settings, train_dataset=rows(SIZE))
        Preempt(trainer, event)
        trainer.train()
        dist.barrier()
        assert train(resume=f"{event}/checkpoint-9") == whole[9:], event


def check_a_resume_is_exact_after_the_callbacks_were_replaced():
    whole = train(folder="replaced", save_strategy="steps", save_steps=9)
    trainer = Trainer(Echo(), arguments(), train_dataset=rows(SIZE))
    trainer.callback_handler.callbacks = [transformers.DefaultFlowCallback()]
    trainer.train("replaced/checkpoint-9")
    assert trainer.model.trained == whole[9:]
