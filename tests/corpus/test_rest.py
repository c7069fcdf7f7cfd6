"""The rest of a lap: against the twin, and what it refuses."""

import pickle

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import corpora, tape_twin
from support.corpora import as_lists, numbered
from support.twin import key, permute
from torch.utils.data import ConcatDataset

import shardeck
from shardeck import Corpus, DistributedSampler, MixtureSampler, ScheduledBatchSampler, Sequences
from shardeck._base.draws import Draw

STAGE = st.fixed_dictionaries(
    {
        "added": st.lists(st.integers(0, 30), max_size=40),
        "seq_len": st.integers(1, 12),
        "seed": st.integers(-3, 3),
        "shuffle": st.sampled_from([True, True, "cuts", False]),
        "order": st.sampled_from(["shuffled", "in sequence", "mixture"]),
        "laps": st.floats(0, 2.5),
    }
)


def state_of(sampler, draws):
    batches = ScheduledBatchSampler(sampler, 1, 1, draws + 1)
    batches.seek(update=draws)
    return batches.state_dict()


def sampler_and_order(data, kind, lap):
    """The sampler, the order of one of its laps, and the lap that its dataset is then told."""
    count = len(data)
    if kind == "in sequence":
        return DistributedSampler(data, shuffle=False), range(count), 0
    if kind == "shuffled":
        sampler, k = DistributedSampler(data, seed=7), key(1, 7, lap)
    else:
        sampler, k = MixtureSampler([3, data], [0, 1], seed=7), key(3, 7, 1, lap)
    return sampler, [permute(count, k, at) for at in range(count)], lap


@pytest.mark.filterwarnings("ignore:shardeck.*just finished a lap")
@settings(max_examples=300)
@given(st.lists(STAGE, min_size=2, max_size=4), st.booleans(), st.booleans())
def test_it_is_the_twins(tmp_path_factory, stages, indexed, isolate):
    folder, lengths, paths = tmp_path_factory.mktemp("rest"), [], []
    state, pieces, old = None, [], 0
    for stage in stages:
        seq_len, options = stage["seq_len"], {name: stage[name] for name in ("seed", "shuffle")}
        added = stage["added"] if indexed else [length + 1 for length in stage["added"][:4]]
        documents = numbered(lengths := lengths + added)
        new = documents[len(documents) - len(added) :]
        for own in [new] if indexed else [[document] for document in new]:
            paths.append(
                (corpora.megatron if indexed else corpora.npy)(folder / f"{len(paths)}", own)
            )

        def places(
            lap, lengths=lengths[old:], pieces=pieces, old=old, seq_len=seq_len, options=options
        ):
            seed, shuffle = options["seed"] % 2**64, options["shuffle"]
            tape = (
                tape_twin.tape(lengths, seq_len, seed, lap, shuffle, indexed)
                if sum(lengths)
                else []
            )
            return pieces + [(old + document, at) for document, at in tape]

        assume(len(places(0)) > seq_len)
        data = Sequences(Corpus(paths), seq_len, isolate_documents=isolate, after=state, **options)
        data = pickle.loads(pickle.dumps(data))
        for lap in (0, 3):
            windows = tape_twin.windows(places(lap), seq_len)
            assert len(data) == len(windows)
            assert [data.spans(at, lap) for at in range(len(data))] == list(
                map(tape_twin.spans, windows)
            )
            items = [as_lists(data[Draw(at, lap)]) for at in range(len(data))]
            assert items == [tape_twin.item(documents, window, isolate) for window in windows]
            for document in range(0, len(documents), 3):
                found = [at for held in data._numpy.holding(document, lap) for at in held]
                assert found == [at for at, w in enumerate(windows) if document in dict(w)]
        lap, drawn = divmod(draws := int(stage["laps"] * len(data)), len(data))
        sampler, order, told = sampler_and_order(data, stage["order"], lap)
        state = state_of(sampler, draws)
        if draws:
            pieces, old = tape_twin.rest(places(told), seq_len, order[drawn:]), len(lengths)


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
    with pytest.warns(UserWarning, match=r"ended inside .*web\.npy"):
        rest = Sequences(
            Corpus(corpora.npy(tmp_path / "web", [range(30)])), 13, shuffle=False, after=state
        )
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
    twice = mixed(web=first, more=Sequences(first.corpus, 5, seed=1))
    for sampler in (twice, mixed(web=first, more=second), mixed(web=first, more=third)):
        with pytest.raises(
            ValueError, match="more than one place, as source 'web' and source 'more'"
        ):
            Sequences(Corpus(files), 5, after=state_of(sampler, 9))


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
    with pytest.raises(ValueError, match=r"the rest is shorter than one sequence.*has left 10 of"):
        Sequences(corpus, 10, after=state)
    with pytest.raises(ValueError, match=r"pass its \['loader'\]"):
        Sequences(corpus, 5, after={"loader": state})


def test_what_may_surprise_is_warned_of(files):
    old, grown = Corpus(files[:2]), Corpus(files)
    data = Sequences(old, 5)
    with pytest.warns(UserWarning, match="just finished a lap of source 'web'"):
        Sequences(grown, 5, after=state_of(mixed(web=data), len(data)))
    with pytest.warns(UserWarning, match="excluded 1 documents of source 'web'"):
        Sequences(grown, 5, after=state_of(mixed(web=Sequences(old, 5, exclude=[3])), 9))
    state = state_of(mixed(web=Sequences(old.split("9,1")[0], 5)), 9)
    with pytest.warns(UserWarning, match=r"ended inside .*1\.bin"):
        Sequences(grown.split("9,1")[0], 5, after=state)
    rest = Sequences(grown, 5, after=state_of(mixed(web=data), 9))
    next(iter(ScheduledBatchSampler(mixed(web=rest), 1, 1, len(rest))))
    with pytest.warns(UserWarning, match=f"From sample {len(rest)} .* reads that rest again"):
        next(iter(ScheduledBatchSampler(mixed(web=rest), 1, 1, len(rest) + 1)))
