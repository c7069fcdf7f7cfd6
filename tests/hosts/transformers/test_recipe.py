"""A recipe as the Trainer's train_dataset."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from support.pages import blocks_of
from support.processes import ROOT

import shardeck
from hosts.transformers.documents import tiny
from shardeck.integrations.transformers import Trainer

pytestmark = pytest.mark.slow

PLAN = {
    "seed": 3,
    "validation": "10%",
    "sources": {"web": {"path": "web"}, "chat": {"path": "chat", "packing": "whole"}},
    "stages": [
        {"name": "main", "tokens": 128, "seq_len": 8, "batch_tokens": 32, "weights": {"web": 1}},
        {
            "name": "long",
            "tokens": 96,
            "seq_len": 16,
            "batch_tokens": 32,
            "weights": {"web": 1, "chat": 1},
        },
    ],
}
MAIN = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
LONG = {"per_device_train_batch_size": 2}


@pytest.fixture(autouse=True)
def _corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for name in PLAN["sources"]:
        documents = [random.integers(1, 32, length) for length in random.integers(3, 8, 100)]
        shardeck.Corpus.write(name, documents, "uint8")


def edited(at, **changes):
    plan = copy.deepcopy(PLAN)
    plan["stages"][at] |= changes
    return plan


def arguments(**settings):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    often = {"save_steps": 2, "logging_steps": 1, "learning_rate": 0.007}
    return transformers.TrainingArguments("run", **quiet | often | settings)


def trainer_of(settings, plan=PLAN, **options):
    recipe = shardeck.Recipe(plan)
    return Trainer(tiny(), arguments(**settings), train_dataset=recipe, **options)


def trained(trainer, resume=None):
    """The rows that the model trains on."""
    rows = []

    def note(module, args, kwargs):
        if module.training:
            rows.extend(kwargs["input_ids"].tolist())

    with trainer.model.register_forward_pre_hook(note, with_kwargs=True):
        trainer.train(resume_from_checkpoint=resume)
    return rows


def planned(plan=PLAN, state=None):
    """Each stage's rows."""
    recipe, rows = shardeck.Recipe(plan), []
    while stage := next(iter(recipe.stages(state)), None):
        loader = stage.loader(1)
        rows.append([batch["input_ids"][0].tolist() for batch in loader])
        state = loader.state_dict()
    return rows


def logged(trainer, key):
    return {line["step"]: line[key] for line in trainer.state.log_history if key in line}


def test_two_stages_with_a_resume_in_each_and_between_them():
    main, long = planned()
    assert (len(main), len(long)) == (16, 6)
    assert trained(trainer_of(MAIN | {"seed": 1})) == main
    resumed = trainer_of({"per_device_train_batch_size": 4})
    assert trained(resumed, "run/checkpoint-2") == main[8:]
    second = trainer_of(LONG | {"max_steps": 7})
    assert trained(second, True) == long
    rates = {step: 0.001 * (8 - step) for step in range(1, 8)}
    assert logged(second, "learning_rate") == pytest.approx(rates)
    assert trained(trainer_of(LONG), "run/checkpoint-6") == long[4:]
    with pytest.raises(ValueError, match="the recipe has finished"):
        trainer_of(LONG).train(True)

    longer = edited(1, tokens=160)
    saved = json.loads(Path("run/checkpoint-7/trainer_state.json").read_text())
    (more,) = planned(longer, saved["stateful_callbacks"]["shardeck"])
    assert len(more) == 4
    assert trained(trainer_of(LONG, longer), True) == more
    with pytest.raises(ValueError, match="seed"):
        trainer_of(LONG, PLAN | {"seed": 4}).train("run/checkpoint-6")


def test_one_trainer_goes_on_and_scores_each_source():
    trainer = trainer_of(MAIN | {"eval_strategy": "steps", "eval_steps": 100})
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].tolist() == planned()[0][:4]
    trainer.train()
    with pytest.raises(ValueError, match="pass resume_from_checkpoint=True"):
        trainer.train()
    with pytest.raises(ValueError, match=r"'long' has 2 .* set gradient_accumulation_steps=1$"):
        trainer.train(True)
    trainer.args.per_device_train_batch_size = 1
    assert trained(trainer, True) == planned()[1]
    assert (
        list(logged(trainer, "eval_web_loss")) == list(logged(trainer, "eval_chat_loss")) == [4, 7]
    )
    *_, stage = shardeck.Recipe(PLAN).stages()
    for name, loader in stage.validation(1).items():
        rows = [batch["input_ids"][0].tolist() for batch in loader]
        assert [item["input_ids"].tolist() for item in trainer.eval_dataset[name]] == rows


def test_an_eval_dataset_takes_the_held_out_parts_place():
    own = shardeck.Sequences(shardeck.Corpus("chat"), 64, style="transformers")
    settings = MAIN | {"eval_strategy": "epoch", "metric_for_best_model": "loss"}
    (trainer := trainer_of(settings, eval_dataset=own)).train()
    assert list(logged(trainer, "eval_loss")) == [4]


class Skip(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **kwargs):
        if state.global_step == 1:
            train_dataloader.skip(1)


def test_a_skip_of_a_stages_last_update_leads_into_the_next():
    plan = edited(0, tokens=64)
    main, long = planned(plan)
    assert trained(trainer_of(MAIN, plan, callbacks=[Skip])) == main[:4]
    assert trained(trainer_of(LONG, plan), True) == long


@pytest.mark.parametrize("skips", [False, True])
def test_a_ramp_takes_a_call_for_each_size(skips):
    plan = edited(0, batch_tokens={0: 16, 32: 48})
    main, long = planned(plan)
    for settings in (LONG, LONG | {"max_steps": 4}):
        with pytest.raises(ValueError, match="max_steps=2, where the batch size changes"):
            trainer_of(settings, plan).train()
    first = trainer_of(LONG | {"max_steps": 2}, plan, callbacks=[Skip] * skips)
    assert trained(first) == main[: 2 if skips else 4]
    with pytest.raises(ValueError, match=r"set gradient_accumulation_steps=3$"):
        trainer_of(LONG, plan).train(True)
    assert trained(trainer_of(LONG | {"gradient_accumulation_steps": 3}, plan), True) == main[4:]
    assert trained(trainer_of(LONG, plan), True) == long


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradient_accumulation_steps": 1}, r"set gradient_accumulation_steps=2$"),
        ({"per_device_train_batch_size": 3}, r"set per_device_train_batch_size=2$"),
        ({"per_device_train_batch_size": 8}, r"size=4; gradient_accumulation_steps=1$"),
        ({"max_steps": 7}, "set max_steps=4, where the stage ends"),
        ({"max_steps": 3}, "set max_steps=4"),
        ({"num_train_epochs": 2}, "num_train_epochs=2"),
        ({"save_strategy": "no"}, "a whole checkpoint of update 4"),
        ({"save_only_model": True}, "save_only_model=False"),
        ({"data_seed": 1}, "data_seed=1 cannot apply"),
        ({"ignore_data_skip": True}, "ignore_data_skip=True cannot apply"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size=True cannot apply"),
        ({"train_sampling_strategy": "sequential"}, "'sequential' cannot apply"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches=True cannot apply"),
        ({"metric_for_best_model": "loss"}, "'eval_web_loss'"),
    ],
)
def test_a_setting_that_disagrees_is_refused(settings, message):
    trainer = trainer_of(MAIN | settings)
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert not trainer.state.global_step


def test_a_recipe_is_only_the_train_dataset():
    with pytest.raises(TypeError, match="leave out train_sampler"):
        trainer_of(MAIN, train_sampler=shardeck.DistributedSampler(4))
    with pytest.raises(TypeError, match="as train_dataset=recipe"):
        trainer_of(MAIN, eval_dataset=shardeck.Recipe(PLAN))
    with pytest.raises(TypeError, match="as train_dataset=recipe"):
        Trainer(tiny(), arguments(), None, shardeck.Recipe(PLAN))


def test_a_checkpoint_of_no_recipe_gives_only_its_model():
    data = shardeck.Sequences(shardeck.Corpus("web"), 8, style="transformers")
    Trainer(tiny(), arguments(max_steps=1), train_dataset=data).train()
    with pytest.raises(ValueError, match="was not made with a recipe"):
        trainer_of(MAIN).train(True)
    model = transformers.AutoModelForCausalLM.from_pretrained("run/checkpoint-1")
    trainer = Trainer(model, arguments(**MAIN), train_dataset=shardeck.Recipe(PLAN))
    assert trained(trainer) == planned()[0]


def test_the_page():
    Path("recipe.yaml").write_text(json.dumps(edited(1, batch_tokens=64, tokens=128)))
    (code,) = (code for _, code in blocks_of(ROOT / "docs/transformers.md") if "Recipe(" in code)
    for step in (4, 6):
        names = {"model": tiny(), "shardeck": shardeck, "Trainer": Trainer}
        names["arguments"] = arguments(**MAIN)
        exec(code, names)
        assert names["trainer"].state.global_step == step
