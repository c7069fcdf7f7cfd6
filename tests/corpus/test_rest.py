"""The rest of a lap: against the twin, and what it refuses."""

import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import corpora, tape_twin
from support.corpora import as_lists, numbered
from support.twin import key, permute
from torch.utils.data import ConcatDataset

import shardeck
from shardeck import Corpus, DistributedSampler, MixtureSampler, ScheduledBatchSampler, Sequences
from shardeck._sources.draws import Draw

STAGE = st.fixed_dictionaries(
    {
        "added": st.lists(st.integers(0, 30), max_size=40),
        "seq_len": st.integers(1, 12),
        "seed": st.integers(-3, 3),
        "shuffle": st.sampled_from([True, True, "cuts", False]),
        "order": st.sampled_from(["shuffled", "in sequence", "mixture"]),
        "laps": st.floats(0, 2.5) | st.sampled_from([1, 2]),
    }
)


def state_of(sampler, draws):
    batches = ScheduledBatchSampler(sampler, 1, 1, draws + 1)
    batches.seek(update=draws)
    return batches.state_dict()


def sampler_of(data, kind):
    """The sampler, and the key of its order in each lap, if it shuffles."""
    if kind == "in sequence":
        return DistributedSampler(data, shuffle=False), None
    if kind == "shuffled":
        return DistributedSampler(data, seed=7), partial(key, 1, 7)
    return MixtureSampler([3, data], [0, 1], seed=7), partial(key, 3, 7, 1)


def order_of(count, keys, lap):
    return [permute(count, keys(lap), at) if keys else at for at in range(count)]


class Twin:
    """A source through its stages, written from docs/orders.md."""

    def __init__(self, indexed):
        self.indexed, self.lengths, self.pieces, self.old = indexed, [], [], 0
        #: The lap that its rest belongs to, and the keys of that lap's first order.
        self.lap = self.keys = None

    def begin(self, added, seq_len, seed, shuffle):
        self.lengths, self.seq_len = self.lengths + added, seq_len
        self.options, self.later_keys = (
            (seed % 2**64, shuffle),
            self.keys or partial(key, 1, seed % 2**64),
        )
        self.rows, self.count = (len(self.windows(line)) for line in (self.rest(0), self.tape(0)))
        self.size = self.rows or self.count

    def tape(self, lap, first=0):
        lengths, (seed, shuffle) = self.lengths[first:], self.options
        places = (
            tape_twin.tape(lengths, self.seq_len, seed, lap, shuffle, self.indexed)
            if sum(lengths)
            else []
        )
        return [(first + document, at) for document, at in places]

    def rest(self, lap):
        return self.pieces + self.tape(lap, self.old)

    def windows(self, places):
        return tape_twin.windows(places, self.seq_len)

    def sequences(self, lap):
        if self.lap is None or (lap == 0 and self.rows):
            return self.windows(self.rest(lap))
        laps, first = divmod(lap * self.size - self.rows, self.count)
        stream = [
            window[at]
            for each in range(self.lap + 1 + laps, self.lap + 3 + laps)
            for window in [self.windows(self.tape(each))]
            for at in order_of(self.count, self.later_keys, each)
        ]
        return stream[first:][: self.size]

    def end(self, draws, keys):
        if not draws:
            return
        is_first = self.lap is None
        draws = draws if keys or is_first else min(draws, self.size)
        if is_first or draws >= self.rows:
            if not is_first:
                draws, keys = (self.lap + 1) * self.count + draws - self.rows, self.later_keys
            self.lap, self.keys = (draws - 1) // self.count, keys
            line = self.tape(self.lap if keys else 0)
            unread = order_of(self.count, keys, self.lap)[draws - self.lap * self.count :]
        else:
            line, unread = self.rest(0), order_of(self.rows, keys, 0)[draws:]
        self.pieces, self.old = tape_twin.rest(line, self.seq_len, unread), len(self.lengths)


@settings(max_examples=300)
@given(st.lists(STAGE, min_size=2, max_size=4), st.booleans(), st.booleans())
def test_it_is_the_twins(tmp_path_factory, stages, indexed, isolate):
    folder, twin, paths, state = tmp_path_factory.mktemp("rest"), Twin(indexed), [], None
    for stage in stages:
        seq_len, options = stage["seq_len"], {name: stage[name] for name in ("seed", "shuffle")}
        added = stage["added"] if indexed else [length + 1 for length in stage["added"][:4]]
        documents = numbered(twin.lengths + added)
        new = documents[len(documents) - len(added) :]
        for own in [new] if indexed else [[document] for document in new]:
            write = corpora.megatron if indexed else corpora.npy
            paths.append(write(folder / f"{len(paths)}", own))
        twin.begin(added, seq_len, **options)
        assume(twin.count)
        data = Sequences(Corpus(paths), seq_len, isolate_documents=isolate, after=state, **options)
        data = pickle.loads(pickle.dumps(data))
        for lap in (0, 3):
            windows = twin.sequences(lap)
            assert len(data) == len(windows)
            assert [data.spans(at, lap) for at in range(len(data))] == list(
                map(tape_twin.spans, windows)
            )
            items = [as_lists(data[Draw(at, lap)]) for at in range(len(data))]
            assert items == [tape_twin.item(documents, window, isolate) for window in windows]
            for document in range(0, len(documents), 3):
                found = [at for held in data._shardeck_source.holding(document, lap) for at in held]
                assert found == [at for at, w in enumerate(windows) if document in dict(w)]
        sampler, keys = sampler_of(data, stage["order"])
        state = state_of(sampler, draws := int(stage["laps"] * len(data)))
        twin.end(draws, keys)


@pytest.fixture
def files(tmp_path):
    documents = numbered([index * 7 % 13 + 1 for index in range(120)])
    return [corpora.megatron(tmp_path / f"{at}", documents[40 * at :][:40]) for at in range(3)]


def mixed(**sources):
    return MixtureSampler(sources, [1] * len(sources))


def test_a_join_starts_a_document_where_tokens_mark_them(tmp_path):
    corpus = Corpus(
        [corpora.npy(tmp_path / f"{at}", [d]) for at, d in enumerate(numbered([99] * 5))], eos=999
    )
    rest = Sequences(corpus, 40, after=state_of(DistributedSampler(Sequences(corpus, 5)), 9))
    for item in map(as_lists, (rest[at] for at in range(len(rest)))):
        jumps = [b != a + 1 for a, b in zip(item["input_ids"], item["input_ids"][1:], strict=False)]
        assert [target == -100 for target in item["targets"][:-1]] == jumps
        assert [position == 0 for position in item["position_ids"][1:]] == jumps


def test_a_file_with_no_index_may_have_grown(tmp_path):
    path = corpora.npy(tmp_path / "web", [range(21)])
    state = state_of(
        DistributedSampler(Sequences(Corpus(path), 5, shuffle=False), shuffle=False), 3
    )
    grown = Corpus(corpora.npy(tmp_path / "web", [range(30)]))
    rest = Sequences(grown, 13, shuffle=False, after=state)
    assert rest[0]["targets"].tolist() == list(range(17, 30))


def test_the_state_of_a_loader_in_a_later_epoch(files):
    loader = shardeck.DataLoader(Sequences(Corpus(files), 5, style="megatron"), 4, shuffle=True)
    loader.set_epoch(2)
    batches = iter(loader)
    next(batches), next(batches)
    rest = Sequences(Corpus(files), 1, style="megatron", after=loader.state_dict())
    unread = [token for batch in batches for token in batch["labels"].flatten().tolist()]
    assert [rest[at]["labels"].item() for at in range(len(rest))] == unread[1:]


def test_other_data_is_refused_by_name(files, tmp_path):
    state = state_of(mixed(web=Sequences(Corpus(files[:2]), 5)), 9)
    for wrong in (files[2], files[:1], [files[2], *files[:2]]):
        with pytest.raises(ValueError, match=r"nor its start.*\.bin.*'web' had 80 documents"):
            Sequences(Corpus(wrong), 5, after=state)
    changed = [[token + 1 for token in document] for document in as_lists(Corpus(files[1]))]
    corpora.megatron(tmp_path / "1", changed)
    with pytest.raises(ValueError, match=r"source 'web' had as many .* but other tokens"):
        Sequences(Corpus(files), 5, after=state)


def test_a_corpus_that_was_read_in_two_places_is_refused(files):
    first, second, third = (Sequences(Corpus(file), 5) for file in files)
    twice = mixed(web=first, more=Sequences(first.corpus, 5))
    grown = Corpus([*files, corpora.megatron(files[0].with_name("3"), [[1, 2]])])
    chosen = Sequences(third.corpus.select([7, 9]), 5)
    for sampler in (twice, *(mixed(web=first, more=more) for more in (second, third, chosen))):
        with pytest.raises(
            ValueError, match="more than one place, as source 'web' and source 'more'"
        ):
            Sequences(grown, 5, after=state_of(sampler, 9))
    state = state_of(mixed(web=first, more=third), 9)
    assert len(Sequences(Corpus(files[:2]), 5, after=state)) > len(first)


def test_a_rest_goes_on_from_the_source_that_is_most_like_it(files):
    corpus = Corpus(files)
    web, again = Sequences(corpus, 5), Sequences(corpus, 7, seed=1)
    state = state_of(mixed(web=web, again=again, best=Sequences(Corpus(files[0]), 5, seed=2)), 9)
    for data, seed in ((web, 0), (again, 1)):
        assert len(Sequences(corpus, data.seq_len, seed=seed, after=state)) == len(data) - 4
    with pytest.raises(ValueError, match="pass that source's seed"):
        Sequences(corpus, 5, seed=2, after=state)
    packed = state_of(mixed(web=Sequences(corpus, 5, packing="best_fit")), 9)
    later = ScheduledBatchSampler(mixed(anew=again), 1, 1, 12)
    later.load_state_dict(packed, remix=True)
    list(later)
    assert len(Sequences(corpus, 7, after=later.state_dict())) == len(again) - 4


def test_a_rest_is_refused_beside_its_source_or_its_twin(files):
    state = state_of(mixed(web=(web := Sequences(Corpus(files[:2]), 5))), 9)
    rest, twin = (Sequences(Corpus(files), 5, after=state, seed=seed) for seed in (0, 1))
    for other in (web, twin):
        with pytest.raises(ValueError, match="would both read what is left of one lap"):
            mixed(web=other, rest=rest)
        assert len(list(MixtureSampler({"web": other, "rest": rest}, [0, 1], 5))) == 5


def test_a_rest_keeps_the_token_that_marks_its_documents(tmp_path):
    path = corpora.npy(tmp_path / "web", [range(99)])
    state = state_of(mixed(web=Sequences(Corpus(path, eos=9), 5)), 9)
    with pytest.raises(ValueError, match=r"had eos=9, .* pass isolate_documents=False"):
        Sequences(Corpus(path), 5, after=state)
    assert len(Sequences(Corpus(path), 5, after=state, isolate_documents=False)) == 9


def test_two_selections_take_in_a_file_one_after_the_other(files):
    def selected(count, is_long):
        corpus = Corpus(files[:count])
        return corpus.select((corpus.lengths() > 6) == is_long)

    state = state_of(
        mixed(web=Sequences(selected(2, False), 5), long=Sequences(selected(3, True), 5)), 9
    )
    rest = Sequences(selected(3, False), 5, after=state)
    assert len(Sequences(rest.corpus, 5)) - len(rest) in (5, 6)


def test_runs_that_leave_no_rest(files):
    corpus = Corpus(files[0])
    data, other = Sequences(corpus, 5), Sequences(Corpus(files[1]), 5)
    weighted = shardeck.WeightedSampler([1.0] * len(data), 50)
    weighted.dataset = data
    samplers = [
        ("kind 'weighted'", weighted),
        ("kind 'weighted'", mixed(web=weighted)),
        ("kind 'repeated'", shardeck.RepeatedSampler(DistributedSampler(data), 2)),
        ("kind 'unshuffled mixture'", MixtureSampler([data], [1], shuffle=False)),
        ("together with other data", DistributedSampler(ConcatDataset([data, other]))),
        ("together with other data", mixed(web=ConcatDataset([data, range(5)]))),
        ("it was packed", DistributedSampler(Sequences(corpus, 5, packing="best_fit"))),
        ("knows no corpus", DistributedSampler(50)),
    ]
    for message, sampler in samplers:
        with pytest.raises(ValueError, match=message):
            Sequences(corpus, 5, after=state_of(sampler, 9))
    assert (
        len(Sequences(other.corpus, 5, after=state_of(mixed(a=weighted, b=other), 8)))
        == len(other) - 5
    )


def test_bad_arguments(files):
    data = Sequences(corpus := Corpus(files), 5)
    state = state_of(DistributedSampler(data), len(data) - 2)
    with pytest.raises(ValueError, match="packing='whole' cannot be used with after"):
        Sequences(corpus, 5, packing="whole", after=state)
    with pytest.raises(ValueError, match="the corpus is shorter than one sequence"):
        Sequences(corpus, 10**4, after=state)
    with pytest.raises(ValueError, match=r"pass its \['loader'\]"):
        Sequences(corpus, 5, after={"loader": state})


def labels(sampler, draws):
    batches = ScheduledBatchSampler(sampler, 1, 1, draws)
    loader = shardeck.DataLoader(
        getattr(sampler, "concat", lambda: sampler.dataset)(), batch_sampler=batches
    )
    return [batch["labels"].flatten().tolist() for batch in loader]


@pytest.mark.parametrize("left", [0, 1, 2, 30])
@pytest.mark.parametrize("build", [DistributedSampler, lambda data: mixed(web=data)])
def test_after_its_rest_a_source_reads_the_laps_that_it_would_have_read(files, build, left):
    data = Sequences(corpus := Corpus(files), 5, style="megatron")
    unbroken = labels(build(data), 4 * len(data))
    rest = Sequences(corpus, 5, style="megatron", after=state_of(build(data), 2 * len(data) - left))
    rows = max(left - 1, 0)
    assert len(rest) == (rows or len(data))
    assert labels(build(rest), rows + 2 * len(data))[rows:] == unbroken[2 * len(data) :]


def test_a_new_file_comes_first_after_a_whole_epoch(files):
    loader = shardeck.DataLoader(Sequences(Corpus(files[:2]), 5), 4, shuffle=True)
    list(loader)
    rest = Sequences(Corpus(files), 1, style="megatron", after=loader.state_dict())
    new = {token for document in as_lists(Corpus(files[2])) for token in document}
    read = {token for row in labels(DistributedSampler(rest), len(rest)) for token in row}
    assert (len(new - read), read - new) == (1, set())


@pytest.mark.parametrize("wrap", [lambda data: data, DistributedSampler])
def test_max_laps_counts_the_earlier_stages(files, wrap):
    data = Sequences(corpus := Corpus(files), 2)
    rest = Sequences(corpus, 8, after=state_of(mixed(web=data), len(data) * 13 // 4))
    lap = len(Sequences(corpus, 8))
    most = len(rest) - (lap + 1) // 2
    assert abs(most - lap / 4) < 2

    def run(draws, source):
        mix = MixtureSampler({"web": source}, [1], max_laps=3.5)
        return list(ScheduledBatchSampler(mix, 1, 1, draws)), mix.summary().split()[-1]

    assert float(run(most, wrap(rest))[1]) == pytest.approx(3.5, abs=1 / lap)
    with pytest.raises(ValueError, match=f"pass its max_laps of 3.5 .* sample {most} of the run"):
        run(most + 1, wrap(rest))
    with pytest.raises(ValueError, match="cannot count the earlier stages of source 'web'"):
        run(1, mixed(inner=rest))


@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize("count", [7, 10])
def test_a_rest_does_not_go_on_into_what_a_split_held_out(tmp_path, count, selects):
    """Of ten equal files, the split ends at a file's edge."""
    documents = numbered([5] * 120)
    files = [corpora.megatron(tmp_path / f"{at:02}", documents[10 * at :][:10]) for at in range(12)]

    def train(paths, shares="90,10", **options):
        part = Corpus(paths).split(shares, **options)[0]
        return part.select(np.arange(len(part)) % 4 > 0) if selects else part

    state = state_of(mixed(web=Sequences(train(files[:count]), 4)), 9)
    for grown in (train(files), train(files, "1,0"), train(files[:count], "1,0")):
        with pytest.raises(ValueError, match="goes on into what that held out"):
            Sequences(grown, 4, after=state)
    same = Sequences(train(files[:count]), 4, after=state)
    if count == 10:
        assert len(Sequences(train(files[:9] + files[10:], "1,0"), 4, after=state)) > len(same)
    state = state_of(mixed(web=Sequences(train(files[:count], by="file"), 4)), 9)
    assert len(Sequences(train(files, by="file"), 4, after=state)) > len(same)


def test_a_rest_keeps_the_exclusions(files):
    state = state_of(mixed(web=Sequences(Corpus(files[:2]), 5, exclude=[3])), 9)
    with pytest.raises(ValueError, match=r"excluded 1 documents of source 'web' .* \[3\]"):
        Sequences(Corpus(files), 5, after=state, exclude=[4, 5])
    rest = Sequences(Corpus(files), 5, after=state, exclude=[3, 100])
    targets = {token for item in rest for token in item["targets"].tolist()}
    assert targets.isdisjoint([*rest.corpus[3], *rest.corpus[100]])
