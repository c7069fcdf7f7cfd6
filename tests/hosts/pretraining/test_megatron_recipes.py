"""A recipe's stages under Megatron's real `pretrain`, with the flags that the errors ask for."""

import json
import re
import shutil
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from support.command import ask, run

import shardeck
from hosts.pretraining.megatron_data import BLEND, FIRST_TOKEN, write, write_all
from hosts.pretraining.megatron_jobs import block_with, refusal, train
from hosts.pretraining.records import between, in_order
from shardeck.integrations.megatron import DatasetProvider

pytestmark = pytest.mark.slow

RECIPE = """
seed: 5
validation: 20%
sources:
  web: {path: web}
  code: {path: code}
  math: {path: math, packing: best_fit}
stages:
  - {name: main, tokens: 640, seq_len: 16, batch_tokens: {0: 64, 128: 128}, weights: {web: 3, code: 1}}
  - {name: long, tokens: 512, seq_len: 64, batch_tokens: 128, weights: {web: 1, math: 1}}
"""  # noqa: E501
COMMON = "--save saved --load saved --save-interval 100 --position-embedding-type none"
KEYS = ("tokens", "labels", "loss_mask")
PAGE = {"code": block_with("Recipe("), "length": ""}


def followed(flags, error):
    """The flags, changed as the error says."""
    for flag in re.findall(r"^leave out (\S+)$", error, re.M):
        flags = re.sub(rf'{flag} ("[^"]*"|\S+)', "", flags)
    return " ".join([flags, *re.findall(r"^pass (--.*)$", error, re.M)])


def launch(ranks, flags, folder, **options):
    return train(ranks, flags, folder, **PAGE | options)


def error_of(ranks, flags, folder):
    return re.sub(r"\[rank0\]: ?", "", refusal(ranks, flags, folder, **PAGE))


def rows_in(batches, seq_len):
    """Megatron may have made one row of a micro-batch."""
    columns = (np.reshape([batch[key] for key in KEYS], (3, -1, seq_len)) for batch in batches)
    return in_order(row for each in columns for row in each.swapaxes(0, 1).tolist())


def trained(record, seq_len):
    return {step: rows_in(rows, seq_len) for step, rows in record.rows("training").items()}


def own_rows(folder, state=None):
    """By iteration, from the stages' own loaders."""
    rows = {}
    for stage in shardeck.Recipe(folder / "recipe.yaml").stages(state):
        loader = stage.loader(None, style="megatron")
        for batch in loader:
            rows[loader.update + 1] = rows_in([batch], stage.seq_len)
    return rows


def write_recipe(folder, text=RECIPE):
    (folder / "recipe.yaml").write_text(text)
    return folder


@pytest.fixture
def fresh(tmp_path):
    return write_recipe(write_all(tmp_path))


@pytest.fixture(scope="module")
def life(tmp_path_factory):
    """It has checkpoints at 2, where the size changes, at 4, at the stages' ends, and at 8."""
    folder = write_recipe(write_all(tmp_path_factory.mktemp("life")))
    guess = f"{COMMON} --seq-length 8 --global-batch-size 4 --train-samples 40"
    main = followed(guess, error_of(2, guess, folder))
    rows = trained(launch(2, main, folder), 16)
    rows |= trained(launch(1, f"{main} --exit-interval 4 --seed 9", folder), 16)
    rows |= trained(launch(2, f"{main} --iterations-to-skip 6 8", folder), 16)
    long = followed(main, between_stages := error_of(2, main, folder))
    rows |= trained(launch(1, f"{long} --exit-interval 8 --num-workers 1", folder), 64)
    rows |= trained(launch(2, f"{long} --iterations-to-skip 9", folder), 64)
    return SimpleNamespace(folder=folder, rows=rows, main=main, long=long, error=between_stages)


@pytest.fixture
def copied(life, tmp_path):
    return shutil.copytree(life.folder, tmp_path / "run")


def test_each_iteration_has_the_rows_of_its_stages_loader(life):
    expected = own_rows(life.folder)
    assert [len(rows) for rows in expected.values()] == [4, 4, 8, 8, 8, 8, 2, 2, 2, 2]
    del expected[6], expected[9]
    assert life.rows == expected


def test_one_error_has_all_of_the_next_stages_flags(life):
    assert life.error.partition("ValueError: ")[2].splitlines()[:9] == [
        "iteration 7 belongs to the recipe's stage 'long', which needs other flags:",
        "pass --seq-length 64",
        "pass --max-position-embeddings 64",
        'pass --step-batch-size-schedule "0:4 512:8 2560:2"',
        "pass --train-iters 10",
        "pass --override-opt-param-scheduler",
        "pass --micro-batch-size 1",
        "pass --dataloader-inter-document-masking",
        "pass --calculate-per-token-loss",
    ]


def test_the_command_knows_which_iterations_were_skipped(life):
    samples = ask(f"step 4-9 --state {life.folder}/saved/iter_0000010")["samples"]
    assert {each["update"] + 1 for each in samples if each["status"] == "skipped"} == {6, 9}


def test_only_the_sizes_that_lie_ahead_must_agree(life, copied):
    plain = followed(f"{life.main} --ckpt-step 4", "leave out --step-batch-size-schedule")
    plain += " --override-opt-param-scheduler --global-batch-size"
    assert "stage 'main', which needs" in error_of(1, f"{plain} 4", copied)
    assert trained(launch(1, f"{plain} 8", copied), 16) == between(5, 6, own_rows(copied))


@pytest.mark.parametrize("size", [1, 8], ids=["to a larger batch", "to a smaller batch"])
def test_a_run_that_is_counted_in_samples(fresh, size):
    text = RECIPE.replace("{0: 64, 128: 128}", str(16 * size))
    write_recipe(fresh, text.replace("640", str(32 * size)))
    flags = f"{COMMON} --micro-batch-size 1 --global-batch-size {size}"
    flags += f" --train-samples {2 * size - 1}"
    flags = followed(flags, error_of(1, flags, fresh))
    rows = trained(launch(1, flags, fresh), 16)
    rows |= trained(launch(1, followed(flags, error_of(1, flags, fresh)), fresh), 64)
    assert rows == own_rows(fresh)


def test_tensor_parallel_peers_go_on_with_equal_batches(life, copied):
    record = launch(2, f"{life.long} --ckpt-step 6 --tensor-model-parallel-size 2", copied)
    assert record.ranks[0] == record.ranks[1]
    rows = {step: rows_in(each, 64) for step, each in record.ranks[0]["training"].items()}
    assert rows == between(7, 10, own_rows(copied))


def test_a_balanced_stage_asks_for_masking_and_gives_each_rank_its_own_rows(life, fresh):
    write_recipe(fresh, RECIPE.replace("name: main,", "name: main, balance: true,"))
    flags = f"{life.main} --micro-batch-size 1"
    error = error_of(2, flags, fresh)
    assert "pass --dataloader-inter-document-masking" in error
    record = launch(2, followed(flags, error), fresh)
    assert trained(record, 16) == {step: life.rows[step] for step in (1, 2)}
    for rank, own in enumerate(record.ranks):
        stage = shardeck.Recipe(fresh / "recipe.yaml").stages()[0]
        batches = islice(stage.loader(1, style="megatron", num_replicas=2, rank=rank), 4)
        given = [row["tokens"] for step in (1, 2) for row in own["training"][step]]
        assert given == [batch["tokens"][0].tolist() for batch in batches]


def test_each_virtual_pipeline_stage_may_ask_for_the_data(life, fresh):
    flags = f"{life.main} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
    flags += " --pipeline-model-parallel-size 2 --full-validation --multiple-validation-sets"
    write_recipe(fresh, RECIPE.replace(", packing: best_fit", ""))
    first = launch(2, flags, fresh).ranks[0]["training"]
    tokens = {step: sorted(row["tokens"] for row in rows) for step, rows in first.items()}
    assert tokens == {step: sorted(row[0] for row in life.rows[step]) for step in (1, 2)}


def test_an_ended_recipe_goes_on_only_if_it_is_made_longer(life, copied):
    assert "the recipe has ended, with iteration 10" in error_of(1, life.long, copied)
    write_recipe(copied, RECIPE.replace("tokens: 512", "tokens: 640"))
    flags = followed(life.long, error_of(1, life.long, copied))
    assert trained(launch(1, flags, copied), 64) == between(11, 11, own_rows(copied))


def test_the_file_may_change_the_future_but_not_the_past(life, copied):
    flags = f"{life.long} --ckpt-step 8"
    write_recipe(copied, RECIPE.replace("seed: 5", "seed: 6"))
    assert "seed" in error_of(1, flags, copied).partition("ValueError: ")[2]
    write_recipe(copied, RECIPE.replace("{web: 1, math: 1}", "{web: 1, code: 3}"))
    expected = own_rows(copied, json.loads(run(f"state {copied}/saved/iter_0000008")[1]))
    assert (
        trained(launch(1, flags, copied), 64) == expected != between(9, 10, own_rows(life.folder))
    )


def test_another_runs_checkpoint_gives_only_its_weights(life, fresh):
    flags = f"{life.main} --override-opt-param-scheduler"
    other = {"code": None, "has_own_loader": True}
    for options, problem in [({"code": None}, "without a recipe"), (other, "another loader")]:
        launch(1, f"{flags} {BLEND} --finetune --exit-interval 1", fresh, **options)
        error = error_of(1, flags, fresh)
        assert problem in error
        assert "pass --finetune" in error
    assert trained(launch(1, f"{flags} --finetune", fresh), 16) == between(1, 2, life.rows)


def test_finetuning_starts_the_recipe_again(life, copied):
    error = error_of(1, f"{life.long} --finetune", copied)
    assert "iteration 1 belongs to the recipe's stage 'main'" in error


def source_of(row):
    return max((first, name) for name, first in FIRST_TOKEN.items() if first <= min(row[0]))[1]


def test_an_evaluation_takes_evenly_from_what_is_held_out(life, fresh):
    flags = f"{life.main} --eval-iters 1 --eval-interval 1 --eval-global-batch-size 6"
    flags = followed(flags, error_of(1, flags, fresh))  # It scores the packed source too.
    first, second = (
        rows_in(each, 16) for each in launch(1, flags, fresh).rows("evaluation").values()
    )
    assert first == second
    sets = shardeck.Recipe(fresh / "recipe.yaml").stages()[0].validation(1, style="megatron")
    assert Counter(map(source_of, first)) == dict.fromkeys(sets, 6 // len(sets))
    assert all(row in rows_in(sets[source_of(row)], 16) for row in first)


def test_any_weights_are_scored_on_each_sources_set(life, copied):
    write(copied, "web", 20)
    flags = f"{life.long} --skip-train --full-validation --multiple-validation-sets"
    assert "pass --seq-length 16 or 64" in error_of(1, f"{flags} --seq-length 32", copied)
    assert "honour --validation-set-names" in error_of(
        1, f"{flags} --validation-set-names a", copied
    )
    record = launch(1, flags, copied, warning="part of ['web'] is shorter")
    *_, stage = shardeck.Recipe(copied / "recipe.yaml").stages()
    sets = stage.validation(1, style="megatron")
    del sets["web"]
    (scored,) = record.rows("evaluation").values()
    real = [row for row in rows_in(scored, 64) if any(row[2])]
    assert real == rows_in((batch for each in sets.values() for batch in each), 64)
    assert re.findall(r"validation-(\w+) loss", (copied / "rank0.log").read_text()) == list(sets)


@pytest.mark.parametrize(
    ("ranks", "flags", "edit", "message"),
    [
        (1, "--override-ckpt-iteration 0", ("", ""), "Roll back with --ckpt-step"),
        (1, "--iterations-to-skip 6 --save-interval 3", ("", ""), "does not divide 6"),
        (1, BLEND, ("", ""), "honour --data-path"),
        (1, "--eval-iters 1", ("validation: 20%", ""), "there is no validation data"),
        (1, "", ("{0: 64, 128: 128}", "{0: 128, 128: 64}"), "begin another stage there"),
        (2, "", ("{0: 64, 128: 128}", "{0: 64, 128: 80}"), "ranks that divides 1, and not 2"),
    ],
)
def test_refusals(life, fresh, ranks, flags, edit, message):
    write_recipe(fresh, RECIPE.replace(*edit))
    assert message in error_of(ranks, f"{life.main} {flags}", fresh)


@pytest.mark.parametrize(
    "given",
    [{"remix": True}, {"adopt": True}, {"shuffle": "cuts"}, {"storage_options": {"region": "a"}}],
)
def test_a_recipe_takes_no_other_argument(fresh, given):
    recipe = shardeck.Recipe(fresh / "recipe.yaml")
    with pytest.raises(ValueError, match=f"{next(iter(given))}.* no effect, because data is a rec"):
        DatasetProvider(recipe, **given)
