"""The loader in this process, built and saved as torchtitan builds and saves it."""

import dataclasses
import json
import pprint
import shutil
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.command import run
from support.loopback import SECRET_ACCESS_KEY
from support.processes import ROOT
from torchtitan.components.validator import Validator
from torchtitan.models.common.attention.attention import create_varlen_metadata_for_document
from torchtitan.trainer import Trainer

import shardeck
from hosts.pretraining import packed_data
from shardeck.integrations.torchtitan import DataLoader
from shardeck.integrations.torchtitan import config as settings

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SEQ_LEN = 8
FIRST_TOKEN = {"web": 1, "code": 10_000, "math": 20_000}
BLEND = {"dataset": {"web": "web", "code": "code"}, "weights": {"web": 3, "code": 1}}


def write(name, documents=100):
    """Tokens count up, so a document's next token is one more."""
    ends = np.cumsum(np.random.default_rng(0).integers(2, 12, documents))
    tokens = FIRST_TOKEN[name] + np.arange(ends[-1])
    shardeck.Corpus.write(name, np.split(tokens, ends[:-1]), "uint16")


@pytest.fixture(autouse=True)
def _corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FIRST_TOKEN:
        write(name)


def build(rank=0, ranks=1, rows=2, seq_len=SEQ_LEN, **fields):
    return DataLoader.Config(**{"dataset": "web"} | fields).build(
        dp_world_size=ranks,
        dp_rank=rank,
        tokenizer=None,
        max_context_length=seq_len,
        num_tokens_per_microbatch=int(rows * seq_len),
    )


def read(loaders, steps=None):
    """All ranks' real sequences, step by step."""
    return [
        row
        for batches in islice(zip(*loaders, strict=True), steps)
        for batch in batches
        for row in batch.input[~batch.padding_mask].view(-1, SEQ_LEN).tolist()
    ]


def resumed(saved, **fields):
    shutil.rmtree("checkpoint", ignore_errors=True)
    dcp.save({"dataloader": saved}, checkpoint_id="checkpoint", no_dist=True)
    dcp.load({"dataloader": (loader := build(**fields))}, checkpoint_id="checkpoint", no_dist=True)
    return loader


def sequences(seq_len, name="web", **options):
    return shardeck.Sequences(shardeck.Corpus(name), seq_len, **options)


def test_a_run_goes_on_at_four_times_the_length():
    def rests(seq_len, **more):
        ended = json.loads(Path("ended.json").read_text())
        sources = {name: sequences(seq_len, name, after=ended) for name in BLEND["dataset"]}
        return shardeck.MixtureSampler(sources | more, [3, 1] + [1] * len(more))

    first = build(**BLEND)
    batches = list(islice(first, 10))
    resumed(first, **BLEND)
    Path("ended.json").write_text(run("state checkpoint")[1])
    second = resumed(first, dataset=rests, seq_len=4 * SEQ_LEN, remix=True)
    batches += islice(second, 3)
    batches += islice(resumed(second, dataset=rests, seq_len=4 * SEQ_LEN, rows=1), 4)
    # A new source may join the rests, although their earlier stages are no longer given.
    more = partial(rests, math=sequences(4 * SEQ_LEN, "math"))
    assert next(resumed(second, dataset=more, seq_len=4 * SEQ_LEN, remix=True))
    targets = [token for batch in batches for token in batch.labels.tolist() if token >= 0]
    assert len(set(targets)) == len(targets) > 350


@pytest.mark.parametrize("rows", [4, 3])
def test_weights_that_change_later_do_not_hinder_a_resume_on_other_ranks(rows):
    blend = BLEND | {"weights": [(0, {"web": 3, "code": 1}), (30, {"web": 0, "code": 1})]}
    before = read([first := build(**blend)], 4)
    after = read([resumed(first, rows=rows, **blend)], 12)
    assert before + after == read([build(rows=1, **blend)], 8 + 12 * rows)


def test_balance_needs_a_trainer_and_whole_steps():
    with pytest.raises(TypeError, match="balance=True the loader must be built by torchtitan's"):
        build(balance=True)

    class Own(Trainer):
        gradient_accumulation_steps, num_pp_microbatches = 2, 2

        def __init__(self, **fields):
            self.dataloader = build(1, 2, 1, balance=True, **fields)

    with pytest.raises(ValueError, match="balance=True needs whole steps"):
        Own(repeat=False)
    loader = Own().dataloader
    read([loader], 3)
    with pytest.raises(RuntimeError, match="falls inside a balanced step"):
        loader.state_dict()
    next(loader)
    assert loader.state_dict()["position"] == 8


def test_torchtitan_finds_the_documents_and_their_targets():
    shardeck.Corpus.write("one", [[1, 2, 3], [4, 5, 6, 7], [8, 9]], "uint16")
    plain = partial(sequences, name="one", shuffle=False)
    batch = next(build(dataset=plain, num_mtp_layers=1, max_num_documents=6))
    assert batch.input.tolist() == [1, 2, 3, 4, 5, 6, 7, 8] * 2
    assert batch.labels.tolist() == [2, 3, -100, 5, 6, 7, -100, 9] * 2
    found = create_varlen_metadata_for_document(batch.positions, padding_mask=batch.padding_mask)
    assert found.cu_seq_q.tolist() == [0, 3, 7, 8, 11, 15, 16]
    assert batch.loss_token_counts.tolist() == [12, 6]
    assert batch.routing_token_counts.tolist() == [16, 10]
    with pytest.raises(ValueError, match="holds 6 documents, but max_num_documents is 5"):
        next(build(dataset=plain, max_num_documents=5))


@pytest.mark.parametrize("pad_token", [0, 9])
def test_a_packed_rows_padding_is_no_document_and_is_not_routed(pad_token):
    shardeck.Corpus.write("one", [[1, 2, 3, 9], [4, 9]], "uint16", [[0, 0, 1, 1], [1, 1]])
    packed = partial(sequences, name="one", shuffle=False, packing="whole", pad_token=pad_token)
    batch = next(build(dataset=packed, num_mtp_layers=1, max_num_documents=4))
    assert batch.input.tolist() == [1, 2, 3, 9, 4, 9, pad_token, pad_token] * 2
    assert batch.labels.tolist() == [-100, 3, 9, -100, 9, -100, -100, -100] * 2
    assert batch.padding_mask.tolist() == ([False] * 6 + [True] * 2) * 2
    assert batch.loss_token_counts.tolist() == [6, 4]
    assert batch.routing_token_counts.tolist() == [12, 8]
    bounds = {"max_num_documents": 4, "max_context_length": SEQ_LEN}
    found = create_varlen_metadata_for_document(
        batch.positions, padding_mask=batch.padding_mask, **bounds
    )
    assert found.cu_seq_q.tolist() == [0, 4, 6, 8, 12, 14, 16]
    with pytest.raises(ValueError, match="holds 4 documents, but max_num_documents is 3"):
        next(build(dataset=packed, max_num_documents=3))


@pytest.mark.parametrize("varlen", [False, True])
def test_a_blend_of_packed_and_concatenated_sources_follows_their_spans(varlen):
    folder = packed_data.write(Path(), SEQ_LEN)
    loader = build(dataset=partial(packed_data.blend, folder, varlen=varlen), rows=4)
    for rows in packed_data.expected(folder, SEQ_LEN, 4, 100).values():
        batch, expected = next(loader), np.array(rows).swapaxes(0, 1).reshape(4, -1)
        got = torch.stack([batch.input, batch.labels, batch.positions, batch.padding_mask])
        assert got.tolist() == expected.tolist()
        assert batch.loss_token_counts == (expected[1] != -100).sum()


def test_one_pass_over_packed_rows_counts_each_token_once():
    packed = partial(sequences, packing="whole", too_long="split")
    batches = [b for rank in range(7) for b in build(rank, 7, dataset=packed, repeat=False)]
    corpus = shardeck.Corpus("web")
    assert sum(batch.routing_token_counts for batch in batches) == corpus.num_tokens
    assert sum(batch.loss_token_counts for batch in batches) == corpus.num_tokens - len(corpus)


def test_it_resumes_on_any_ranks_and_across_laps():
    whole = read([build(**BLEND)], 300)
    loaders, seen = [build(**BLEND)], []
    for ranks, rows in [(3, 1), (2, 5), (1, 7), (4, 2)]:
        seen += read(loaders, 20)
        assert all(each.state_dict() == loaders[0].state_dict() for each in loaders)
        shape = {"ranks": ranks, "rows": rows}
        loaders = [resumed(loaders[-1], rank=rank, **shape, **BLEND) for rank in range(ranks)]
    seen += read(loaders, 20)
    assert seen == whole
    assert sum(row[0] >= FIRST_TOKEN["code"] for row in whole) == pytest.approx(150, abs=3)


def test_a_changed_blend_needs_remix():
    before = read([saved := build()], 10)
    changed = {"dataset": {"math": "math", "dataset": "web"}}
    with pytest.raises(ValueError, match="remix=True"):
        resumed(saved, **changed)
    after = read([loader := resumed(saved, remix=True, **changed)], 10)
    web = [row for row in after if row[0] < FIRST_TOKEN["math"]]
    assert before + web == read([build()], 15)
    assert read([resumed(loader, **changed)], 5) == read([loader], 5)


def test_a_corpus_takes_anothers_place():
    read([saved := build()], 10)
    both = {"dataset": {"dataset": "web", "math": "math"}, "weights": [0, 1]}
    expected = read([resumed(saved, remix=True, **both)], 5)
    assert np.min(expected) >= FIRST_TOKEN["math"]
    assert read([resumed(saved, dataset={"math": "math"}, remix=True)], 5) == expected


@pytest.mark.parametrize("remix", [False, True])
def test_changed_data_is_refused(remix):
    held_out = {"split": "9,1", "part": 0}
    read([saved := build(**held_out)], 1)
    for change in [{"split": "8,2"}, {"part": 1}, {"dataset": "code"}, {"shuffle": "cuts"}]:
        with pytest.raises(ValueError, match="state belongs to other data"):
            resumed(saved, remix=remix, **held_out | change)
    with pytest.raises(ValueError, match="seed"):
        resumed(saved, remix=remix, seed=1, **held_out)
    write("web", 101)
    with pytest.raises(ValueError, match="state belongs to other data"):
        resumed(saved, remix=remix, **held_out)


def test_another_loaders_checkpoint_is_adopted_only_once():
    theirs = {"version": 1, "dp_world_size": 1, "dp_rank_0": {"next_index": 5}}
    with pytest.raises(ValueError, match="another loader"):
        build(remix=True).load_state_dict(theirs)
    loader = resumed(theirs, adopt=True)
    assert read([loader], 3) + read([resumed(loader, adopt=True)], 3) == read([build()], 6)


@pytest.mark.parametrize(("ranks", "rows"), [(1, 7), (5, 1), (3, 4)])
def test_one_pass_has_each_sequence_once_and_padding_never_counts(ranks, rows):
    items = [item for name in FIRST_TOKEN for item in sequences(SEQ_LEN, name)]
    assert len(items) % (ranks * rows)
    fields = {"dataset": {name: name for name in FIRST_TOKEN}, "repeat": False}
    loaders = partial(map, partial(build, ranks=ranks, rows=rows, **fields), range(ranks))
    assert sorted(read(loaders())) == sorted(item["input_ids"].tolist() for item in items)
    batches = [batch for loader in loaders() for batch in loader]
    assert {len(batch.input) for batch in batches} == {rows * SEQ_LEN}
    targets = sum(int((item["targets"] != -100).sum()) for item in items)
    assert sum(batch.loss_token_counts for batch in batches) == targets
    assert sum((batch.labels != -100).sum() for batch in batches) == targets
    assert sum(batch.routing_token_counts for batch in batches) == len(items) * SEQ_LEN


def test_one_pass_resumes_and_stays_ended():
    first = read([loader := build(repeat=False)], 5)
    rest = read([loader := resumed(loader, rows=3, repeat=False)])
    assert first + rest == read([build(repeat=False)])
    assert read([loader]) == read([resumed(loader, repeat=False)]) == []


@pytest.mark.parametrize("repeat", [False, True])
def test_it_draws_no_random_numbers(repeat):
    before = torch.get_rng_state()
    read([build(repeat=repeat)], 2)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_function_gives_a_dataset_or_a_sampler():
    def mixture(seq_len):
        sources = {name: sequences(seq_len, name, seed=4) for name in BLEND["weights"]}
        return shardeck.MixtureSampler(sources, BLEND["weights"], seed=4)

    shard = {"rank": 1, "ranks": 2}
    assert read([build(dataset=mixture, **shard)], 9) == read([build(seed=4, **BLEND, **shard)], 9)
    order = shardeck.DistributedSampler(data := sequences(SEQ_LEN), seed=5)
    expected = [data[index]["input_ids"].tolist() for index in islice(order, 6)]
    assert read([build(dataset=sequences, seed=5)], 3) == expected
    assert read([build(dataset=sampler_with(), seed=5)], 3) == expected
    assert read([build(dataset=sampler_with(seed=5))], 3) == expected


def test_a_sampler_cannot_serve_twice():
    sampler = shardeck.DistributedSampler(sequences(SEQ_LEN))
    next(build(dataset=lambda _: sampler))
    with pytest.raises(ValueError, match="build a new one at each call"):
        build(dataset=lambda _: sampler)


@pytest.mark.parametrize("dataset", [Path("web"), ["web.idx"], lambda: shardeck.Corpus("web")])
def test_a_corpus_may_be_given_in_any_form(dataset):
    given = dataset() if callable(dataset) else dataset
    assert read([build(dataset=given)], 3) == read([build()], 3)


def test_a_bucket_is_read_ahead(store, tmp_path):
    write("web", 5000)  # Opening reads the whole of a small index.
    url = store.bucket(tmp_path).url("web")
    storage = {"storage_options": store.storage_options, "cache": "cache"}
    loader = build(dataset=url, **storage)
    assert read([loader], 20) == read([build()], 20)
    assert loader._loader.read_stats()["requests"]
    assert any(Path("cache").iterdir())


def test_mmap_false_reads_by_ranges():
    assert read([loader := build(mmap=False)], 5) == read([build()], 5)
    assert loader._loader.read_stats()["requests"]


def sampler_with(**options):
    return lambda seq_len: shardeck.DistributedSampler(sequences(seq_len), **options)


@pytest.mark.parametrize(
    ("name", "fields", "firsts"),
    [
        ("blend", BLEND, [100, 10591, 348, 10514, 147, 370]),
        ("unseeded", {"dataset": sampler_with()}, [63, 281, 569, 528, 487, 461]),
    ],
)
def test_a_released_checkpoint_resumes(name, fields, firsts):
    """The unseeded sampler ran under seed 0. `firsts` is what each run went on to read."""
    folder = ROOT / "tests/fixtures/checkpoints/torchtitan/09ac931" / name
    loader = build(seed=7, **fields)
    dcp.load({"dataloader": loader}, checkpoint_id=folder, no_dist=True)
    assert [row[0] for row in read([loader], 3)] == firsts


def sampler_at_epoch(seq_len):
    sampler = shardeck.DistributedSampler(sequences(seq_len))
    sampler.set_epoch(1)
    return sampler


def mixture_of_corpora(_):
    return shardeck.MixtureSampler({"web": shardeck.Corpus("web")}, [1])


def items(**changes):
    item = dict.fromkeys(["input_ids", "targets", "position_ids"], torch.arange(SEQ_LEN))
    return lambda _: torch.utils.data.ConcatDataset([[item | changes] * 4])


REFUSALS = {
    "is 12, but must be a multiple of max_context_length, 8": {"rows": 1.5},
    "split and part must be given together, got split='9,1'": {"split": "9,1"},
    "got split=None and part=1": {"part": 1},
    "part must be between 0 and 1, got 2": {"split": "9,1", "part": 2},
    "part 1 of source 'dataset', under split='999,1', has 0 tokens": {"split": "999,1", "part": 1},
    "shuffle must be True or 'cuts', got False": {"shuffle": False},
    "remix must be True or False, got 'no'": {"remix": "no"},
    "max_num_documents must be between 1 and": {"max_num_documents": 0},
    "num_mtp_layers must be between 0 and": {"num_mtp_layers": -1},
    "dataset is an empty dict": {"dataset": {}},
    "dataset['web'] must be a path": {"dataset": {"web": iter(["web"])}},
    "weights=[1] would have no effect": {"weights": [1]},
    "split='9,1' would have no effect": {"dataset": sequences, "split": "9,1", "part": 0},
    "shuffle='cuts' would have no effect": {"dataset": sequences, "shuffle": "cuts"},
    "cache='here' would have no effect": {"dataset": sequences, "cache": "here"},
    "seed=1 would have no effect": {"dataset": sampler_with(seed=2), "seed": 1},
    "what dataset returns must be a dataset": {"dataset": lambda _: "web"},
    "what dataset returns is a Corpus": {"dataset": lambda _: shardeck.Corpus("web")},
    "source 'web' of what dataset returns is a Corpus": {"dataset": mixture_of_corpora},
    "set to an epoch": {"dataset": sampler_at_epoch, "repeat": False},
    "data-parallel rank 0 of 2": {"dataset": sampler_with(num_replicas=1), "ranks": 2},
    "pad=False": {"dataset": sampler_with(pad=False), "ranks": 2, "repeat": False},
    "exactly the keys": {"dataset": partial(sequences, style="megatron")},
    "'position_ids', 'loss_mask']": {"dataset": items(loss_mask=torch.ones(SEQ_LEN))},
    "targets must be a tensor": {"dataset": items(targets=[0] * SEQ_LEN)},
    "has the shape (4,), but max_context_length is 8": {"dataset": lambda _: sequences(4)},
    "must start at 0, got 3": {"dataset": items(position_ids=torch.arange(SEQ_LEN) + 3)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError)) as caught:
        next(build(**REFUSALS[message]))
    assert message in str(caught.value)


def test_a_field_of_another_torchtitan_is_refused_if_it_is_set(monkeypatch):
    monkeypatch.setattr(settings, "_INHERITED", {"max_num_documents"})
    assert read([build()], 1)
    with pytest.raises(ValueError, match="num_mtp_layers=1 would have no effect, because shardeck"):
        build(num_mtp_layers=1)


def test_an_open_corpus_takes_no_storage_settings():
    with pytest.raises(ValueError, match="mmap=False would have no effect, because dataset is a"):
        DataLoader.Config(dataset=shardeck.Corpus("web"), mmap=False)


def test_credentials_are_never_shown():
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Subclass(DataLoader.Config):
        pass

    options = {"secret_access_key": SECRET_ACCESS_KEY}
    login = f"http://user:{SECRET_ACCESS_KEY}@127.0.0.1:9/web.corpus"
    edited = DataLoader.Config(dataset="web")
    edited.dataset = {"web": [login]}
    configs = [
        edited,
        DataLoader.Config(dataset="web", storage_options=options),
        Subclass(dataset="web", storage_options=options),
        DataLoader.Config(dataset=partial(sequences, storage_options=options)),
    ]
    for config in (Validator.Config(dataloader=each) for each in configs):
        shown = repr(config) + pprint.pformat(config, width=20) + json.dumps(config.to_dict())
        assert SECRET_ACCESS_KEY not in shown
    for fields in [{"dataset": login}, {"dataset": sequences, "storage_options": options}]:
        with pytest.raises(ValueError, match="storage_options") as caught:
            DataLoader.Config(**fields)
        assert SECRET_ACCESS_KEY not in str(caught.value)
