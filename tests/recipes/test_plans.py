"""`shardeck plan recipe.yaml`, how `max_laps` shapes a mix, and the other commands' `--recipe`."""

import json

import pytest
from support import corpora, recipes
from support.command import ask, refusal
from support.processes import python
from support.recipes import saved, stage, updates

import shardeck


@pytest.fixture
def plan(tmp_path):
    """Of sources that have so many million tokens, with any options."""

    def planned(sources, *stages, asking=ask):
        listed = {}
        for number, (name, (millions, options)) in enumerate(sources.items()):
            corpora.sparse(tmp_path / name, [1000] * (1000 * millions - 1) + [1000 - number])
            with open(tmp_path / f"{name}.bin", "r+b") as file:
                file.write(bytes(range(1, 201)))
            listed[name] = {"path": name} | options
        answer = asking(f"plan {saved({'sources': listed, 'stages': stages}, tmp_path / 'r.yaml')}")
        return (
            answer
            if asking is refusal
            else {(r["stage"], r["source"]): r for r in answer["sources"]}
        )

    return planned


def column(rows, name):
    return pytest.approx({key: row[name] for key, row in rows.items()}, rel=2e-3)


def test_a_capped_source_is_lowered_and_the_others_take_up_the_difference_in_proportion(plan):
    sources = {"web": (99, {}), "code": (9, {}), "wiki": (1, {"max_laps": 4})}
    rows = plan(sources, stage("main", "100M", 100, 1000, web=6, code=2, wiki=2))
    assert column(rows, "share") == {
        ("main", "web"): 0.72,
        ("main", "code"): 0.24,
        ("main", "wiki"): 0.04,
    }
    assert [row["note"] for row in rows.values()] == ["", "", "limited by max_laps"]
    assert 3.99 < rows["main", "wiki"]["laps"] <= 4


def test_a_source_that_takes_up_a_difference_may_reach_its_own_cap(plan):
    sources = {"web": (99, {}), "code": (11, {"max_laps": 2}), "wiki": (1, {"max_laps": 4})}
    rows = plan(sources, stage("main", "100M", 100, 1000, web=6, code=2, wiki=2))
    assert column(rows, "share") == {
        ("main", "web"): 0.74,
        ("main", "code"): 0.22,
        ("main", "wiki"): 0.04,
    }


def test_a_cap_is_for_the_whole_run_so_an_early_stage_leaves_a_later_one_its_part(plan):
    sources = {"web": (99, {}), "chat": (1, {"max_laps": 3})}
    stages = stage("main", "10M", 100, 1000, web=1, chat=1), stage("tune", "2M", 200, 1000, chat=1)
    rows = plan(sources, *stages)
    assert column(rows, "tokens") == {
        ("main", "web"): 9e6,
        ("main", "chat"): 1e6,
        ("tune", "chat"): 2e6,
    }


def test_caps_that_only_just_leave_room_are_all_kept(plan):
    sources = {f"s{n}": (n, {"max_laps": 2}) for n in range(1, 9)}
    rows = plan(sources, stage("main", "71.9M", 100, 1000, **dict.fromkeys(sources, 1)))
    assert all(1.98 < row["laps"] <= 2 for row in rows.values())


def test_a_run_may_take_exactly_its_cap(plan):
    rows = plan({"web": (1, {"max_laps": 2})}, stage("main", 2 * 999_900, 100, 100, web=1))
    assert rows["main", "web"]["laps"] == 2


def test_a_packed_source_begins_a_new_lap_at_a_new_length_and_its_cap_counts_that(plan):
    stages = [stage(f"{n}", "3M", n, 4000, web=1, chat=1) for n in (1000, 2000)]
    rows = plan({"web": (99, {}), "chat": (1, {"packing": "whole"})}, *stages)
    assert [
        (round(rows[n, "chat"]["laps"], 2), rows[n, "chat"]["note"]) for n in ("1000", "2000")
    ] == [
        (1.5, ""),
        (3.5, "begins a new lap"),
    ]
    rows = plan({"web": (99, {}), "chat": (1, {"packing": "whole", "max_laps": 3.2})}, *stages)
    assert [rows[n, "chat"]["laps"] for n in ("1000", "2000")] == pytest.approx(
        [1.2, 3.2], abs=0.01
    )
    message = plan(
        {"web": (99, {}), "chat": (1, {"packing": "whole", "max_laps": 1})}, *stages, asking=refusal
    )
    assert "sources.chat.max_laps is 1, but that leaves it no share" in message


def test_the_factors_of_several_caps_and_a_new_lap_are_pinned(tmp_path):
    sources = {"web": {}, "code": {"max_laps": 1.5}, "chat": {"max_laps": 2.2, "packing": "whole"}}
    for number, (name, options) in enumerate(sources.items()):
        documents = corpora.numbered(d % (13 - number) + 1 for d in range(2000 >> number))
        options["path"] = corpora.megatron(tmp_path / name, documents)
    stages = [stage(f"{n}", 30_000, n, 160, web=1, code=2, chat=2) for n in (16, 32)]
    recipe = {"sources": sources, "stages": stages}
    state = shardeck.Recipe(recipe).stages()[0].loader(None).state_dict()
    assert json.loads(state["order"])["recipe"]["lowered"] == {
        "chat": 0.06737555421591757,
        "code": 0.1096125723666045,
    }


@pytest.mark.parametrize("web", [{"max_laps": 1}, None])
def test_if_the_others_cannot_take_up_the_difference_that_is_an_error(plan, web):
    sources = {"wiki": (1, {"max_laps": 4})} | ({"web": (5, web)} if web else {})
    message = plan(
        sources, stage("main", "10M", 100, 1000, **dict.fromkeys(sources, 1)), asking=refusal
    )
    assert "the other sources cannot take up the difference" in message


@pytest.mark.parametrize(
    ("options", "later", "message"),
    [
        ({"packing": "whole"}, ("1M", 500, 500), "stages.b.weights.web: document 0, in"),
        ({}, ("9M", 2_000_000, "2M"), "stages.b.weights.web: the corpus is shorter than one"),
        ({}, (999, 1000, 1000), "stages.b.tokens is 999, which is less than one update"),
        ({"validation": "0.01%"}, ("1M", 500, 500), "sources.web holds out nothing"),
    ],
)
def test_it_fails_if_a_later_stage_would(plan, options, later, message):
    stages = stage("a", "1M", 1000, 1000, web=1), stage("b", *later, web=1)
    assert message in plan({"web": (1, options)}, *stages, asking=refusal)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    path = saved(recipes.small(folder), folder / "recipe.yaml")
    run = updates(path)
    for done in (28, 40):
        (folder / f"{done}.json").write_text(json.dumps(run[done - 1].state))
    return path, run


def test_with_a_state_it_plans_what_is_left(small):
    path, _ = small
    whole, left = ask(f"plan {path}"), ask(f"plan {path} --state {path.parent}/28.json")
    assert (left["saved_update"], left["updates"], left["tokens_left"]) == (28, 40, 3072)
    assert [row["updates"] for row in left["stages"]] == [4, 8]
    ends = ([(row["laps"], row["note"]) for row in each["sources"][-5:]] for each in (left, whole))
    assert next(ends) == next(ends)
    assert ask(f"plan {path} --state {path.parent}/40.json") == {"stages_left": 0}


def test_it_tells_of_a_source_in_no_stage_and_of_contexts_that_an_earlier_stage_has_cut(
    plan, small
):
    stages = [stage(f"{n}", "1.5M", n, 8000, web=1) for n in (100, 400, 200, 800)]
    notes = [row["note"] for row in plan({"web": (4, {})}, *stages).values()]
    assert notes == ["", *[f"contexts of {n} until its lap ends" for n in (100, 100, 200)]]
    path, recipe = small[0].with_name("unread.yaml"), json.loads(small[0].read_text())
    assert (
        ask(f"plan {saved(recipe | {'stages': recipe['stages'][:1]}, path)}")["in_no_stage"]
        == "wiki"
    )


def test_a_documents_laps_count_on_across_stages(tmp_path):
    recipes.write(tmp_path, "web", 0, 20)
    stages = [stage(f"{n}", 1000, n, 40, web=1) for n in (5, 10, 20)]
    path = saved({"sources": {"web": "web"}, "stages": stages}, tmp_path / "recipe.yaml")
    state = saved(updates(path)[-1].state, tmp_path / "state.json")
    laps = [row["lap"] for row in ask(f"document web:7 --state {state} --recipe {path}")["seen"]]
    planned = ask(f"plan {path}")["sources"][-1]["laps"]
    assert (laps == sorted(laps), set(laps) | {int(planned)}) == (
        True,
        set(range(int(planned) + 1)),
    )


def test_it_checks_a_jobs_shape_and_refuses_other_flags(small):
    path, _ = small
    assert ask(f"plan {path} -w 4 -b 2") == ask(f"plan {path}")
    assert "stages.main.batch_tokens makes updates of 8 sequences" in refusal(
        f"plan {path} -w 8 -b 2"
    )
    assert "--seed does not apply" in refusal(f"plan {path} --seed 0")
    assert "--batch-size needs --world-size" in refusal(f"plan {path} -b 2")
    assert "--scale does not apply" in refusal("plan --size 9 -w 1 -b 1 --scale 0.5")
    assert "scale must be" in refusal(f"plan {path} --scale 2")


def test_the_other_commands_find_every_stages_documents_by_the_recipe(small):
    path, run = small
    flags = f"--state {path.parent}/40.json --recipe {path}"
    for update in (0, 30, 39):
        spans = ask(f"step {update} {flags}")["documents"]
        firsts = {span["row"]: span for span in reversed(spans)}
        assert len(firsts) == len(run[update].inputs)
        for row, span in firsts.items():
            tokens = shardeck.Corpus(span["file"])[span["row_in_file"]]
            assert run[update].inputs[row, 0] == tokens[span["start"]]
    seen = ask(f"document {span['file']}:{span['row_in_file']} {flags}")["seen"]
    assert 39 in [row["update"] for row in seen]
    other = saved(json.loads(path.read_text()) | {"validation": "9%"}, path.parent / "other.yaml")
    assert "is not what this run read" in refusal(f"step 0 {flags} --recipe {other}")


def test_it_draws_the_plan_without_torch(small, tmp_path):
    command = ["plan", str(small[0]), "--plot", str(tmp_path / "plan.svg")]
    code = f"import sys, shardeck._cli.command as c; c.main({command}); print(sorted(sys.modules))"
    assert "'torch'" not in python("-c", code)
    drawn = (tmp_path / "plan.svg").read_text()
    assert all(f"<!-- {text} -->" in drawn for text in ("anneal", "wiki", "share of tokens (%)"))
