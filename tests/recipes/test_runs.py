"""What a recipe's batches hold, measured from the batches themselves, and how its run resumes."""

import copy
import json
import math
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import recipes
from support.command import ask
from support.recipes import inputs_of, repeats, saved, stage, targets_of, updates

import shardeck


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return recipes.small(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def unbroken(recipe):
    return updates(recipe)


def trained_on(recipe, name):
    return shardeck.Corpus(recipe["sources"][name]["path"]).split([95, 5], by="file")[0]


def test_the_stages_have_their_lengths_and_batches_and_count_updates_on(recipe, unbroken):
    shapes = [(each.stage, *each.inputs.shape) for each in unbroken]
    main = [("main", 8, 16)] * 8 + [("main", 16, 16)] * 16
    assert shapes == main + [("anneal", 16, 16)] * 8 + [("long", 8, 32)] * 8
    assert [each.number for each in unbroken] == list(range(40))
    found = [(s.name, s.seq_len, s.updates, s.sources) for s in shardeck.Recipe(recipe).stages()]
    assert found == [
        ("main", 16, range(24), ["chat", "code", "web"]),
        ("anneal", 16, range(24, 32), ["web", "wiki"]),
        ("long", 32, range(32, 40), ["chat", "code", "web"]),
    ]


def test_a_batch_says_which_source_each_row_is_from(unbroken):
    for each in unbroken:
        numbers = [recipes.NUMBERS[name] for name in each.sources]
        assert (each.inputs[:, 0] // recipes.SPAN).tolist() == numbers


def test_a_source_goes_on_across_stages_with_no_repeat_before_its_lap_ends(unbroken):
    assert set(repeats(targets_of(unbroken, "web"))) == {1}
    code = targets_of(unbroken, "code")
    assert set(repeats(code)) == {1, 2}
    assert set(repeats(code[: len(code) * 6 // 10])) == {1}


def test_the_latest_state_alone_resumes_after_any_update_on_any_ranks(recipe, unbroken):
    for done in (1, 7, 8, 23, 24, 25, 32, 33, 39, 40):
        ranks, batch_size = [(2, 2), (1, 4), (4, None)][done % 3]
        resumed = updates(recipe, unbroken[done - 1].state, ranks, batch_size)
        assert resumed == unbroken[done:]
        assert [each.state for each in resumed] == [each.state for each in unbroken[done:]]


def test_a_state_from_before_a_stages_first_batch_resumes(recipe, unbroken):
    for each in shardeck.Recipe(recipe).stages():
        loader = each.loader(2)
        assert updates(recipe, loader.state_dict()) == unbroken[each.updates.start :]
        list(loader)


@pytest.mark.parametrize(
    ("batch_size", "batches", "at"), [(8, None, 0), (8, 0, 0), (8, 1, 0), (4, 2, 1), (8, 39, 23)]
)
def test_the_next_stage_is_refused_until_this_one_has_ended(recipe, batch_size, batches, at):
    main, anneal, _ = shardeck.Recipe(recipe).stages()
    if batches is not None:
        list(islice(main.loader(batch_size), batches))
    with pytest.raises(RuntimeError, match=f"'main' stands at update {at} of 24"):
        anneal.loader(None)


@pytest.mark.parametrize("batches", [0, 1, 5, 24])
def test_a_stage_is_passed_over_by_a_skip_which_its_state_records(recipe, unbroken, batches):
    main, anneal, _ = shardeck.Recipe(recipe).stages()
    list(islice(loader := main.loader(None), batches))
    loader.skip(main.updates)
    loader = anneal.loader(None)
    assert torch.equal(next(iter(loader))["input_ids"], unbroken[24].inputs)
    assert json.loads(loader.state_dict()["order"])["skips"] == [[batches, 24]] * (batches < 24)


def test_a_second_loader_is_refused_only_if_it_would_repeat_part_of_a_stage(recipe, unbroken):
    main = shardeck.Recipe(recipe).stages(unbroken[9].state)[0]
    next(iter(main.loader(None)))
    assert len(list(main.loader(None))) == 14
    list(islice(main.loader(None), 2))
    with pytest.raises(RuntimeError, match="is at update 12, and another would begin again at 10"):
        main.loader(2)


def test_a_stage_that_torchs_loader_has_read_has_ended(recipe, unbroken):
    main, anneal, _ = shardeck.Recipe(recipe).stages()
    ours = main.loader(None)
    assert (
        len(list(torch.utils.data.DataLoader(ours.dataset, batch_sampler=ours.batch_sampler))) == 24
    )
    assert torch.equal(anneal.loader(None).peek()["input_ids"], unbroken[24].inputs)


def test_a_loader_rolls_back_within_its_stage_and_refuses_another_stages_state(recipe, unbroken):
    loader = shardeck.Recipe(recipe).stages(unbroken[31].state)[0].loader(None)
    for done in (36, 32, 34):
        loader.load_state_dict(unbroken[done - 1].state)
        assert torch.equal(loader.peek()["input_ids"], unbroken[done].inputs)
    for other in (unbroken[30].state, shardeck.DistributedSampler(9).state_dict()):
        with pytest.raises(ValueError, match=r"pass it to recipe\.stages"):
            loader.load_state_dict(other, remix=True)


def test_a_skip_reaches_into_the_next_stage(recipe, unbroken):
    seen = {}
    for each in shardeck.Recipe(recipe).stages():
        loader = each.loader(None)
        if each.name == "main":
            loader.skip(range(22, 26))
        for batch in loader:
            seen[loader.update] = batch["input_ids"]
    assert list(seen) == [*range(22), *range(26, 40)]
    assert all(torch.equal(inputs, unbroken[update].inputs) for update, inputs in seen.items())


def test_validation_has_every_source_and_no_token_of_training(recipe, unbroken):
    for each in shardeck.Recipe(recipe).stages():
        loaders = each.validation(4)
        assert list(loaders) == list(recipe["sources"])
        for name, loader in loaders.items():
            held = torch.cat([batch["input_ids"] for batch in loader]).numpy()
            assert (held.shape[1], len(np.intersect1d(held, inputs_of(unbroken, name)))) == (
                each.seq_len,
                0,
            )
            assert set(held[held > 0] // recipes.SPAN) == {recipes.NUMBERS[name]}


def test_a_held_out_part_that_is_shorter_than_a_sequence_is_one_shorter_sequence(recipe):
    recipe = recipe | {"stages": [stage("long", 512, 512, 512, web=1)]}
    (batch,) = shardeck.Recipe(recipe).stages()[0].validation(4)["code"]
    held_out = shardeck.Corpus(recipe["sources"]["code"]["path"]).split([95, 5], by="file")[1]
    assert batch["input_ids"].tolist() == [np.concatenate(list(held_out))[:-1].tolist()]


def test_the_loaders_options_pass_through(recipe, unbroken):
    first = shardeck.Recipe(recipe).stages()[0]
    options = {"style": "megatron", "source_key": None, "collate_fn": list, "seed_samples": True}
    items = next(iter(first.loader(8, **options)))
    assert set(items[0]) == {"tokens", "labels", "position_ids", "loss_mask"}
    assert torch.equal(torch.stack([item["tokens"] for item in items]), unbroken[0].inputs)
    assert "cu_seqlens" in first.loader(8, varlen=True).peek()
    with pytest.raises(ValueError, match="seed=5 conflicts"):
        first.loader(8, seed=5)
    with pytest.raises(ValueError, match="style must be"):
        first.validation(8, style="hf")


def test_a_recipe_is_copied_and_pickled_and_cannot_be_changed(recipe, unbroken):
    opened = shardeck.Recipe(recipe)
    for twin in (copy.deepcopy(opened), pickle.loads(pickle.dumps(opened))):
        assert torch.equal(twin.stages()[0].loader(None).peek()["input_ids"], unbroken[0].inputs)
    with pytest.raises(AttributeError, match="no effect"):
        opened.scale = 0.1
    with pytest.raises(AttributeError):
        opened.stages()[0].seq_len = 8


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "missing the key"),
        (shardeck.DistributedSampler(9).state_dict(), "must be that of a recipe's"),
        ("state.json", "must be a dict"),
    ],
)
def test_a_state_of_no_recipe_is_refused(recipe, state, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shardeck.Recipe(recipe).stages(state)


@pytest.mark.parametrize("field", ["scale", "plan", "lowered", "stages", "sources"])
@pytest.mark.parametrize("value", [None, [[]], {"web": [1]}, -1.5])
def test_a_damaged_note_is_refused_or_changes_no_source(recipe, unbroken, field, value):
    order = json.loads(unbroken[9].state["order"])
    order["recipe"][field] = value
    state = unbroken[9].state | {"order": json.dumps(order)}
    if field == "plan":  # which only tells whether the file was edited
        assert len(updates(recipe, state)) == 30
    else:
        with pytest.raises(ValueError, match=r"damaged|scale is"):
            shardeck.Recipe(recipe).stages(state)


# The plan, and its promises


def check_against_the_plan(recipe, run, plan):
    for each, planned in zip(recipe["stages"], plan["stages"], strict=True):
        own = [update for update in run if update.stage == each["name"]]
        tokens = sum(update.inputs.numel() for update in own)
        assert (len(own), tokens) == (planned["updates"], planned["tokens"])
        sizes = each["batch_tokens"]
        assert 0 <= each["tokens"] * plan.get("scale", 1) - tokens < max(sizes.values())
    for row in plan["sources"]:
        if not recipe["sources"][row["source"]].get("packing"):
            own = [update for update in run if update.stage == row["stage"]]
            assert len(inputs_of(own, row["source"])) == row["tokens"]
    for name, source in recipe["sources"].items():
        read = (inputs_of if source.get("packing") else targets_of)(run, name)
        laps = max((row["laps"] for row in plan["sources"] if row["source"] == name), default=0)
        assert (
            max(repeats(read), default=0)
            <= math.ceil(laps)
            <= math.ceil(source.get("max_laps", laps))
        )
        assert len(read) <= laps * trained_on(recipe, name).num_tokens * 1.2 + 64
        assert laps <= source.get("max_laps", laps)


@st.composite
def any_recipe(draw, base):
    sources = {}
    for name, source in base["sources"].items():
        cap = draw(st.sampled_from([None, None, 0.5, 1, 2, 3.3]))
        packing = draw(st.sampled_from([None, None, "best_fit", "whole"]))
        options = {"path": source["path"], "max_laps": cap, "packing": packing}
        options["too_long"] = packing and "split"
        sources[name] = {key: value for key, value in options.items() if value}
    stages = []
    for number in range(draw(st.integers(1, 4))):
        weights = draw(
            st.dictionaries(st.sampled_from(list(sources)), st.integers(1, 9), min_size=1)
        )
        ramp = {0: 192} | draw(st.sampled_from([{}, {200: 384}, {192: 384, 600: 576}]))
        seq_len = draw(st.sampled_from([8, 16, 48]))
        stages.append(stage(f"s{number}", draw(st.integers(601, 4000)), seq_len, ramp, **weights))
    return base | {"seed": draw(st.integers(-1, 1)), "sources": sources, "stages": stages}


@settings(max_examples=60)
@given(data=st.data())
def test_any_recipe_runs_as_planned_or_both_are_refused(recipe, tmp_path_factory, data):
    recipe = data.draw(any_recipe(recipe))
    path = saved(recipe, tmp_path_factory.getbasetemp() / "any.yaml")
    try:
        plan = ask(f"plan {path}")
    except AssertionError as refusal:
        with pytest.raises(ValueError, match="max_laps is") as error:
            shardeck.Recipe(path).stages()
        assert str(error.value) in str(refusal)  # noqa: PT017 (either may happen)
        return
    run = updates(path)
    check_against_the_plan(recipe, run, plan)
    done = data.draw(st.integers(1, len(run)))
    assert updates(path, run[done - 1].state, ranks=2) == run[done:]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A fifth of chat's rows is padding. Both caps bind."""
    folder = tmp_path_factory.mktemp("large")
    recipes.write(folder, "web", 0, 100_000, longest=60)
    recipes.write(folder, "code", 0, 40_000, longest=60)
    recipes.write(folder, "chat", 0, 25_000, longest=32, shortest=18)
    sources = {name: {"path": str(folder / name)} for name in ("web", "code", "chat")}
    sources["code"] |= {"max_laps": 2}
    sources["chat"] |= {"packing": "whole", "max_laps": 3}
    stages = [
        stage("main", 6_000_000, 32, {0: 512}, web=4, code=4, chat=2),
        stage("anneal", 2_000_000, 32, {0: 256}, web=2, code=2, chat=6),
    ]
    return {"validation": "5%", "sources": sources, "stages": stages}


def measured(recipe, scale):
    """By stage and source: the real tokens in its batches."""
    tokens = {}
    for each in shardeck.Recipe(recipe, scale).stages():
        counts = np.zeros(3, np.int64)
        for batch in each.loader(None):
            np.add.at(counts, batch["source"].numpy(), (batch["input_ids"] != 0).sum(1).numpy())
        tokens[each.name] = dict(zip(each.sources, counts.tolist(), strict=True))
    return tokens


def test_shares_are_of_real_tokens_caps_shape_them_and_a_proxy_repeats_alike(large, tmp_path):
    path = saved(large, tmp_path / "large.yaml")
    plan, full, proxy = ask(f"plan {path}"), measured(large, 1), measured(large, 0.01)
    assert plan["stages"][1]["percent_padding"] > 10
    for row in plan["sources"]:
        own = full[row["stage"]]
        assert own[row["source"]] / sum(own.values()) == pytest.approx(row["share"], rel=0.002)
    for name in large["sources"]:
        corpus = trained_on(large, name)
        sample = corpus.sample(corpus.num_tokens // 100)
        laps, small = (sum(own[name] for own in each.values()) for each in (full, proxy))
        assert small / sample.num_tokens == pytest.approx(laps / corpus.num_tokens, rel=0.02)
        if cap := large["sources"][name].get("max_laps"):
            assert cap * 0.998 < laps / corpus.num_tokens <= cap


def test_without_a_cap_the_shares_are_the_weights_also_under_padding(large):
    sources = {name: each | {"max_laps": None} for name, each in large["sources"].items()}
    for name, tokens in measured(large | {"sources": sources}, 0.05).items():
        (weights,) = (each["weights"] for each in large["stages"] if each["name"] == name)
        shares = {source: 10 * count / sum(tokens.values()) for source, count in tokens.items()}
        assert shares == pytest.approx(weights, rel=0.01)
