"""Balanced steps: the deal beside a plain twin of docs/orders.md, and what it leaves unchanged."""

import copy
import json
import pickle
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import npy, numbered
from torch.utils.data import ConcatDataset, Subset

import shardeck
from shardeck import (
    Corpus,
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    ScheduledBatchSampler,
    Sequences,
)

SEQ_LEN = 16


def twin(costs, ranks, rows):
    """Each rank's batches, as places in an update whose samples have these costs."""
    pools, dealt = -(-ranks // 16), {}
    for pool in range(pools):
        members = [rank for rank in range(ranks) if rank * pools // ranks == pool]
        places = [at for at in range(len(costs)) if at // rows % ranks in members]
        places.sort(key=lambda at: -costs[at])
        turns = members + members[::-1]
        for rank in members:
            own = [at for turn, at in enumerate(places) if turns[turn % len(turns)] == rank]
            dealt[rank] = [sorted(own[at : at + rows]) for at in range(0, len(own), rows)]
    return dealt


def run_of(size, ranks, rank, *shape, balance):
    return ScheduledBatchSampler(DistributedSampler(size, ranks, rank), *shape, balance=balance)


@settings(max_examples=60)
@given(st.integers(2, 40), st.integers(1, 3), st.integers(2, 3), st.integers(1, 300))
def test_each_update_is_dealt_as_the_twin_deals_it(ranks, rows, steps, size):
    costs = np.random.default_rng(size).integers(0, 9, size) / 4
    runs = [
        run_of(size, ranks, r, rows, ranks * rows * steps, 2, balance=costs) for r in range(ranks)
    ]
    expected = defaultdict(list)
    for samples in map(runs[0].samples_of, range(2)):
        for rank, batches in twin(costs[samples], ranks, rows).items():
            expected[rank] += [[samples[at] for at in batch] for batch in batches]
    assert {rank: list(run) for rank, run in enumerate(runs)} == expected
    assert [runs[-1][step] for step in range(2 * steps)] == expected[ranks - 1]
    index = expected[0][0][0]
    seen = [(step, r) for step in range(2 * steps) for r in expected if index in expected[r][step]]
    assert runs[-1].locate(index) == sorted(seen)


@pytest.mark.parametrize(("ranks", "rows", "size"), [(1, 2, 8), (4, 1, 4)])
def test_with_nothing_to_gain_the_deal_is_the_plain_one(ranks, rows, size):
    plain, balanced = (run_of(50, ranks, 0, rows, size, 9, balance=b) for b in (False, range(50)))
    assert list(balanced) == list(plain)


def test_only_the_order_of_the_costs_matters_and_an_unknown_one_is_the_highest():
    costs = np.random.default_rng(0).random(64)
    unknown = np.where(costs == costs.max(), np.nan, costs)
    forms = costs, costs**2 - 5, unknown, costs.tolist(), torch.tensor(costs), costs.astype(">f8")
    first, *others = (list(run_of(64, 4, 2, 2, 32, 4, balance=each)) for each in forms)
    assert others == [first] * len(others)
    assert first != list(run_of(64, 4, 2, 2, 32, 4, balance=False))


def test_costs_are_copied_unless_they_are_a_file_that_is_only_read(tmp_path):
    np.save(path := tmp_path / "costs.npy", np.random.default_rng(0).random(10**5))
    forms = np.load(path), np.load(path, "r+"), np.load(path, "r")
    *copies, of_file = (run_of(10**5, 4, 2, 2, 32, 4, balance=each) for each in forms)
    expected = list(of_file)
    assert len(pickle.dumps(of_file)) < 10**5
    forms[0][:] = forms[1][:] = 0
    assert list(map(list, copies)) == [expected] * 2


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """No two tokens are equal. Some documents are longer than a row."""
    folder, random = tmp_path_factory.mktemp("corpora"), np.random.default_rng(0)
    documents = numbered(random.lognormal(1.6, 1, 450).astype(int).tolist())
    for at, name in enumerate(("web", "code", "chat")):
        Corpus.write(folder / name, documents[at::3], "uint16")
    return {name: Corpus(folder / name) for name in ("web", "code", "chat")}


def sources_of(corpora, seq_len=SEQ_LEN, **after):
    return {
        "web": Sequences(corpora["web"], seq_len, **after),
        "code": Sequences(corpora["code"], seq_len, shuffle="cuts", **after),
        "chat": Sequences(corpora["chat"], SEQ_LEN, packing="whole", too_long="split"),
    }


def job(sources, ranks, rows, schedule, updates, balance, **options):
    def loader(rank):
        mix = MixtureSampler(sources, [2] * len(sources), 50, num_replicas=ranks, rank=rank)
        batches = ScheduledBatchSampler(mix, rows, schedule, updates, balance=balance)
        return DataLoader(mix.concat(), batch_sampler=batches, **options)

    return list(map(loader, range(ranks)))


def updates_of(loaders, until=None):
    """Each update's rows, sorted, and the state after it."""
    found, rows, first = {}, [], loaders[0]
    for batches in zip(*loaders, strict=True):
        for batch in batches:
            rows += zip(*(values.tolist() for values in batch.values()), strict=True)
        if first.ends_update:
            found[first.update], rows = (sorted(rows), first.state_dict()), []
            if first.update + 1 == until:
                break
    return found


def cost_of(positions):
    starts = [*np.flatnonzero(np.asarray(positions) == 0), len(positions)]
    return int((np.diff(starts) ** 2).sum())


@pytest.mark.parametrize("kind", ["tape", "cuts", "best_fit", "whole", "rest", "selection", "map"])
def test_a_row_costs_the_squares_of_the_pieces_that_its_positions_show(corpora, kind):
    corpus, options = corpora["web"], {}
    if kind == "rest":
        earlier = DataLoader(Sequences(corpus, 4), 30, shuffle=True)
        next(iter(earlier))
        options["after"] = earlier.state_dict()
    options |= {"shuffle": kind} if kind == "cuts" else {}
    options |= {"packing": kind, "too_long": "split"} if kind in ("best_fit", "whole") else {}
    corpus = corpus.select(np.arange(0, 150, 2)) if kind == "selection" else corpus
    data = Sequences(corpus, SEQ_LEN, **options)
    data = data.map(dict) if kind == "map" else data
    runs = [run_of(data, 3, rank, 2, 18, 12, balance=True) for rank in range(3)]
    expected = defaultdict(list)
    for samples in map(runs[0].samples_of, range(12)):  # more than two laps
        costs = [cost_of(data[index]["position_ids"]) for index in samples]
        for rank, batches in twin(costs, 3, 2).items():
            expected[rank] += [[(samples[at], samples[at].lap) for at in own] for own in batches]
    for rank, run in enumerate(runs):
        assert [[(index, index.lap) for index in batch] for batch in run] == expected[rank]


def test_updates_and_states_stay_through_ramps_skips_rests_and_other_ranks(corpora):
    def life(*balances):
        shapes = iter(zip([(4, 1), (2, 3), (3, 1), (2, 2)], balances, strict=True))
        ramp, state, found = [(0, 12), (3, 24)], None, {}
        for until in (4, 9, 14, 20):
            if until == 14:
                ended = state
            sources = sources_of(corpora)
            if until > 9:
                sources = sources_of(corpora, 2 * SEQ_LEN, after=ended)
                del sources["chat"]
            shape, balance = next(shapes)
            loaders = job(sources, *shape, ramp, 20, balance)
            for loader in loaders:
                if state:
                    loader.load_state_dict(state, remix=until == 14)
                loader.skip([2, 6, 7])
            found |= updates_of(loaders, until)
            state = json.loads(json.dumps(loaders[-1].state_dict()))
        return found

    plain = life(False, False, False, False)
    assert list(plain) == [update for update in range(20) if update not in (2, 6, 7)]
    assert life(True, False, True, False) == plain == life(False, True, True, True)


def test_gradients_agree_and_the_steps_are_shorter(corpora):
    def trained(balance):
        torch.manual_seed(0)
        embedding, time = torch.nn.Embedding(4000, 7, dtype=torch.float64), 0
        for batches in zip(*job(sources_of(corpora), 4, 2, 32, 3, balance), strict=True):
            time += max(sum(map(cost_of, batch["position_ids"])) for batch in batches)
            for batch in batches:
                targets = torch.where(batch["targets"] < 0, -100, batch["targets"] % 7)
                scores = embedding(batch["input_ids"] % 4000).cumsum(1).transpose(1, 2)
                torch.nn.functional.cross_entropy(scores, targets, reduction="sum").backward()
        return embedding.weight.grad, time

    (plain, slow), (balanced, fast) = trained(False), trained(True)
    torch.testing.assert_close(balanced, plain, rtol=1e-12, atol=1e-12)
    assert plain.any()
    assert fast < slow / 1.1


def noisy(item):
    return item | {"noise": torch.rand(1)}


def test_a_sample_keeps_its_seed_also_in_workers(corpora):
    sources = {name: each.map(noisy) for name, each in sources_of(corpora).items()}
    forked = {"num_workers": 2, "multiprocessing_context": "fork"}
    plain = updates_of(job(sources, 2, 2, 12, 6, False, seed_samples=True))
    assert updates_of(job(sources, 2, 2, 12, 6, True, seed_samples=True, **forked)) == plain


def test_a_copy_a_seek_a_peek_and_a_broken_loop_go_on_inside_an_update(corpora):
    (loader, _) = job(sources_of(corpora), 2, 1, 8, 3, True)
    batches = loader.batch_sampler
    twins = copy.copy(batches), copy.deepcopy(batches), pickle.loads(pickle.dumps(batches))
    whole = [batches[step] for step in range(12)]
    assert [[each[step] for step in range(12)] for each in twins] == [whole] * 3
    tokens = [loader.dataset[index]["input_ids"].tolist() for (index,) in whole]
    batches.seek(5)
    assert loader.peek()["input_ids"].tolist() == [tokens[5]]
    for step, batch in enumerate(loader, 5):
        assert batch["input_ids"].tolist() == [tokens[step]]
        if step == 8:
            break
    assert [batch["input_ids"][0].tolist() for batch in loader] == tokens[9:]


def test_a_concatenation_and_a_nested_mixture_have_their_parts_costs(corpora):
    web, code, chat = sources_of(corpora).values()
    whole = ConcatDataset([web, code, chat])
    inner = MixtureSampler({"web": web, "code": code}, [1, 1])
    nested = MixtureSampler({"text": inner, "chat": chat}, [3, 1], num_replicas=2, rank=0)
    for sampler in (DistributedSampler(whole, 2, 0), nested):
        run = ScheduledBatchSampler(sampler, 3, 12, 1, balance=True)
        samples = run.samples_of(0)
        costs = [cost_of(whole[index]["position_ids"]) for index in samples]
        assert list(run) == [[samples[at] for at in batch] for batch in twin(costs, 2, 3)[0]]


class Backwards:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[shardeck.with_lap(len(self) - 1 - index, of=index)]


def test_what_cannot_be_balanced_is_refused_at_once(corpora, tmp_path):
    data = Sequences(corpora["web"], SEQ_LEN)
    flat = Sequences(Corpus(npy(tmp_path / "flat", [range(99)]), eos=5), SEQ_LEN)
    together = Sequences(corpora["code"], SEQ_LEN, isolate_documents=False)
    blocks = shardeck.BlockShuffleSampler([5] * 8, lanes=2)
    for sampler, balance, words in [
        (DistributedSampler(len(data)), True, "not on their length"),
        (DistributedSampler(Subset(data, range(9))), True, "a Subset or a wrapper"),
        (DistributedSampler(Backwards(data)), True, "use map in a wrapper's place"),
        (DistributedSampler(data), range(len(data)), "other documents in each lap"),
        (DistributedSampler(9), {"a": [1] * 9}, "concatenate the sources' costs"),
        (MixtureSampler([data, range(9)], [1, 1]), True, "pass each sample's cost"),
        (MixtureSampler([data, flat], [1, 1]), True, "flat.npy.* has no document index"),
        (MixtureSampler([data, together], [1, 1]), True, "code.* does not keep its documents"),
        (DistributedSampler(9), [1.0] * 8, "balance has 8 entries, for 9 samples"),
        (DistributedSampler(9), np.ones((9, 2)), "balance must have one dimension"),
        (DistributedSampler(9), ["long"] * 9, r"balance\[0\] must be"),
        *(
            (DistributedSampler(9), each, "True, False or each sample's")
            for each in (1, "yes", None)
        ),
        (DistributedSampler(40, chunk=4), range(40), "neighbours that chunk=4 keeps"),
        (blocks, range(40), "neighbours that lanes=2 keeps"),
        (shardeck.RepeatedSampler(blocks, 2), range(40), "neighbours that lanes=2 keeps"),
        (MixtureSampler([9, DistributedSampler(31, chunk=4)], [1, 1]), range(40), "chunk=4 keeps"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            ScheduledBatchSampler(sampler, 1, 4, 2, balance=balance)
    with pytest.raises(ValueError, match=r"at most 16,777,216 samples, but .* is 16,777,217"):
        run_of(9, 1, 0, 1, [(0, 4), (5, 2**24 + 1)], 9, balance=range(9))
    run = run_of(data, 2, 0, 1, 4, 2, balance=True)
    with pytest.raises(ValueError, match="balance has the costs of the old sampler"):
        run.sampler = DistributedSampler(5)
    with pytest.raises(AttributeError, match="setting balance to False would have no effect"):
        run.balance = False
