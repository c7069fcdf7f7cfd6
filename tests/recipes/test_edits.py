"""A recipe that is edited at a resume: the past comes from the state, the future from the file."""

import copy
import json
import shutil

import numpy as np
import pytest
from support import recipes
from support.recipes import inputs_of, repeats, stage, targets_of, updates

import shardeck


@pytest.fixture
def recipe(tmp_path):
    return recipes.small(tmp_path)


def edited(recipe, key, value):
    """A value of `...` deletes the key."""
    holder = recipe = copy.deepcopy(recipe)
    *path, last = (int(part) if part.isdigit() else part for part in key.split("."))
    for part in path:
        holder = holder[part]
    if value is ...:
        del holder[last]
    else:
        holder[last] = value
    return recipe


def resumed(recipe, before):
    """Also from a later state of the edited run, which must give the same."""
    after = updates(recipe, before[-1].state)
    assert updates(recipe, after[1].state, ranks=2) == after[2:]
    assert [each.number for each in before + after] == list(range(len(before + after)))
    return after


@pytest.mark.parametrize("done", [10, 24, 35])
def test_new_files_come_before_any_repeat(recipe, tmp_path, done):
    recipe = edited(recipe, "stages.2.tokens", 20_000)
    before = updates(recipe, until=done)
    recipes.write(tmp_path, "web", 2, 100)
    tokens = targets_of(before + resumed(recipe, before), "web")
    _, firsts = np.unique(tokens, return_index=True)
    first_repeat = np.setdiff1d(np.arange(len(tokens)), firsts)[0]
    new = shardeck.Corpus(tmp_path / "web/part_2").split([95, 5], by="file")
    assert np.mean([np.isin(each, tokens[:first_repeat]).any() for each in new[0]]) > 0.95
    assert not np.isin(np.concatenate(list(new[1])), tokens).any()


def test_a_new_source_joins_the_stage_that_is_under_way(recipe, tmp_path):
    before = updates(recipe, until=10)
    recipes.write(tmp_path, "new", 0, 200)
    recipe = edited(
        edited(recipe, "sources.new", str(tmp_path / "new")),
        "stages.0.weights",
        {"web": 1, "new": 1},
    )
    after = resumed(recipe, before)
    assert len(inputs_of(after, "new")) == pytest.approx(14 * 128, abs=32)
    assert set(repeats(targets_of(before + after, "web"))) == {1}


def test_a_future_weight_changes_nothing_before_it(recipe):
    unbroken = updates(recipe)
    after = resumed(edited(recipe, "stages.1.weights.wiki", 3), unbroken[:24])
    assert len(inputs_of(after[:8], "wiki")) == pytest.approx(1536, abs=32)
    recipe = edited(recipe, "sources.code.max_laps", ...)
    unbroken = updates(recipe)
    assert (
        resumed(edited(recipe, "stages.1.weights.wiki", 3), unbroken[:10])[:14] == unbroken[10:24]
    )


@pytest.mark.parametrize(
    ("done", "key", "value", "counts"),
    [
        (10, "stages.0.tokens", 10_240, {"main": 34, "anneal": 8, "long": 8}),
        (10, "stages.0.tokens", 1536, {"anneal": 8, "long": 8}),
        (24, "stages.0.tokens", 5632, {"main": 2, "anneal": 8, "long": 8}),
        (10, "stages.1.tokens", "1.024K", {"main": 14, "anneal": 4, "long": 8}),
        (10, "stages.1", ..., {"main": 14, "long": 8}),
        (10, "stages.0.batch_tokens", {0: 128, 1024: 512}, {"main": 7, "anneal": 8, "long": 8}),
        (10, "stages.0.batch_tokens.2048", 512, {"main": 8, "anneal": 8, "long": 8}),
        (4, "stages.0.batch_tokens", 128, {"main": 36, "anneal": 8, "long": 8}),
        (24, "stages.1.seq_len", 64, {"anneal": 8, "long": 8}),
    ],
)
def test_a_budget_or_a_batch_changes_from_the_resume_on_and_the_cap_holds(
    recipe, done, key, value, counts
):
    before = updates(recipe, until=done)
    after = resumed(edited(recipe, key, value), before)
    assert {each.stage: sum(one.stage == each.stage for one in after) for each in after} == counts
    code = shardeck.Corpus(recipe["sources"]["code"]["path"]).split([95, 5], by="file")[0]
    assert len(inputs_of(before + after, "code")) <= 1.5 * code.num_tokens


def test_a_stage_may_follow_a_finished_run_whose_capped_source_is_used_up(recipe):
    before = updates(recipe)
    recipe["stages"].append(stage("more", 1024, 16, 256, web=1, code=1))
    after = resumed(recipe, before)
    assert (len(after), len(inputs_of(after, "code")) <= 64) == (4, True)


@pytest.mark.parametrize("where", ["exclude", "sources.web.exclude", "file"])
def test_a_blocklist_may_grow_and_may_not_shrink(recipe, tmp_path, where):
    file = str(tmp_path / "web/part_0.bin")

    def blocking(rows):
        if where != "file":
            return edited(recipe, where, {file: rows})
        (tmp_path / "blocked.json").write_text(json.dumps({"web/part_0.bin": rows}))
        return edited(recipe, "exclude", str(tmp_path / "blocked.json"))

    def tokens(rows):
        return np.concatenate([shardeck.Corpus(file)[row] for row in rows])

    unbroken, few, many = updates(recipe), list(range(50)), list(range(200))
    before = updates(blocking(few), until=10)
    after = resumed(blocking(many), before)
    assert all(a.inputs.equal(b.inputs) for a, b in zip(before + after, unbroken, strict=True))
    assert not np.isin(targets_of(before, "web"), tokens(few)).any()
    assert np.isin(targets_of(before, "web"), tokens(many)).any()
    assert not np.isin(targets_of(after, "web"), tokens(many)).any()
    valid = shardeck.Recipe(blocking(many)).stages()[0].validation(64)["web"].peek()
    assert not np.isin(valid["targets"], tokens(many)).any()
    with pytest.raises(ValueError, match=r"sources\.web\.exclude: the state's run excluded 140"):
        shardeck.Recipe(blocking(few)).stages(after[-1].state)


def test_moved_files_and_a_reordered_file_change_nothing(recipe, tmp_path):
    unbroken = updates(recipe)
    shutil.move(tmp_path / "web", tmp_path / "moved")
    recipe = edited(recipe, "sources.web.path", str(tmp_path / "moved"))
    recipe = edited(recipe, "stages.0.weights", {"chat": "10%", "web": "50%", "code": "40%"})
    recipe["sources"] = dict(reversed(recipe["sources"].items()))
    for done in (10, 30):
        assert updates(recipe, unbroken[done - 1].state) == unbroken[done:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    recipe = recipes.small(tmp_path_factory.mktemp("small"))
    return recipe, updates(recipe)


@pytest.mark.parametrize(
    ("done", "key", "value", "message"),
    [
        (1, "seed", 4, "seed is 4, but the saved run had 3"),
        (1, "validation", "6%", "sources.chat.validation is 0.06, but the saved run had 0.05"),
        (1, "sources.web.shuffle", "cuts", "sources.web.shuffle is 'cuts'"),
        (1, "sources.web.seed", 9, "sources.web.seed is 9"),
        (1, "sources.web.eos", 0, "sources.web.eos is 0"),
        (1, "sources.web.isolate_documents", False, "sources.web.isolate_documents is False"),
        (1, "sources.chat.packing", "best_fit", "sources.chat.packing is 'best_fit'"),
        (1, "sources.chat.packing", ..., "sources.chat.packing is None"),
        (1, "stages.0.seq_len", 32, "stages.main.seq_len is 32, but the saved run had 16"),
        (1, "stages.0.name", "first", "stages.0.name must be 'main'"),
        (
            10,
            "stages.0.tokens",
            1500,
            "stages.main.tokens is 1,500, but the saved run has trained on 1,536",
        ),
        (
            10,
            "stages.0.batch_tokens.0",
            256,
            "stages.main.batch_tokens begins with {0: 256, 1024: 256}",
        ),
        (10, "stages.0.batch_tokens.1280", 512, "stages.main.batch_tokens begins with"),
        (10, "stages.0.batch_tokens", 256, "stages.main.batch_tokens begins with {0: 256}"),
        (20, "sources.code.max_laps", 0.5, "sources.code.max_laps is 0.5, but the run has made"),
        (
            24,
            "stages.0.weights.web",
            15,
            "stages.main.weights give 'chat' 5%, but that stage has ended",
        ),
        (24, "stages.0.batch_tokens.1024", 512, "stages.main.batch_tokens begins with"),
        (25, "stages.0.tokens", 9999, "stages.main.tokens is 9999, but the saved run had 5120"),
        (25, "stages.0.batch_tokens.1024", 512, "stages.main.batch_tokens is {0: 128, 1024: 512}"),
        (25, "stages.0", ..., "stages.0.name must be 'main'"),
        (33, "stages.2", ..., "stages.2.name must be 'long'"),
    ],
)
def test_an_edit_that_contradicts_the_past_is_refused_by_its_key(run, done, key, value, message):
    recipe, unbroken = run
    with pytest.raises(ValueError, match="the recipe: ") as error:
        shardeck.Recipe(edited(recipe, key, value)).stages(unbroken[done - 1].state)
    assert message in str(error.value)


def test_other_contradictions(recipe, tmp_path):
    state = updates(recipe, until=10)[-1].state

    def check(recipe, message, scale=1):
        with pytest.raises(ValueError, match=message):
            shardeck.Recipe(recipe, scale).stages(state)

    check(recipe, "scale is 0.5, but the saved run had 1", 0.5)
    check(json.loads(json.dumps(recipe).replace('"code":', '"source":')), "sources lacks 'code'")
    check(
        edited(recipe, "sources.web.path", [str(tmp_path / f"web/part_{n}") for n in (1, 0)]),
        r"web\.path has other tokens",
    )
    recipes.write(tmp_path, "chat", 1, 100, longest=16)
    check(recipe, r"sources\.chat\.path has gained files")
    assert len(updates(edited(recipe, "stages.0.weights.chat", 0), state)) == 30  # a new length
    recipe["sources"]["chat"]["path"] = str(tmp_path / "chat/part_0")
    recipe["sources"]["new"] = {"path": str(tmp_path / "chat/part_1"), "packing": "whole"}
    assert len(updates(recipe, state)) == 30
