"""The command names the samples and the documents that a loop really got."""

import json
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from support.command import ask, refusal, run
from support.corpora import numbered

import shardeck
from shardeck import DataLoader, MixtureSampler, ScheduledBatchSampler, Sequences

SEQ_LEN = 5
NAMES = ("web", "code", "wiki")
CORPORA = "--corpus web='web-*' --corpus code=code --corpus wiki"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """Three corpora in which no two tokens are equal. `web` has two files, and is split."""
    monkeypatch.chdir(tmp_path)
    documents = numbered([index * 7 % 13 for index in range(1, 43)])
    files = {"web-0": slice(0, 12), "web-1": slice(12, 25), "code": slice(25, 33)}
    for prefix, part in (files | {"wiki": slice(33, None)}).items():
        shardeck.Corpus.write(prefix, documents[part], "uint16")
    corpora = [shardeck.Corpus("web-*").split("4,1")[0], *map(shardeck.Corpus, NAMES[1:])]
    return {
        name: Sequences(corpus, SEQ_LEN, seed=len(name), isolate_documents=False)
        for name, corpus in zip(NAMES, corpora, strict=True)
    }


def save(loader):
    Path("run.json").write_text(json.dumps(loader.state_dict()))


def tokens_of(batch):
    inputs, targets = batch["input_ids"].tolist(), batch["targets"].tolist()
    return [[*row, ahead[-1]] for row, ahead in zip(inputs, targets, strict=True)]


def launch(sources, weights, shape, schedule, updates):
    replicas, batch_size = shape
    mixes = [
        MixtureSampler(sources, weights, num_replicas=replicas, rank=r) for r in range(replicas)
    ]
    return [
        DataLoader(
            m.concat(), batch_sampler=ScheduledBatchSampler(m, batch_size, schedule, updates)
        )
        for m in mixes
    ]


@pytest.fixture
def got(data):
    """A run with a ramp, a skip, and a resume that changes all it can. Each update's batches."""
    got = defaultdict(lambda: defaultdict(list))

    def train(loaders, until):
        for rank, loader in enumerate(loaders):
            for batch in loader:
                got[loader.update][rank].append(tokens_of(batch))
                if loader.ends_update and loader.update == until:
                    break
        save(loaders[0])

    first = {name: data[name] for name in ("web", "code")}
    loaders = launch(first, [2, 1], (2, 2), [(0, 4), (3, 8), (9, 16)], 12)
    for loader in loaders:
        loader.skip(range(4, 6))
    train(loaders, 7)
    second = {name: data[name] for name in ("wiki", "code", "web")}
    loaders = launch(second, [1, 3, 1], (3, 1), [(0, 6), (11, 9)], 16)
    for loader in loaders:
        loader.load_state_dict(json.loads(Path("run.json").read_text()), remix=True)
    train(loaders, 13)
    return got


def sequences(ranks):
    return [row for batches in ranks.values() for batch in batches for row in batch]


def spelt_out(documents, data):
    """The tokens of each sequence that a table of documents names."""
    found = defaultdict(list)
    for span in documents:
        place = tuple(span.get(key) for key in ("update", "step", "rank", "batch", "row"))
        tokens = data[span["corpus"]].corpus[span["document"]]
        found[place] += tokens[span["start"] : span["stop"]].tolist()
    return list(found.values())


def test_each_update_is_what_the_loop_got(data, got):
    assert sorted(got) == [0, 1, 2, 3, *range(6, 14)]
    for update, ranks in got.items():
        answer = ask(f"step {update} --state run.json --documents {CORPORA}")
        assert answer["status"] == "trained"
        assert sorted(spelt_out(answer["documents"], data)) == sorted(sequences(ranks))
        shape = "-w 2 -b 2" if update < 8 else "-w 3 -b 1"
        dealt = defaultdict(lambda: defaultdict(list))
        for row in ask(f"step {update} --state run.json {shape}")["samples"]:
            spans = data[row["source"]].spans(row["source_index"], row["lap"])
            corpus = data[row["source"]].corpus
            tokens = np.concatenate([corpus[d][start:stop] for d, start, stop in spans])
            dealt[row["rank"]][row["batch"]].append(tokens.tolist())
        assert {rank: list(batches.values()) for rank, batches in dealt.items()} == ranks


@pytest.mark.parametrize("written", ["3-6", "'3 - 6'", "3\u20136", "3..6", "3e0-6"])
def test_a_range_of_updates(got, written):
    answer = ask(f"step {written} --state run.json")
    assert (answer["first_update"], answer["last_update"]) == (3, 6)
    assert answer["samples"] == [
        {"update": update, "status": "skipped" if update in (4, 5) else "trained"} | row
        for update in range(3, 7)
        for row in ask(f"step {update} --state run.json")["samples"]
    ]


def test_the_plan_has_the_schedule_that_was_followed(got):
    plan = ask("plan --state run.json")
    assert [tuple(entry.values()) for entry in plan["schedule"]] == [
        (0, 0, 4),
        (3, 12, 8),
        (8, 52, 6),
        (11, 70, 9),
    ]
    assert plan["skips"] == [{"first_skipped": 4, "last_skipped": 5}]
    assert (plan["updates"], plan["saved_update"], plan["samples"]) == (16, 14, 115)
    assert sum(source["draws"] for source in plan["sources"]) == 115


def test_a_sources_sample_is_found_in_its_updates(data, got):
    rows = ask("step 0-15 --state run.json")["samples"]
    assert [row["status"] for row in rows if row["update"] > 13] == ["to come"] * 18
    for name in NAMES:
        for at in range(len(data[name])):
            assert ask(f"sample {name}:{at} --state run.json")["seen"] == [
                {key: row[key] for key in ("update", "status", "lap")}
                for row in rows
                if (row["source"], row["source_index"]) == (name, at)
            ]


def reads_of(corpus, number, steps):
    """(step, start, stop) for each sequence that held a part of a document."""
    own = corpus[number].tolist()
    for step, rows in steps.items():
        for row in rows:
            # A sequence can hold a short corpus's document at both ends, but these are longer.
            if inside := [token for token in row if token in own]:
                yield step, own.index(inside[0]), own.index(inside[-1]) + 1


def test_a_document_is_found_in_the_updates_that_trained_on_it(data, got):
    updates = {update: sequences(ranks) for update, ranks in got.items()}
    for name in NAMES:
        for number in range(len(data[name].corpus)):
            answer = ask(f"document {name}:{number} --state run.json {CORPORA}")
            trained = [row for row in answer["seen"] if row["status"] == "trained"]
            assert sorted((row["update"], row["start"], row["stop"]) for row in trained) == sorted(
                reads_of(data[name].corpus, number, updates)
            )
            file = name if name != "web" else f"web-{int(number >= 12)}"
            assert Path(answer["file"]).stem == file


def nested(data, **options):
    inner = MixtureSampler({name: data[name] for name in ("code", "wiki")}, [3, 1], 7)
    return MixtureSampler({"web": data["web"], "rest": inner}, [1, 4], 40, **options)


def drawn_by_weight(data):
    weights = np.arange(len(data["web"])) % 3
    np.save("weights.npy", weights)
    return shardeck.WeightedSampler(weights, 30)


# name: (the sampler, the name of each corpus in it, more flags)
EPOCH_RUNS = {
    "shuffle": (lambda data: shardeck.DistributedSampler(data["web"]), {"dataset": "web"}, ""),
    "sequence": (
        lambda data: shardeck.DistributedSampler(data["web"], shuffle=False),
        {"dataset": "web"},
        "",
    ),
    "weighted": (drawn_by_weight, {"dataset": "web"}, "--sample-weights weights.npy"),
    "nested": (nested, {"web": "web", "rest/0": "code", "rest/1": "wiki"}, ""),
    "short epochs": (lambda data: MixtureSampler(data, [1, 1, 1], 9), {n: n for n in NAMES}, ""),
    "repeated short epochs": (
        lambda data: shardeck.RepeatedSampler(MixtureSampler(data, [1, 1, 1], 7), 2),
        {name: name for name in NAMES},
        "",
    ),
    "unshuffled": (
        lambda data: MixtureSampler(data, [1, 4, 1], 40, shuffle=False),
        {name: name for name in NAMES},
        "",
    ),
    "nested in an unshuffled": (
        lambda data: nested(data, shuffle=False),
        {"web": "web", "rest/0": "code", "rest/1": "wiki"},
        "",
    ),
    "unshuffled in a nest": (
        lambda data: MixtureSampler({"all": nested(data, shuffle=False)}, [1], 27),
        {"all/0": "web", "all/1": "code", "all/2": "wiki"},
        "",
    ),
    "repeated": (
        lambda data: shardeck.RepeatedSampler(
            MixtureSampler(data, [1, 4, 1], 40), 2, epoch_size=50
        ),
        {name: name for name in NAMES},
        "",
    ),
}


@pytest.mark.parametrize("kind", EPOCH_RUNS)
def test_documents_in_a_run_of_epochs(data, kind):
    make, names, flags = EPOCH_RUNS[kind]
    used = {name: data[own] for name, own in names.items()}
    dataset = torch.utils.data.ConcatDataset(used.values())
    loader = DataLoader(dataset, 1, sampler=make(data))
    steps = dict(enumerate(tokens_of(batch) for _ in range(3) for batch in loader))
    save(loader)
    paths = ["'web-*'" if own == "web" else own for own in names.values()]
    flags += f" --state run.json -w 1 -b 1 --corpus {' --corpus '.join(paths)}"
    answer = ask(f"step 0-{len(steps) - 1} {flags}")
    assert spelt_out(answer["documents"], used) == [rows[0] for rows in steps.values()]
    for name, own in used.items():
        for number in (0, 3, len(own.corpus) - 1):
            seen = ask(f"document {name}:{number} {flags}")["seen"]
            assert [(row["step"], row["start"], row["stop"]) for row in seen] == list(
                reads_of(own.corpus, number, steps)
            )


@pytest.mark.parametrize("kind", [kind for kind in EPOCH_RUNS if kind != "weighted"])
def test_documents_in_a_scheduled_run_over_any_order(data, kind):
    make, names, _ = EPOCH_RUNS[kind]
    used = {name: data[own] for name, own in names.items()}
    batches = ScheduledBatchSampler(make(data), 1, 1, 130)
    loader = DataLoader(torch.utils.data.ConcatDataset(used.values()), batch_sampler=batches)
    updates = dict(enumerate(map(tokens_of, loader)))
    save(loader)
    paths = ["'web-*'" if own == "web" else own for own in names.values()]
    for name, own in used.items():
        answer = ask(f"document {name}:3 --state run.json --corpus {' --corpus '.join(paths)}")
        seen = [(row["update"], row["start"], row["stop"]) for row in answer["seen"]]
        assert seen == list(reads_of(own.corpus, 3, updates))


def test_an_unshuffled_mixture_from_its_state_or_from_flags():
    mix = MixtureSampler({"a": 5, "b": 30}, [1, 1], 20, shuffle=False)
    save(mix)
    drawn = list(mix)
    for order in (
        "--state run.json",
        "--sources a=5,b=30 --weights 1,1 --epoch-size 20 --no-shuffle",
    ):
        flags = f"{order} -w 1 -b 4"
        assert [row["index"] for row in ask(f"step 0-14 {flags}")["samples"]] == drawn * 3
        plan = ask(f"plan {flags} --epochs 3")
        assert plan["order"] == "unshuffled mixture"
        assert [source["draws"] for source in plan["sources"]] == [30, 30]
        for index in (2, 7, 34):
            steps = sorted({at // 4 for at, own in enumerate(drawn * 3) if own == index})
            assert [at["step"] for at in ask(f"sample {index} {flags} --epochs 3")["seen"]] == steps


def test_a_dropped_source_is_still_named_in_the_past():
    before = ScheduledBatchSampler(MixtureSampler({"a": 9, "b": 7}, [1, 1]), 2, 4, 6)
    trained = [index for batch in islice(before, 4) for index in batch]
    after = ScheduledBatchSampler(MixtureSampler({"b": 7, "c": 5}, [1, 1]), 2, 4, 6)
    after.load_state_dict(before.state_dict(), remix=True)
    save(after)
    rows = ask("step 0-1 --state run.json")["samples"]
    assert [row["source_index"] + 9 * (row["source"] == "b") for row in rows] == trained
    row = next(row for row in rows if row["source"] == "a")
    seen = ask(f"sample a:{row['source_index']} --state run.json")["seen"]
    assert [found["update"] for found in seen] == [row["update"]]


def text_run(documents):
    corpus = shardeck.Corpus.write("text", documents, "uint16")
    save(DataLoader(Sequences(corpus, 10, shuffle=False), 1))
    return "--state run.json -w 1 -b 1 --corpus text"


def test_bytes_are_shown_as_text_that_cannot_act_on_the_terminal():
    flags = text_run([[*"é\n\x1b[2J".encode(), 256], list(b"the next one")])
    _, out, _ = run(f"step 0 {flags} --tokenizer bytes")
    assert [line for line in out.splitlines() if "|" in line] == [
        "    | é",
        r"    | \x1b[2J<256>",
        "    | the",
    ]
    assert ask(f"document 1 {flags} --tokenizer bytes")["text"] == "the next one"


def test_a_tokenizers_file_or_folder():
    from tokenizers import Tokenizer, models

    Path("model").mkdir()
    Tokenizer(models.WordLevel({"to": 0, "be": 1, "or": 2, "not": 3})).save("model/tokenizer.json")
    flags = text_run([[0, 1, 2, 3, 0, 1, 9], [1] * 9])
    for name in ("model", "model/tokenizer.json"):
        assert ask(f"document 0 {flags} --tokenizer {name}")["text"] == "to be or not to be<9>"
    assert "--tokenizer none.json must be" in refusal(f"document 0 {flags} --tokenizer none.json")


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("step 16", "update 16 is out of range"),
        ("step 3-1e15", "out of range"),
        ("step 6-3", "must run upwards"),
        ("step 3-", "not a number"),
        ("step 3 --epoch 0", "counted in updates"),
        ("step 3 --drop-last", "--drop-last does not apply"),
        ("step 3 --rank 0", "--rank needs --world-size"),
        ("step 3 -b 2", "--batch-size needs --world-size"),
        ("step 3 -w 3 -b 1", "8"),
        ("step 3 --documents", "pass --corpus wiki=PATH"),
        ("step 3 --corpus web=code", "not a corpus of this run"),
        ("step 3 --corpus web=web-0", "web had 20 documents"),
        ("step 3 --corpus wbe=code", "sources with corpora are ['wiki', 'code', 'web']"),
        ("sample prose:5", "no source 'prose'"),
        ("sample code:1e3", "source 'code''s row 1000 is out of range"),
        (f"document 5 {CORPORA}", "CORPUS:NUMBER"),
        (f"document web:20 {CORPORA}", "document 20 is out of range"),
        ("document web:1 --corpus code", "the corpora are ['code']"),
        ("plan --plot run.txt", "such as .png"),
    ],
)
def test_a_wrong_question_is_explained(got, command, named):
    assert named in refusal(f"{command} --state run.json")


def test_a_corpus_with_other_tokens_is_refused(data, got):
    shardeck.Corpus.write("other", [tokens + 1 for tokens in data["code"].corpus], "uint16")
    assert "code had other tokens" in refusal("step 3 --state run.json --corpus code=other")


def test_samples_of_a_corpus_that_was_not_given_are_counted(got):
    answer = ask("step 3 --state run.json --corpus code")
    sources = [row["source"] for row in answer["samples"]]
    assert answer["samples_with_no_corpus"] == sources.count("web") > 0


def test_documents_are_refused_where_indices_are_not_the_sequences(data):
    save(DataLoader(torch.utils.data.Subset(data["code"], [3, 1, 2]), 1))
    assert "a wrapper or other data" in refusal("step 0 --state run.json -w 1 -b 1 --corpus code")
    assert "shardeck.Sequences" in refusal("step 0 --size 9 -w 1 -b 1 --documents")


@pytest.mark.slow
def test_the_plot_draws_shares_laps_and_batch_sizes(got, monkeypatch):
    from matplotlib.figure import Figure

    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda f, *a, **k: (figures.append(f), savefig(f, *a, **k))
    )
    plan = ask("plan --state run.json --plot run.png")
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")
    shares, laps, sizes = figures[0].axes
    tops = [area.get_paths()[0] for area in shares.collections]
    # wiki, code and web are stacked: 0:1:2 before the resume, and 1:3:1 after it.
    for point, owner in {(2, 30): 1, (2, 36): 2, (12, 18): 0, (12, 78): 1, (12, 82): 2}.items():
        assert [top.contains_point(point) for top in tops] == [at == owner for at in range(3)]
    assert [line.get_ydata()[-1] for line in laps.lines[:3]] == [s["laps"] for s in plan["sources"]]
    assert sizes.lines[0].get_xydata().tolist() == [[0, 4], [3, 8], [8, 6], [11, 9], [16, 9]]
    many = f"--sources {','.join(['9'] * 30)} --weights {','.join(['1'] * 30)} --epoch-size 90"
    for order in ("--size 99", "--size 0", many):
        ask(f"plan {order} -w 2 -b 4 --epochs 2 --plot run.svg")
        assert "<svg" in Path("run.svg").read_text()
    assert len(figures[-1].legends[0].texts) == 10


def test_a_listed_corpus_a_headerless_one_and_a_dropped_one_are_opened(data):
    np.arange(1000, 1040, dtype="uint32").tofile("flat.bin")
    corpora = {
        "web": shardeck.Corpus(["web-1", "web-0"]),
        "flat": shardeck.Corpus("flat.bin", dtype="uint32"),
    }
    sources = {name: Sequences(corpus, SEQ_LEN) for name, corpus in corpora.items()}
    (first,) = launch(sources, [1, 1], (1, 4), 4, 2)
    got = tokens_of(next(iter(first)))
    (second,) = launch({"web": sources["web"]}, [1], (1, 4), 4, 2)
    second.load_state_dict(first.state_dict(), remix=True)
    save(second)
    given = "--corpus web=web-1 --corpus web=web-0 --corpus flat=flat.bin --dtype flat=uint32"
    found = defaultdict(list)
    for span in ask(f"step 0 --state run.json --documents {given}")["documents"]:
        document = corpora[span["corpus"]][span["document"]]
        found[span["row"]] += document[span["start"] : span["stop"]].tolist()
    assert list(found.values()) == got
    assert {row[0] >= 1000 for row in got} == {False, True}
