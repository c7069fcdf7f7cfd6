"""The blocks of the two frameworks' pages run, and the data that they describe can be read."""

from types import SimpleNamespace

import pytest
from support.pages import blocks_of
from support.processes import ROOT

from hosts.pretraining.megatron_data import scheduled, write_all
from hosts.pretraining.megatron_jobs import SEQ_LEN, train

pytestmark = pytest.mark.slow


def after_each_block(page, **names):
    for _, code in blocks_of(ROOT / "docs" / page):
        exec(code, names)
        yield names


def data_of_the_page(seq_len):
    *_, names = after_each_block("megatron.md")
    return names["data"](seq_len)


def test_megatrons_page(tmp_path, monkeypatch):
    monkeypatch.chdir(write_all(tmp_path))
    record = train(1, "--eval-iters 1 --reset-position-ids", tmp_path, data=data_of_the_page)
    assert record.rows("training") == scheduled(data_of_the_page(SEQ_LEN)[0])


def test_torchtitans_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokens").mkdir()
    write_all(tmp_path / "tokens")
    sizes = {"max_context_length": SEQ_LEN, "num_tokens_per_microbatch": 2 * SEQ_LEN}
    for names in after_each_block("torchtitan.md", config=SimpleNamespace()):
        for config in (names["config"].dataloader, names["config"].validator.dataloader):
            loader = config.build(dp_world_size=1, dp_rank=0, tokenizer=None, **sizes)
            assert next(loader).input.shape == (2 * SEQ_LEN,)
