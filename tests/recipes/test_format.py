"""A recipe's file: version 1 as it is pinned, as people type it, and with their mistakes."""

import hashlib
import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
from support import corpora, recipes
from support.command import ask, refusal
from support.processes import TESTS
from support.recipes import stage, updates

import shardeck

FIXTURE = TESTS / "fixtures/recipe_v1"


def write_version_1(folder):
    shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
    names = ("web/0", "web/1", "code/a", "code/b", "chat", "books", "bare/0")
    documents = corpora.numbered((7 * d * d + 3 * d + 20) % 23 + 1 for d in range(100 * len(names)))
    for name, (start, stop) in zip(names, pairwise(range(0, 701, 100)), strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        corpora.megatron(folder / name, documents[start:stop])
    (folder / "bare/0.idx").unlink()
    (corpora.joined(documents[400:500], "int32") % 3 > 0).tofile(folder / "chat.mask")
    return folder / "recipe.yaml"


def digests(run):
    rows = (json.dumps([u.sources, u.inputs.tolist(), u.targets.tolist()]) for u in run)
    return [hashlib.sha256(row.encode()).hexdigest()[:8] for row in rows]


def test_version_1_keeps_its_plan_and_its_batches_and_its_states_resume(tmp_path):
    path, pinned = write_version_1(tmp_path), json.loads((FIXTURE / "pinned.json").read_text())
    rows = [[r["stage"], r["source"], r["tokens"]] for r in ask(f"plan {path}")["sources"]]
    assert rows == pinned["tokens"]
    assert " ".join(digests(updates(path))) == pinned["updates"]
    assert " ".join(digests(updates(path, scale=0.25))) == pinned["updates at scale 0.25"]
    for done, state in pinned["states"].items():
        assert digests(updates(path, state)) == pinned["updates"].split()[int(done) :]


TYPED = """\
validation: 5%
sources:
  web: {path: données/web, shuffle: cuts}
  code:
    path: données/code
    max_laps: 2
stages:
  - name: main
    tokens: 60000
    seq_len: 16
    batch_tokens: {0: 128, 1000: 256}
    weights: {web: 8, code: 2}
"""


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed") / "run [1]"
    for name in ("web", "code"):
        recipes.write(folder / "données", name, 0, 100)

    def file(old="", new="", encoding="utf-8"):
        assert old in TYPED
        (folder / "recipe.yaml").write_bytes(TYPED.replace(old, new).encode(encoding))
        return f"'{folder}/recipe.yaml'"

    return file


@pytest.mark.parametrize(
    "change",
    [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", "  # a comment\n\n"),
        ("\n", "\r\n", "utf-8-sig"),
        ("\n", "\r\n", "utf-16"),
        ("validation", "---\nvalidation"),
        *(("60000", n) for n in ('"60000"', "60_000", "6e4", "6.0E+4", "0.06M", "60k", "'60 K'")),
        *(("60000", n) for n in ("60,000", "060000", "0.00006B", "0.00000006T", "!!str 60000")),
        *(("5%", share) for share in ("0.05", "'5 %'", "5e-2", "5.0%")),
        ("{0: 128, 1000: 256}", "{'1K': '256', '0': 128}"),
        ("{web: 8, code: 2}", "{code: 20%, web: 80%}"),
        ("{web: 8, code: 2}", "{web: 0.8, code: .2}"),
        ("{web: 8, code: 2}", "{web: 800B, code: 0.2T}"),
        ("cuts", "CUTS, mmap: Yes, max_laps: ~"),
        ("données/web", "'./données/web/'"),
        ("données/web", "données/web/*.bin"),
        ("données/web", "[données/web/part_0]"),
    ],
)
def test_as_people_type_it_it_gives_the_same_plan(typed, change):
    expected = ask(f"plan {typed()}")
    assert ask(f"plan {typed(*change)}") == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            ("max_laps", "max_lap"),
            "line 6: sources.code.max_lap is an unknown key: did you mean 'max_laps'?",
        ),
        (("stages", "Stages"), "line 7: Stages is an unknown key: did you mean 'stages'?"),
        (
            ("seq_len", "seqlen"),
            "line 10: stages.0.seqlen is an unknown key: did you mean 'seq_len'?",
        ),
        (
            ("shuffle: cuts", "style: plain"),
            "sources.web.style belongs to the program: pass it to stage.loader",
        ),
        (
            ("code: 2}", "cod: 2}"),
            "line 12: stages.main.weights.cod is an unknown source: did you mean 'code'?",
        ),
        (("web: 8", "web:8"), "weights.web:8 is an unknown source: did you mean 'web'?"),
        (("code: 2}", "web: 2}"), "line 12: stages.main.weights.web is given twice"),
        (("  code:\n", "  web:\n"), "line 4: sources.web is given twice, first on line 3"),
        (
            ("256}", "250}"),
            "line 11: stages.main.batch_tokens.1000 is 250, which is no multiple of seq_len, "
            "16: write 240 or 256",
        ),
        (("{0: 128, 1000: 256}", "8"), "no multiple of seq_len, 16: write 16"),
        (("{0: 128, ", "{"), "batch_tokens must start at 0"),
        (("{0: 128, ", "{0: 128, 1K: 64, "), "one size for each number of tokens"),
        (("1000: 256", "20: 256"), "its keys count tokens, and not updates"),
        (("shuffle: cuts", "exclude: {données/code/part_0: 1}"), "none of its files is this"),
        (("1000: 256", "1M: 256"), "batch_tokens.1M is never reached"),
        (("256}", "1,024}"), "batch_tokens.024 has no value. Inside braces a comma ends a number"),
        (("code: 2}", "code: 0,5}"), "Inside braces a comma ends a number"),
        (("60000", "60.000"), "line 9: stages.main.tokens must be a whole number"),
        (("60000", "1e99"), "tokens must be between 1 and"),
        (("60000", ""), "stages.main.tokens has no value"),
        (("60000", "[1]"), "tokens must be a single value"),
        (("    tokens: 60000\n", ""), "line 8: stages.main lacks the key 'tokens'"),
        (("16", "4K"), "seq_len must be written in full"),
        (("max_laps: 2", "max_laps:"), "sources.code.max_laps has no value"),
        (("max_laps: 2", "max_laps: 0"), "max_laps must be above 0"),
        (("5%", "5"), "line 1: validation must be a share such as 0.1%"),
        (("5%", "0,5%"), "validation must be a number"),
        (("web: 8", "web: -8"), "weights.web must be a number such as 4 or 0.5, and not negative"),
        (("web: 8", "web: 80%"), "weights add up to 280.0%"),
        (("{web: 8, code: 2}", "{web: 0}"), "must give some source a weight"),
        (("{web: 8, code: 2}", "[8, 2]"), "weights must have keys and values"),
        (("cuts", "cut"), "sources.web.shuffle cannot be 'cut': did you mean 'cuts'?"),
        (("shuffle: cuts", "too_long: drop"), "sources.web: too_long='drop' would have no effect"),
        (("shuffle: cuts", "exclude: [1]"), "sources.web.exclude numbers the documents"),
        (("shuffle: cuts", "exclude: {wbe.bin: all}"), "sources.web.exclude: no such file"),
        (("shuffle: cuts", "exclude: {données/web/part_0: [100]}"), "has document 100"),
        (("validation: 5%", "exclude: {données/web/part_1.bin: 3}"), "exclude: no such file"),
        (("validation: 5%", "exclude: recipe.yaml"), "recipe.yaml is not JSON"),
        (("données/web", "données/wbe"), "line 3: sources.web: "),
        (("données/code", "données/web"), "has some of the same data as"),
        (("  code:\n", "  code@1:\n"), "has an @ in its name"),
        (("  - name", "    name"), "stages must be a list"),
        (("validation: 5%", "version: 2\nnew: 1"), "version is newer than this release reads"),
        (("    path", "\tpath"), "found character '\\t' that cannot start any token (line 5)"),
        (("code: 2}", "code: 2"), "while parsing a flow mapping (line 12)"),
        (("validation: ", "validation:\xa0"), "It has a no-break space"),
        (("stages:", "---\nstages:"), "expected a single document"),
        (("", "", "cp1252"), "line 3: invalid continuation byte. Save it as UTF-8"),
        (("5%", "!!python/object/apply:os.getcwd []"), "validation has the tag"),
        (("{web: 8, code: 2}", "&loop {<<: *loop}"), "merges itself"),
        (("5%", "[" * 5000), "is nested too deeply"),
        ((TYPED, ""), "recipe.yaml must have keys and values"),
    ],
)
def test_a_mistake_is_named_with_its_place(typed, change, message):
    assert message in refusal(f"plan {typed(*change)}")


def test_merges_of_merges_take_no_longer_than_their_text(typed):
    merges = "".join(f"  s{n + 1}: &s{n + 1} {{<<: [*s{n}, *s{n}]}}\n" for n in range(60))
    assert "same data" in refusal(
        f"plan {typed('  code:', f'  s0: &s0 {{path: données/web}}{chr(10)}{merges}  code:')}"
    )


@pytest.mark.parametrize(
    "change",
    [
        ("shuffle: cuts", "storage_options: {secret_access_key: hunter2}"),
        ("shuffle: cuts", "storage_options: {endpoint: 'http://me:hunter2@127.0.0.1:9'}"),
        ("shuffle: cuts", "storage_options: hunter2"),
        ("shuffle: cuts", "password: hunter2"),
        ("shuffle: cuts}", "storage_options: {token: hunter2]"),
        ("données/web", "'s3://me:hunter2@bucket/web'"),
        ("données/web", "'http://127.0.0.1:9/web.bin?signature=hunter2'"),
    ],
)
def test_a_secret_is_refused_and_not_shown(typed, change):
    message = refusal(f"plan {typed(*change)}")
    assert ("line 3" in message, "hunter2" in message) == (True, False)


@pytest.mark.parametrize("keys_in", ["the argument", "the environment"])
def test_a_recipe_in_a_bucket_reads_beside_itself(store, tmp_path, monkeypatch, keys_in):
    options = store.storage_options if keys_in == "the argument" else None
    for name, value in () if options else store.environment.items():
        monkeypatch.setenv(name, value)
    path = write_version_1(tmp_path)
    path.write_text(path.read_text().replace("cache: cache", f"cache: {tmp_path}/cache"))
    expected, bucket = updates(path, until=3), store.bucket(tmp_path)
    recipe = shardeck.Recipe(bucket.url("recipe.yaml"), storage_options=options)
    loader = recipe.stages(expected[1].state)[0].loader(None)
    batch = next(iter(loader))
    assert batch["input_ids"].equal(expected[2].inputs)
    assert batch["targets"].equal(expected[2].targets)
    assert loader.state_dict() == expected[2].state
    assert store.storage_options["secret_access_key"] not in repr(recipe)


def test_a_blocklist_in_a_bucket_is_reached_by_the_recipes_own_endpoint(store, tmp_path):
    recipes.write(tmp_path, "web", 0, 100)
    (tmp_path / "blocked.json").write_text('{"web/part_0.bin": "all"}')
    bucket = store.bucket(tmp_path)
    recipe = {"exclude": bucket.url("blocked.json"), "sources": {"web": bucket.url("web")}}
    recipe |= {"storage_options": {"endpoint": store.endpoint}}
    (update,) = updates(recipe | {"stages": [stage("main", 64, 8, 64, web=1)]})
    assert update.targets.unique().tolist() == [-100]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('["1", 2.0]', [1, 2]),
        ("3", [3]),
        ('" All"', range(100)),
        ('""', None),
        ('[1], "web/part_0.bin": [2]', None),
    ],
)
def test_a_blocklists_file_is_read_as_meant_or_refused(tmp_path, rows, expected):
    recipes.write(tmp_path, "web", 0, 100)
    (tmp_path / "blocked.json").write_text(f'{{"web/part_0.bin": {rows}}}')
    recipe = {"sources": {"web": tmp_path / "web"}, "stages": [stage("main", 4000, 8, 4000, web=1)]}
    from_file = recipe | {"exclude": tmp_path / "blocked.json"}
    if expected is None:
        with pytest.raises(ValueError, match=r"part_0\.bin (has no value|is given twice)"):
            shardeck.Recipe(from_file)
    else:
        listed = recipe | {"exclude": {tmp_path / "web/part_0.bin": expected}}
        assert updates(from_file) == updates(listed) != updates(recipe)


def test_a_dict_may_hold_corpora_arrays_and_floats(tmp_path):
    recipes.write(tmp_path, "web", 0, 100)
    corpus = shardeck.Corpus(tmp_path / "web")
    chosen = corpus.select(corpus.lengths() > 20)
    sources = {"web": {"path": chosen, "exclude": np.arange(len(chosen) - 1)}}
    run = updates({"sources": sources, "stages": [stage("main", 2e3, np.int64(10), 1e2, web=0.5)]})
    assert set(recipes.targets_of(run, "web")) == set(chosen[-1][1:])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"path": "web", "packing": "best_fit"}, None),
        ({"path": "half.corpus"}, None),
        ({"path": "web"}, "same data"),
        ({"path": "copy"}, "same data"),
        ({"path": "web/part_1"}, "same data"),
        ({"path": "web", "packing": "best_fit", "max_laps": 1}, "same data"),
        ({"path": "web/part_1", "packing": "best_fit", "validation": "100%"}, "web would train on"),
        (
            {"path": "half.corpus", "validation": 0},
            "other would train on documents that 'web' holds",
        ),
        ({"path": "half.corpus", "validation": "100%"}, "web would train on"),
        ({"path": "split.corpus"}, "web would train on"),
        ({"path": "split.corpus", "validation": 0}, None),
        ({"path": "early.corpus", "validation": 0}, None),
        ({"path": "half.corpus", "validation": "20%"}, "web would train on"),
    ],
)
def test_two_sources_over_the_same_files(tmp_path, monkeypatch, other, message):
    monkeypatch.chdir(tmp_path)
    for file in range(2):
        recipes.write(tmp_path, "web", file, 100)
    shutil.copytree("web", "copy")
    shardeck.Corpus("web").select(np.arange(200) % 2 == 1).save("half.corpus")
    shardeck.Corpus("web").select(np.arange(200) % 100 < 90).save("early.corpus")
    shardeck.Corpus("web").split([9, 1], by="file")[0].select(range(150)).save("split.corpus")
    stages = [stage(f"{n}", 640, n, 64, web=1, other=int(n > 8)) for n in (8, 16, 32)]
    recipe = {"validation": "10%", "sources": {"web": "web", "other": other}, "stages": stages}
    if message is None:
        assert len(updates(recipe)) == 30
    else:
        with pytest.raises(ValueError, match=message):
            shardeck.Recipe(recipe)


@pytest.mark.parametrize("scale", [0, -1, 1.5, float("nan"), True, "0.1", None])
def test_a_bad_scale_is_named(scale):
    with pytest.raises(ValueError, match="scale must be a number above 0"):
        shardeck.Recipe({}, scale)
