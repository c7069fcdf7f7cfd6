"""The blocks of the two frameworks' pages run, and the data that they describe can be read."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.command import run
from support.pages import blocks_of
from support.processes import ROOT

import shardeck
from hosts.pretraining.megatron_data import BLEND, by_iteration, loader_of, scheduled, write_all
from hosts.pretraining.megatron_jobs import END, SEED, SEQ_LEN, block_with, refusal, train
from hosts.pretraining.records import in_order

pytestmark = pytest.mark.slow


def after_each_block(page, **names):
    for _, code in blocks_of(ROOT / "docs" / page):
        exec(code, names)
        yield names


def data_of_the_page(seq_len):
    exec(block_with("DatasetProvider()") + block_with("def data"), names := {})
    return names["data"](seq_len)


def test_megatrons_page(tmp_path, monkeypatch):
    monkeypatch.chdir(write_all(tmp_path))
    record = train(1, "--eval-iters 1 --reset-position-ids", tmp_path, data=data_of_the_page)
    (mix := data_of_the_page(SEQ_LEN)[0]).seed = SEED
    assert record.rows("training") == scheduled(mix)


def second_stage(seq_len):
    ended, rests = json.loads(Path("ended.json").read_text()), {}
    for path in ("web", "code"):
        part = shardeck.Corpus(path).split("80,10,10")[0]
        rests[path] = shardeck.Sequences(part, seq_len, style="megatron", after=ended)
    return shardeck.MixtureSampler(rests, [3, 1], seed=SEED)


def test_megatron_goes_on_at_four_times_the_length(tmp_path, monkeypatch):
    monkeypatch.chdir(write_all(tmp_path))
    both = f"--save saved --load saved --save-interval 2 --max-position-embeddings {4 * SEQ_LEN}"
    first = train(2, f"{BLEND} {both} --exit-interval 4", tmp_path).rows("training")
    (tmp_path / "ended.json").write_text(state := run("state saved/iter_0000004")[1])
    longer = f"{both} --seq-length {4 * SEQ_LEN} --micro-batch-size 1"
    options = {"length": "--global-batch-size 2 --train-iters 8", "data": second_stage}
    longer += " --override-opt-param-scheduler"
    assert "pieces of a rest" in refusal(1, f"{longer} --reset-position-ids", tmp_path, **options)
    assert "would attend to each other" in refusal(1, longer, tmp_path, **options)
    longer += " --dataloader-inter-document-masking"
    second = train(2, f"{longer} --exit-interval 6 --remix", tmp_path, **options).rows("training")
    second |= train(1, longer, tmp_path, **options).rows("training")

    loader = loader_of(second_stage(4 * SEQ_LEN), 2)
    loader.load_state_dict(json.loads(state), remix=True)
    for row in (row for own in second.values() for row in own):
        starts = [at for at, position in enumerate(row["position_ids"]) if position == 0]
        assert row.pop("cu_seqlens")[: len(starts)] == starts
    assert {at: in_order(own) for at, own in second.items()} == by_iteration(loader)
    rows = [row for stage in (first, second) for own in stage.values() for row in own]
    targets = [token for row in rows for token in row["labels"] if token != END]
    assert len(set(targets)) == len(targets) > 800


def test_torchtitans_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokens").mkdir()
    write_all(tmp_path / "tokens")
    sizes = {"max_context_length": SEQ_LEN, "num_tokens_per_microbatch": 2 * SEQ_LEN}
    for names in after_each_block("torchtitan.md", config=SimpleNamespace()):
        for config in (names["config"].dataloader, names["config"].validator.dataloader):
            loader = config.build(dp_world_size=1, dp_rank=0, tokenizer=None, **sizes)
            assert next(loader).input.shape == (2 * SEQ_LEN,)
