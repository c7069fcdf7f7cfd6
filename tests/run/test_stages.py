"""Runs of several stages: against a model that only counts tokens, and what a load refuses."""

import copy
import json
from collections import defaultdict
from cProfile import Profile
from dataclasses import dataclass
from itertools import islice
from pstats import Stats
from random import Random

import numpy as np
import pytest
from support import corpora
from support.corpora import as_lists

from shardeck import (
    Corpus,
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    ScheduledBatchSampler,
    Sequences,
)

NAMES = ("web", "code", "wiki")


class Source:
    """A corpus that grows, in which no two tokens are equal."""

    def __init__(self, folder, name, random):
        self.folder, self.name, self.random = folder, name, random
        self.files, self.next_token = [], 10**6 * NAMES.index(name)
        self.is_selected = random.random() < 0.5

    def grow(self):
        lengths = [self.random.randrange(30) for _ in range(self.random.randrange(8, 16))]
        documents = [np.add(d, self.next_token) for d in corpora.numbered(lengths)]
        self.files.append(
            corpora.megatron(self.folder / f"{self.name}{len(self.files)}", documents)
        )
        self.next_token += sum(lengths)

    def parts(self):
        corpus = Corpus(self.files)
        chosen = corpus.select(corpus.lengths() < 25) if self.is_selected else corpus
        return chosen.split("8,2", by="file")[0], corpus.split("8,2", by="file")[1]


def tokens_in(corpus):
    return {token for document in as_lists(corpus) for token in document}


@dataclass
class Laps:
    """What a source has read, over all its stages."""

    data: Sequences = None
    done: int = 0
    #: The current lap's targets, its sequences to come, and what its cuts may have lost.
    targets: frozenset = frozenset()
    left: int = 0
    lost: int = 0

    def begin_stage(self, source, seq_len, state, seed):
        train, valid = source.parts()
        self.tokens, self.held_out = tokens_in(train), tokens_in(valid)
        self.data = Sequences(train, seq_len, seed=seed, style="megatron", after=state)
        self.size, self.lost = (len(self.tokens) - 1) // seq_len, self.lost + seq_len
        self.left = self.data._shardeck_source.description.get("rest", self.size)

    def draw(self, targets):
        if not self.left:
            assert len(self.tokens - self.targets) <= self.lost
            self.done, self.targets = self.done + 1, frozenset()
            self.left, self.lost = self.size, self.data.seq_len
        assert self.targets.isdisjoint(targets)
        assert self.tokens.issuperset(targets)
        assert self.held_out.isdisjoint(targets)
        self.targets, self.left = self.targets.union(targets), self.left - 1

    def used(self, more=0):
        return self.done + 1 - (self.left - more) / self.size


def loader_of(datasets, is_nested, weights, schedule, updates, max_laps=None, **shard):
    sources, limits = dict(datasets), dict(max_laps or {})
    if is_nested:
        inner = {name: sources.pop(name) for name in NAMES[1:]}
        inner["wiki"] = DistributedSampler(inner["wiki"], seed=5)
        own = {name: limits.pop(name, None) for name in NAMES[1:]}
        sources["nest"] = MixtureSampler(inner, [1, 2], seed=1, max_laps=own)
    phases = [(at, own[: len(sources)]) for at, own in weights]
    mix = MixtureSampler(sources, phases, seed=2, max_laps=limits, **shard)
    return DataLoader(mix.concat(), batch_sampler=ScheduledBatchSampler(mix, 1, schedule, updates))


def train(loaders, state, skipped, end):
    """Each update's targets, over all ranks."""
    rows = defaultdict(list)
    for loader in loaders:
        if state:
            loader.load_state_dict(state, remix=True)
            loader.load_state_dict(state)  # as a framework does, after the script
        loader.skip(list(skipped))
        for batch in loader:
            rows[loader.update] += batch["labels"].tolist()
            if loader.ends_update and loader.update == end - 1:
                break
    return rows


@pytest.mark.filterwarnings("ignore:shardeck.*never reaches")
@pytest.mark.parametrize("seed", range(60))
def test_laps_go_on_through_any_history(tmp_path, seed):
    random, state, done, seq_len, trained, schedule = Random(seed), None, 0, 4, {}, []
    sources, is_nested = [Source(tmp_path, name, random) for name in NAMES], random.random() < 0.5
    laps, checkpoints = {name: Laps() for name in NAMES}, []
    for stage in range(5):
        if is_rollback := bool(checkpoints) and random.random() < 0.25:
            del checkpoints[random.randrange(len(checkpoints)) + 1 :]
            state, done, seq_len, schedule, laps = checkpoints[-1]
        laps = {name: copy.copy(each) for name, each in laps.items()}
        before, seq_len = seq_len, random.choice([seq_len, random.randrange(2, 12)])
        is_all = not stage or is_rollback or before != seq_len
        changed = [source for source in sources if is_all or random.random() < 0.6]
        if is_nested and set(changed) & set(sources[1:]):
            changed = [s for s in sources if s in changed or s is not sources[0]]
        for source in changed:
            if not stage or random.random() < 0.4:
                source.grow()
            laps[source.name].begin_stage(source, seq_len, state, random.randrange(3))
        end = done + random.choice([1, 2, random.randrange(1, 25)])
        weights = [
            (at, [random.randrange(1, 5) for _ in NAMES]) for at in (0, random.randrange(1, 400))
        ]
        past = [entry for entry in schedule if entry[0] < done]
        schedule = [*past, (done, 6), (random.randrange(done + 1, end + 1), 12)]
        arguments = {name: each.data for name, each in laps.items()}, is_nested, weights, schedule
        skipped, ranks = {random.randrange(done, end + 1)} - {end - 1, end}, random.randint(1, 3)
        shards = [{"num_replicas": ranks, "rank": rank} for rank in range(ranks)]
        loaders = [loader_of(*arguments, end + 3, **shard) for shard in shards]
        rows, drawn = train(loaders, state, skipped, end), set()
        batches, dataset = loaders[0].batch_sampler, loaders[0].dataset
        for update in range(done, end):
            in_order = [dataset[index]["labels"].tolist() for index in batches.samples_of(update)]
            assert sorted(rows[update]) == ([] if update in skipped else sorted(in_order))
            trained[update] = in_order
            for targets in in_order:
                drawn.add(name := NAMES[targets[0] // 10**6])
                laps[name].draw(targets)

        enough = {name: each.used(0.5) for name, each in laps.items()}
        train([loader_of(*arguments, end, enough)], state, (), done + 1)
        name = random.choice(sorted(drawn))
        with pytest.raises(ValueError, match=f"'{name}' would pass its max_laps"):
            train([loader_of(*arguments, end, {name: laps[name].used(-0.5)})], state, (), end)

        state, done = json.loads(json.dumps(loaders[-1].state_dict())), end
        checkpoints.append((state, done, seq_len, schedule, laps))
        resumed = loader_of(*arguments, end + 3)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert resumed.batch_sampler.samples_of(end) == batches.samples_of(end)
    for update in range(0, done, 5):
        spans = resumed.batch_sampler.documents_of(update)
        tokens = [t for s in spans for t in Corpus(s.file)[s.row][s.start : s.stop].tolist()]
        windows = np.reshape(tokens, (len(trained[update]), -1))
        assert windows[:, 1:].tolist() == trained[update]


@pytest.fixture
def files(tmp_path):
    documents = corpora.numbered([index * 7 % 13 + 1 for index in range(180)])
    return [corpora.megatron(tmp_path / f"{at}", documents[60 * at :][:60]) for at in range(3)]


def run(sources, global_batch_size=2, updates=20):
    mix = MixtureSampler(sources, [1] * len(sources))
    return DataLoader(
        mix.concat(), batch_sampler=ScheduledBatchSampler(mix, 1, global_batch_size, updates)
    )


def state_after(loader, batches):
    list(islice(loader, batches))
    return loader.state_dict()


def test_a_rest_takes_over_its_name_and_starts_at_its_own_beginning(files):
    corpus = Corpus(files)
    state = state_after(run({"web": Sequences(corpus, 4)}, 8), 24)
    rest = Sequences(corpus, 16, after=state)
    loader = run({"web": rest}, 2, 3 + len(rest) // 2)
    with pytest.raises(ValueError, match=r"source 'web' is the rest after this state.*remix=True"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, remix=True)
    assert (loader.sampler.names, loader.sampler.consumed()) == (["web"], {"web": 0, "web@1": 24})
    assert json.loads(loader.state_dict()["order"])["schedule"] == [[0, 8], [3, 2]]
    rows = [row for batch in loader for row in as_lists(batch)["input_ids"]]
    assert len(set(map(tuple, rows))) == len(rest) // 2 * 2
    spans = [loader.batch_sampler.documents_of(update)[0] for update in (2, 3)]
    assert [span.source for span in spans] == ["web@1", "web"]


def test_a_changed_length_or_a_grown_corpus_points_to_the_rest(files):
    state = state_after(run({"web": Sequences(Corpus(files[:2]), 4)}), 6)
    for data in (Sequences(Corpus(files[:2]), 8), Sequences(Corpus(files), 4)):
        with pytest.raises(ValueError, match=r"Sequences\(corpus, seq_len, after=state\)"):
            run({"web": data}).load_state_dict(state, remix=True)


@pytest.mark.parametrize("name", ["web", "longer"])
def test_a_rest_is_loaded_only_with_its_own_state(files, name):
    corpus = Corpus(files)
    early, late = (state_after(run({"web": Sequences(corpus, 4)}), count) for count in (6, 8))
    right, wrong = (run({name: Sequences(corpus, 8, after=state)}) for state in (late, early))
    right.load_state_dict(late, remix=True)
    for state in (late, state_after(right, 4)):
        before = wrong.state_dict()
        with pytest.raises(ValueError, match=r"another state.*had drawn 6 .* it has drawn 8 "):
            wrong.load_state_dict(state, remix=True)
        assert wrong.state_dict() == before


def test_nothing_goes_back_behind_a_rest(files):
    old, grown = Corpus(files[:2]), Corpus(files)
    first = state_after(run({"web": Sequences(old, 4)}), 6)
    loader = run({"rest": Sequences(grown, 4, after=first)})
    loader.load_state_dict(first, remix=True)
    second = state_after(loader, 6)
    with pytest.raises(
        ValueError, match="'rest' has read on from source 'web' with more documents"
    ):
        Sequences(old, 8, after=second)
    for name, seq_len in (("rest", 8), ("again", 4)):
        with pytest.raises(ValueError, match="source 'rest' has already read on from there"):
            run({name: Sequences(grown, seq_len, after=first)}).load_state_dict(second, remix=True)
    with pytest.raises(ValueError, match=r"repeat what its rest, 'rest', has read.* after=state"):
        run({"web": Sequences(old, 4)}).load_state_dict(second, remix=True)
    back = run({"web": Sequences(grown, 4, after=second)})
    back.load_state_dict(second, remix=True)
    assert back.sampler.consumed() == {"web": 0, "web@1": 6, "rest": 6}


def test_a_rest_of_another_run_is_refused_as_a_new_name(files):
    own, other = (state_after(run({"web": Sequences(Corpus(files), 4, seed=s)}), 6) for s in (0, 1))
    with pytest.raises(ValueError, match="source 'rest' has the data of the state's 'web'"):
        run({"rest": Sequences(Corpus(files), 8, after=other)}).load_state_dict(own, remix=True)


@pytest.mark.parametrize("epochs", [0, 2])
def test_a_rest_takes_over_in_a_run_of_epochs(files, epochs):
    def loader_of(data):
        mix = MixtureSampler({"web": data}, [1], epoch_size=20)
        return DataLoader(mix.concat(), 4, sampler=mix)

    def targets(batches):
        return [token for batch in batches for token in batch["labels"].flatten().tolist()]

    first = loader_of(Sequences(Corpus(files[:2]), 4, style="megatron"))
    seen = [token for _ in range(epochs) for token in targets(first)] + targets(islice(first, 2))
    second = loader_of(Sequences(Corpus(files), 8, style="megatron", after=first.state_dict()))
    second.load_state_dict(first.state_dict(), remix=True)
    seen += targets(second) + targets(second)
    assert len(set(seen)) == len(seen) == 4 * (20 * epochs + 8) + 8 * (12 + 20)


def test_a_selection_beside_its_grown_rest_is_refused_under_max_laps(files):
    old, grown = (each.select(each.lengths() > 3) for each in (Corpus(files[:2]), Corpus(files)))
    state = state_after(run({"web": Sequences(old, 4)}), 6)
    sources = {"web": Sequences(old, 4), "rest": Sequences(grown, 4, after=state)}
    with pytest.raises(ValueError, match="some of the same data"):
        MixtureSampler(sources, [1, 1], max_laps=1)


def test_a_stage_whose_updates_are_all_past_is_refused(files):
    state = state_after(run({"web": Sequences(Corpus(files), 4)}), 10)
    loader = run({"web": Sequences(Corpus(files), 8, after=state)}, updates=5)
    with pytest.raises(ValueError, match="num_updates counts the earlier stages too"):
        loader.load_state_dict(state, remix=True)


def test_state_grows_linearly_with_the_stages(files):
    corpus, state, sizes = Corpus(files), None, []
    for stage in range(1, 81):
        loader = run({"web": Sequences(corpus, 2 + stage % 2, after=state)}, 1, stage)
        if state:
            loader.load_state_dict(state, remix=True)
        sizes.append(len((state := state_after(loader, 1))["order"]))
    assert sizes[79] - sizes[59] < 1.02 * (sizes[39] - sizes[19])
    assert len(loader.batch_sampler.documents_of(40)) >= 1


def test_the_work_of_a_stage_grows_linearly_with_its_sources(tmp_path):
    def calls(count):
        documents = corpora.numbered([9] * 6 * count)
        paths = [
            corpora.megatron(tmp_path / f"{at}", documents[2 * at :][:2]) for at in range(3 * count)
        ]
        state = None
        for stage in (1, 2, 3):
            with Profile() as profile:
                opened = (Corpus(paths[3 * at :][:stage]) for at in range(count))
                sources = {
                    f"s{at}": Sequences(each, 1 + stage, after=state)
                    for at, each in enumerate(opened)
                }
                loader = run(sources, count, stage)
                if state:
                    loader.load_state_dict(state, remix=True)
            state = state_after(loader, count)
        return Stats(profile).total_calls

    assert calls(100) < 11 * calls(10)


def test_only_a_named_source_can_be_taken_over(files):
    corpus = Corpus(files)
    for build in (lambda data: DataLoader(data, 2, shuffle=True), lambda data: run([data])):
        state = state_after(build(Sequences(corpus, 4)), 6)
        with pytest.raises(ValueError, match="starts at its own beginning: leave the state out"):
            build(Sequences(corpus, 8, after=state)).load_state_dict(state, remix=True)


def test_all_of_a_nest_must_be_rests(files):
    def nested(*sources):
        return run({"nest": MixtureSampler(sources, [1, 1])})

    web, code = (Sequences(Corpus(file), 4) for file in files[:2])
    state = state_after(nested(web, code), 6)
    with pytest.raises(ValueError, match="give after=state to each of them"):
        nested(Sequences(web.corpus, 4, after=state), code).load_state_dict(state, remix=True)


def test_documents_of_needs_the_corpus(files):
    web, code = (Sequences(Corpus(file), 4) for file in files[:2])
    loader = run({"code": code})
    loader.load_state_dict(state_after(run({"web": web}), 6), remix=True)
    with pytest.raises(ValueError, match="source 'web', whose corpus this run no longer has"):
        loader.batch_sampler.documents_of(0)
    with pytest.raises(ValueError, match=r"needs a run that reads shardeck\.Sequences"):
        ScheduledBatchSampler(DistributedSampler(9), 1, 1, 9).documents_of(0)
    alone = ScheduledBatchSampler(DistributedSampler(web), 1, 1, 9)
    spans = web.spans(alone.samples_of(4)[0])
    assert alone.documents_of(4) == [(None, *span, *web.corpus.origin(span[0])) for span in spans]
