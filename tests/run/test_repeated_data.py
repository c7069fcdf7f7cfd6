"""Tokens that a run would read twice are refused."""

import shutil
from itertools import islice

import pyarrow as pa
import pytest
from support.corpora import megatron, numbered
from torch.utils.data import ConcatDataset

from shardeck import (
    Corpus,
    DataLoader,
    MixtureSampler,
    RepeatedSampler,
    ScheduledBatchSampler,
    Sequences,
)

DOCUMENTS = numbered([3 + at * 7 % 11 for at in range(60)])


@pytest.fixture
def shards(tmp_path):
    return [megatron(tmp_path / f"web_{at}", DOCUMENTS[20 * at :][:20]) for at in range(3)]


def blend(**corpora):
    sources = {
        name: Sequences(each, 8) if isinstance(each, Corpus) else each
        for name, each in corpora.items()
    }
    return MixtureSampler(sources, [1] * len(sources), 100)


def half_read(mix):
    list(islice(mix, 10))
    return mix.state_dict()


def test_every_way_to_blend_a_corpus_with_itself(shards, tmp_path):
    whole = Corpus(shards)
    for suffix in ("bin", "idx"):
        shutil.copy(tmp_path / f"web_0.{suffix}", tmp_path / f"copy.{suffix}")
        (tmp_path / f"link.{suffix}").symlink_to(tmp_path / f"web_1.{suffix}")
    column = Corpus.from_arrow(pa.array(DOCUMENTS))
    for one, other in (
        (whole, whole),
        (whole, Sequences(whole, 16, seed=1)),
        (whole, whole.split("9,1")[1]),
        (whole.split("1,1")[0], whole.split("4,6")[1]),
        (whole, Corpus(shards[2])),
        (whole, Corpus(tmp_path / "link")),
        (Corpus(shards[0]), Corpus(tmp_path / "copy")),
        (whole, blend(inner=whole)),
        (column, column.split("1,1")[1]),
    ):
        sources = {"a": one, "b": other, "c": range(5)}
        sources |= {n: Sequences(s, 8) for n, s in sources.items() if isinstance(s, Corpus)}
        for max_laps in (1, {"b": 4}):
            with pytest.raises(ValueError, match="source 'a' and source 'b' hold some of the same"):
                MixtureSampler(sources, [1, 1, 1], max_laps=max_laps)
        for max_laps in (None, {"c": 2}):  # That is upweighting.
            mix = MixtureSampler(sources, [1, 1, 1], 6, max_laps=max_laps)
            assert sorted(mix.source_of(index)[0] for index in mix) == list("aabbcc")
    twice = ConcatDataset([Sequences(whole, 8)] * 2)
    with pytest.raises(ValueError, match="two parts of source '0' hold some of the same"):
        MixtureSampler([twice], [1], max_laps=1)
    assert len(DataLoader(twice)) == len(twice)


def test_any_dataset_as_two_sources_under_max_laps():
    rows = list(range(6))
    with pytest.raises(ValueError, match="source 0 and source 1 hold some of the same data"):
        MixtureSampler([rows, rows], [1, 1], max_laps=1)
    assert sorted(MixtureSampler([rows, rows.copy()], [1, 1], max_laps=1)) == list(range(12))


def test_splits_and_other_files_are_quiet(shards):
    chunks = pa.chunked_array([DOCUMENTS[:30], DOCUMENTS[30:]])
    for parts in (
        Corpus(shards).split("1,1,2"),
        map(Corpus, shards),
        Corpus.from_arrow(chunks).split("1,1,2"),
    ):
        mix = blend(**dict(zip("abc", parts, strict=True)))
        assert len(DataLoader(mix.concat(), sampler=mix)) == 100


def test_a_new_source_with_a_known_corpus(shards):
    web, code = Corpus(shards[:2]), Corpus(shards[2])
    state = half_read(blend(web=web, code=code))
    for renamed in (Sequences(web, 8), Sequences(web, 16), blend(web=web)):
        with pytest.raises(
            ValueError, match=r"'web_long' has the data of the state's 'web'.* seed"
        ):
            blend(web_long=renamed, code=code).load_state_dict(state, remix=True)
    mix = blend(web_long=Sequences(web, 16, seed=1), code=code)
    mix.load_state_dict(state, remix=True)
    assert mix.consumed() == {"web_long": 0, "code": 5, "web": 5}
    blend(web_long=web, code=code).load_state_dict(
        blend(web=web, code=code).state_dict(), remix=True
    )

    sized = MixtureSampler({"web_long": len(Sequences(web, 16))}, [1], 100)
    sized.load_state_dict(state, remix=True)
    with pytest.raises(ValueError, match="'web_long' has the data"):
        DataLoader(Sequences(web, 16), sampler=sized)


@pytest.mark.parametrize("wrap", [lambda mix: mix, lambda mix: RepeatedSampler(mix, 2)])
def test_a_source_renamed_inside_a_nest(shards, wrap):
    corpus = Corpus(shards)
    state = half_read(blend(code=wrap(blend(py=corpus))))
    renamed = blend(code=wrap(blend(python=corpus)))
    with pytest.raises(ValueError, match=r"in source 'code', 'python' .* keep the old name"):
        renamed.load_state_dict(state, remix=True)
    kept = blend(code=wrap(blend(py=corpus)))
    kept.load_state_dict(state, remix=True)
    assert kept.state_dict() == state


def test_a_folder_that_gains_a_shard(shards):
    old, grown = (Corpus(files).split("95,5")[0] for files in (shards[:2], shards))
    state = half_read(blend(web=old))
    with pytest.raises(ValueError, match=r"other data.* add only the new ones as a new source"):
        blend(web=grown).load_state_dict(state, remix=True)
    with pytest.raises(ValueError, match="'web2' has the data of the state's 'web'"):
        blend(web2=grown).load_state_dict(state, remix=True)
    advised = blend(web=old, more=Corpus(shards[2]))
    advised.load_state_dict(state, remix=True)
    assert advised.consumed() == {"web": 10, "more": 0}


def test_a_look_up_keeps_the_lap(shards):
    web, code = (Sequences(Corpus(shard), 8) for shard in shards[:2])
    inner = blend(code=code)
    mix = blend(web=web, nest=inner)
    batches = ScheduledBatchSampler(mix, None, 4, 40)
    for update, batch in enumerate(DataLoader(mix.concat(), batch_sampler=batches)):
        for index, inputs in zip(batches.samples_of(update), batch["input_ids"], strict=True):
            name, row = mix.source_of(index)
            data, row = (web, row) if name == "web" else (code, inner.source_of(row)[1])
            tokens = [t for d, start, stop in data.spans(row) for t in data.corpus[d][start:stop]]
            assert tokens[:-1] == inputs.tolist()
    assert row.lap == 3
    assert type(mix.source_of(0)[1]) is int
