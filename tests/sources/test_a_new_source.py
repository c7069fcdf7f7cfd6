"""A new kind of data is one class, and all that a run does with data then works for it."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from support.command import ask
from support.streams import flatten

from shardeck import Corpus, DataLoader, MixtureSampler, ScheduledBatchSampler, Sequences
from shardeck._sources import Source
from shardeck._torch.datasets import SourceDataset


class Ticket:
    is_ready = was_used = True


class Multiples(Source):
    """Item i of lap n is `factor * i + n`."""

    reads_by_ranges = True

    def __init__(self, size, factor):
        self.size, self.factor = size, factor
        self.announced, self.fetched = [], []

    def __len__(self):
        return self.size

    def describe(self):
        return {"factor": self.factor}

    def will_need(self, draws):
        self.announced.append(draws)
        return [Ticket()]

    def fetch(self, draws):
        self.fetched.append(draws)
        values = self.factor * draws.indices + (0 if draws.laps is None else draws.laps)
        return [{"value": value} for value in values.tolist()]


def multiples(size, factor):
    return SourceDataset(Multiples(size, factor))


def negated(item):
    return item | {"value": -item["value"]}


def loader_of(small, large, batch_size=4, **options):
    mix = MixtureSampler({"small": small, "large": large}, [3, 1])
    batches = ScheduledBatchSampler(mix, batch_size, 8, 10)
    return DataLoader(mix.concat("source"), batch_sampler=batches, **options)


def values(batches):
    return flatten(batch["value"].tolist() for batch in batches)


def test_it_is_mixed_by_weight_and_read_in_laps():
    batches = list(loader_of(multiples(20, 100), multiples(20, 100_000)))
    sources = torch.cat([batch["source"] for batch in batches])
    small, large = (np.array(values(batches))[sources == number] for number in (0, 1))
    assert sorted(small) == sorted(100 * at + lap for at in range(20) for lap in range(3))
    assert (small % 100).tolist() == [0] * 20 + [1] * 20 + [2] * 20
    assert sorted(large) == [100_000 * at for at in range(20)]


def test_it_is_fingerprinted():
    state = loader_of(multiples(20, 100), multiples(20, 7)).state_dict()
    assert json.loads(state["order"])["data"]["large"] == [{"rows": 20, "factor": 7}]
    with pytest.raises(ValueError, match=r"the factor of source 'large' is 7 in it, but here .* 8"):
        loader_of(multiples(20, 100), multiples(20, 8)).load_state_dict(state)


def test_it_is_read_ahead_and_each_index_is_routed_once():
    source = Multiples(20, 100)
    batches = iter(loader_of(SourceDataset(source).map(negated), multiples(20, 7)))
    next(batches)
    assert (len(source.fetched), len(source.announced)) == (1, 5)
    list(batches)
    # The very same objects, so the mixture has not divided a batch again.
    assert list(map(id, source.fetched)) == list(map(id, source.announced))


@pytest.mark.parametrize("workers", [0, 2])
def test_it_is_resumed_and_mapped(workers):
    def build(*args, **options):
        return loader_of(multiples(20, 100).map(negated), multiples(20, 7), *args, **options)

    loader, resumed = build(), build(8, num_workers=workers)
    first = values(islice(loader, 6))
    resumed.load_state_dict(loader.state_dict())
    plain = values(loader_of(multiples(20, 100), multiples(20, 7)))
    assert first + values(resumed) == values(build()) != plain
    assert list(map(abs, values(build()))) == plain


def test_a_remix_knows_it_under_another_name():
    loader = loader_of(multiples(20, 100), multiples(20, 7))
    list(islice(loader, 6))
    for factor in (8, 7):
        mix = MixtureSampler({"small": multiples(20, 100), "new": multiples(20, factor)}, [1, 1])
        batches = ScheduledBatchSampler(mix, 4, 8, 10)
        if factor == 8:
            batches.load_state_dict(loader.state_dict(), remix=True)
            continue
        with pytest.raises(ValueError, match="under a new name it would start over"):
            batches.load_state_dict(loader.state_dict(), remix=True)


def test_max_laps_counts_it():
    with pytest.raises(ValueError, match="hold some of the same data"):
        MixtureSampler([multiples(20, 7), multiples(20, 7)], [1, 1], max_laps=1)
    MixtureSampler([multiples(20, 7), multiples(20, 8)], [1, 1], max_laps=1)


def test_it_is_mixed_with_sequences(tmp_path):
    tokens = Sequences(Corpus.write(tmp_path / "c", np.arange(90).reshape(9, 10), "int32"), 4)
    loader = loader_of(tokens, multiples(20, 7), collate_fn=list)
    items = flatten(islice(loader, 2))
    assert sorted(item["source"] for item in items if "value" in item) == [1, 1]
    assert {span.source for span in loader.batch_sampler.documents_of(0)} == {"small"}
    (state := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    assert [row["draws"] for row in ask(f"plan --state {state}")["sources"]] == [60, 20]
    found = ask(f"step 0 --state {state} --corpus {tmp_path}/c")
    assert {row["corpus"] for row in found["documents"]} == {"small"}
    assert found["samples_with_no_corpus"] == 2
    assert len(Sequences(tokens.corpus, 4, after=loader.state_dict())) < len(tokens)
    other = Corpus.write(tmp_path / "other", [[1, 2, 3]], "int32")
    with pytest.raises(ValueError, match="did not read this corpus"):
        Sequences(other, 1, after=loader.state_dict())


def test_its_description_is_compared_whole():
    def described(fields):
        kind = type("Described", (Multiples,), {"describe": lambda _: fields})
        return loader_of(SourceDataset(kind(20, 1)), multiples(20, 7))

    described({"shape": (1, 2)}).load_state_dict(described({"shape": (1, 2)}).state_dict())
    with pytest.raises(ValueError, match="the key 'files', which only a corpus may have"):
        described({"files": ["a"]}).state_dict()
