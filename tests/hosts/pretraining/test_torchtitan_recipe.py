"""A recipe's loader in this process, under a Trainer that has no model."""

import shutil
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch.distributed.checkpoint as dcp
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import LRSchedulersContainer
from torchtitan.components.validator import Validator
from torchtitan.config import TrainingConfig
from torchtitan.trainer import Trainer

import shardeck
from hosts.pretraining.titan_recipe import LONG, MAIN, as_on_the_page, plan, rows_of, updates, write
from shardeck.integrations.torchtitan import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write()


class Bare(Trainer):
    """It builds, loads and reads its loaders in the order in which torchtitan's does."""

    def __init__(self, config, step=0, ranks=1, groups=1):
        self.config, self.ranks, self.num_pp_microbatches = config, ranks, groups
        self.engine = SimpleNamespace(num_completed_steps=step)
        self.dataloader = self.build(config.dataloader)

    def build(self, config):
        training = self.config.training
        return config.build(
            dp_world_size=self.ranks,
            dp_rank=0,
            tokenizer=None,
            max_context_length=training.max_context_length,
            num_tokens_per_microbatch=training.num_tokens_per_microbatch_per_dp_rank,
        )

    def load(self):
        try:
            dcp.load({"dataloader": self.dataloader}, checkpoint_id="saved", no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None
        return self

    def read(self, loader, steps=None):
        keys, shape = (
            ("input", "labels", "positions"),
            (-1, self.config.training.max_context_length),
        )
        batches = (
            [getattr(batch, key).view(shape).tolist() for key in keys]
            for batch in islice(loader, steps)
        )
        return [list(row) for columns in batches for row in zip(*columns, strict=True)]

    def run(self, steps):
        """A microbatch for each step, and a checkpoint."""
        rows = self.read(self.dataloader, steps)
        shutil.rmtree("saved", ignore_errors=True)
        dcp.save({"dataloader": self.dataloader}, checkpoint_id="saved", no_dist=True)
        return rows


def config_of(sizes, recipe=None):
    config = SimpleNamespace(
        training=TrainingConfig(num_tokens_per_microbatch_per_dp_rank=sizes[1]),
        optim=SimpleNamespace(lr_scheduler=LRSchedulersContainer.Config()),
        checkpointer=CheckpointManager.Config(),
    )
    as_on_the_page(config, *sizes)
    if recipe is not None:
        config.dataloader.dataset = config.validator.dataloader.dataset = shardeck.Recipe(recipe)
    return config


def following(error, config):
    """The config, with each setting as the message gives it."""
    for need in str(error.value).partition(": set ")[2].split("; "):
        exec(f"config.{need.partition(',')[0]}")
    return config


def test_a_resume_in_each_stage_and_between_them():
    rows = Bare(config_of(MAIN)).run(1)
    rows += Bare(config_of(MAIN), 1).load().run(1)
    with pytest.raises(ValueError, match=r"'long' .* training.max_context_length=64") as error:
        Bare(config_of(MAIN), 2).load()
    rows += Bare(following(error, config_of(MAIN)), 2).load().run(2)
    rows += (last := Bare(config_of(LONG), 4).load()).run(1)
    assert rows == [row for each in updates(shardeck.Recipe(plan())).values() for row in each]

    Bare(config_of(LONG), 5).load()  # torchtitan then has no step to take.
    with pytest.raises(ValueError, match=r"has finished.* set training.steps=5"):
        Bare(config_of((64, 128, 6)), 5).load().run(1)
    with pytest.raises(ValueError, match="seed"):
        Bare(config_of(LONG, plan(seed=4)), 5).load()
    longer = plan(long={"tokens": 512})
    expected = updates(shardeck.Recipe(longer), last.dataloader.state_dict())
    assert {6: Bare(config_of((64, 128, 6), longer), 5).load().run(1)} == expected


def test_a_ramp_takes_a_launch_for_each_size():
    ramp = plan(main={"batch_tokens": {0: 64, 128: 128}})
    config = config_of((32, 128, 3), ramp)
    with pytest.raises(ValueError, match="steps=2, where the batch size changes") as error:
        Bare(config).run(1)
    rows = Bare(following(error, config)).run(2)
    with pytest.raises(ValueError, match=r"train_step=128; training.steps=3") as error:
        Bare(config, 2).load()
    rows += Bare(following(error, config), 2).load().run(2)
    expected = updates(shardeck.Recipe(ramp))
    assert rows == expected[1] + expected[2] + expected[3]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "training.max_context_length=64",
            "training.max_context_length=32, in the model.s config too$",
        ),
        ("training.num_tokens_per_train_step=256", "training.num_tokens_per_train_step=128$"),
        ("training.num_tokens_per_microbatch_per_dp_rank=96", "training.num_.*_dp_rank=64$"),
        ("training.steps=1", "training.steps=2, where the stage ends$"),
        ("training.steps=5", "training.steps=2"),
        ("optim.lr_scheduler.total_steps=None", "optim.lr_scheduler.total_steps=5"),
        ("checkpointer.last_save_model_only=True", "checkpointer.last_save_model_only=False"),
    ],
)
def test_the_advice_for_a_wrong_setting_works(setting, message):
    config = config_of(MAIN)
    exec(f"config.{setting}")
    with pytest.raises(ValueError, match=f"set {message}") as error:
        Bare(config).run(1)
    assert Bare(following(error, config)).run(1)


def test_one_stage_needs_no_setting_for_a_later_launch():
    config = config_of(MAIN, plan(stages=plan()["stages"][:1]))
    config.optim.lr_scheduler.total_steps, config.checkpointer.last_save_model_only = None, True
    assert Bare(config).run(1)


def test_a_step_of_no_given_size_follows_the_ranks_and_the_pipeline():
    config = config_of(MAIN)
    config.training.num_tokens_per_microbatch_per_dp_rank = 32
    config.training.num_tokens_per_train_step = -1
    assert Bare(config, ranks=2, groups=2).run(1)
    with pytest.raises(ValueError, match=r"set training.num_tokens_per_train_step=128$"):
        Bare(config, ranks=2).run(1)
    with pytest.raises(ValueError, match="a divisor of 4"):
        Bare(config, ranks=3).run(1)


def test_the_step_must_be_the_states_update():
    with pytest.raises(ValueError, match="at step 1, but the recipe at update 0"):
        Bare(config_of(MAIN), 1).run(1)
    Bare(config_of(MAIN)).run(1)
    with pytest.raises(ValueError, match="at step 0, but the recipe at update 1"):
        Bare(config_of(MAIN)).load().run(1)


@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_checkpoint_of_no_recipe_is_refused(is_foreign):
    if is_foreign:
        dcp.save({"dataloader": {"dp_world_size": 1}}, checkpoint_id="saved", no_dist=True)
    else:
        (config := config_of(MAIN)).dataloader = DataLoader.Config(dataset="web")
        Bare(config).run(1)
    with pytest.raises(ValueError, match=r"not made with a recipe.*initial_load_path"):
        Bare(config_of(MAIN), 1).load()


def test_the_validator_scores_the_stage_that_was_trained_even_at_its_end():
    for sizes, stage in zip((MAIN, LONG), shardeck.Recipe(plan()).stages(), strict=True):
        trainer = Bare(config := config_of(sizes), stage.updates.start)
        (trainer.load() if stage.updates.start else trainer).run(len(stage.updates))
        config.training.num_tokens_per_microbatch_per_dp_rank = stage.seq_len
        scored = trainer.read(trainer.build(replace(config.validator.dataloader, repeat=False)))
        held_out = [row for part in stage.validation(1).values() for row in rows_of(part)]
        assert sorted(scored) == sorted(held_out)


def test_the_validator_cannot_score_training_data():
    config = config_of(MAIN)
    held_out, advice = config.validator.dataloader, r"replace\(config.dataloader, part=1\)"
    with pytest.raises(ValueError, match=advice):
        Bare(config).build(config.dataloader)
    other = replace(held_out, dataset=shardeck.Recipe(plan(seed=1)))
    for wrong in (config.dataloader, other, replace(held_out, dataset="web", split="9,1")):
        config.validator = Validator.Config(dataloader=wrong)
        with pytest.raises(ValueError, match=advice):
            Bare(config)
    config.validator = Validator.Config(dataloader=DataLoader.Config(dataset="chat"))
    assert Bare(config).run(1)
    config.dataloader = held_out
    with pytest.raises(ValueError, match=advice):
        Bare(config)


@pytest.mark.parametrize("share", [0, "5%"])
def test_a_validator_needs_a_held_out_sequence(share):
    stage = {"name": "main", "tokens": 512, "seq_len": 512, "batch_tokens": 512}
    recipe = plan(validation=share, stages=[stage | {"weights": {"web": 1}}])
    del recipe["sources"]["chat"]  # A packed source pads its rows.
    with pytest.raises(ValueError, match=r"set config.validator = None"):
        Bare(config := config_of((512, 512, 1), recipe)).run(1)
    config.validator = None
    assert Bare(config).run(1)


def test_fields_that_would_have_no_effect_are_refused():
    config = config_of(MAIN)
    fields = {"weights": [1], "split": "9,1", "seed": 1, "shuffle": "cuts", "mmap": True}
    fields |= {"storage_options": {}, "cache": "cache", "remix": True, "adopt": True}
    for name, value in fields.items():
        with pytest.raises(ValueError, match=f"{name}=.* would have no effect"):
            replace(config.dataloader, **{name: value})
    with pytest.raises(ValueError, match="part"):
        replace(config.dataloader, part=2)
    with pytest.raises(TypeError, match="built by torchtitan's Trainer"):
        Bare.build(SimpleNamespace(config=config, ranks=1), config.dataloader)
    config.dataloader.repeat = False
    with pytest.raises(ValueError, match="repeat=False would have no effect"):
        Bare(config)
