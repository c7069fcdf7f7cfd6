"""The tape, against its plain-Python twin and against what it promises."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import corpora, golden_tape, tape_twin
from support.corpora import as_lists, numbered
from support.processes import TESTS

import shardeck
from shardeck._corpus.cutting import Cutting
from shardeck._sources.draws import Draw

LENGTH = st.one_of(st.just(0), st.integers(0, 6), st.integers(0, 60))
LENGTHS = st.one_of(
    st.lists(LENGTH, min_size=1, max_size=5),
    st.lists(LENGTH, min_size=30, max_size=150),
    st.lists(st.sampled_from([0] * 20 + [3]), min_size=200, max_size=400),
).filter(lambda lengths: sum(lengths) > 1)
SEEDS, LAPS = st.integers(-(2**63), 2**64 - 1), st.integers(0, 2**64 - 1)


def corpus_of(folder, lengths, cuts=(), writers=(corpora.megatron, corpora.datatrove)):
    documents = numbered(lengths)
    files = pairwise([0, *sorted(cuts), len(lengths)])
    return shardeck.Corpus(
        [
            writers[at % len(writers)](folder / f"{at}", documents[start:stop])
            for at, (start, stop) in enumerate(files)
        ]
    )


def check_lap(corpus, seq_len, seed, lap, shuffle, indexed=True, isolate=True, exclude=()):
    documents = as_lists(corpus)
    data = shardeck.Sequences(
        corpus, seq_len, seed=seed, shuffle=shuffle, isolate_documents=isolate, exclude=exclude
    )
    places = tape_twin.tape(list(map(len, documents)), seq_len, seed, lap, shuffle, indexed)
    windows = tape_twin.windows(places, seq_len)
    assert len(data) == len(windows) == (corpus.num_tokens - 1) // seq_len
    spans = [data.spans(index, lap) for index in range(len(data))]
    assert spans == list(map(tape_twin.spans, windows))
    items = data.__getitems__([Draw(index, lap) for index in range(len(data))])
    expected = [tape_twin.item(documents, window, isolate, exclude) for window in windows]
    assert list(map(as_lists, items)) == expected

    tokens = [[(d, at) for d, start, stop in each for at in range(start, stop)] for each in spans]
    targets = [token for sequence in tokens for token in sequence[1:]]
    assert len(set(targets)) == len(targets) >= corpus.num_tokens - seq_len

    holding = [set() for _ in documents]
    for index, sequence in enumerate(spans):
        for document, _, _ in sequence:
            holding[document].add(index)
    tape = Cutting(corpus, seq_len, seed, shuffle)
    for document, indices in enumerate(holding):
        assert [i for run in tape.holding(document, lap) for i in run] == sorted(indices)


@settings(max_examples=120)
@given(LENGTHS, SEEDS, LAPS, st.sampled_from([True, True, False]), st.booleans(), st.data())
def test_every_lap_is_the_twins(tmp_path_factory, lengths, seed, lap, shuffle, isolate, data):
    cuts = data.draw(st.lists(st.integers(0, len(lengths)), max_size=12))
    corpus = corpus_of(tmp_path_factory.mktemp("tape"), lengths, cuts)
    seq_len = data.draw(st.integers(1, sum(lengths) - 1))
    exclude = data.draw(st.sets(st.integers(0, len(lengths) - 1), max_size=3))
    check_lap(corpus, seq_len, seed, lap, shuffle, isolate=isolate, exclude=exclude)


@settings(max_examples=40)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), SEEDS, LAPS, st.data())
def test_files_with_no_index_keep_their_order(tmp_path_factory, lengths, seed, lap, data):
    lengths = [*lengths, 2]
    folder, writers = tmp_path_factory.mktemp("flat"), (corpora.llmc, corpora.npy)
    corpus = corpus_of(folder, lengths, range(1, len(lengths)), writers)
    seq_len = data.draw(st.integers(1, sum(lengths) - 1))
    check_lap(corpus, seq_len, seed, lap, data.draw(st.booleans()), indexed=False)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_split_has_a_tape_of_its_own(tmp_path, indexed):
    writers = (corpora.megatron,) if indexed else (corpora.npy,)
    corpus = corpus_of(tmp_path, [at % 7 for at in range(300)], [50, 50, 170], writers)
    for part in corpus.split("1,5,2"):
        check_lap(part, 9, 1, 2, True, indexed)
        check_lap(part.split("1,1")[1], 9, 1, 2, True, indexed)


@pytest.mark.parametrize(
    ("lengths", "seq_len"),
    [
        pytest.param(list(range(200)), 150, id="sorted"),
        pytest.param([1] * 1500 + [9000] + [1] * 1500, 7, id="one giant"),
        pytest.param([0] * 3000 + [5, 5] + [0] * 3000, 3, id="nearly all empty"),
        pytest.param([1, 2] * 1000, 100, id="more strands"),
        pytest.param([1] * 5000, 1100, id="the most strands"),
    ],
)
def test_uneven_corpora(tmp_path, lengths, seq_len):
    corpus = corpus_of(tmp_path, lengths)
    for shuffle in (True, False):
        check_lap(corpus, seq_len, 3, 1, shuffle)


@pytest.mark.parametrize("shuffle", [True, "cuts"])
def test_long_strands_are_searched_alike_before_and_after_their_index_is_checked(tmp_path, shuffle):
    """The last file has as many documents as pieces, and yet some have none, and some two."""
    lengths = np.random.default_rng(0).integers(0, 9, 4500).tolist()
    documents, groups = numbered(lengths), np.arange(1501)
    groups[1100:1300:3] += 1
    files = [
        corpora.megatron(tmp_path / "0", documents[:1500]),
        corpora.datatrove(tmp_path / "1", documents[1500:3000]),
        corpora.megatron(tmp_path / "2", documents[3000:], groups=groups),
    ]

    def spans(mmap):
        whole = shardeck.Corpus(files, mmap=mmap)
        for corpus in (whole, whole.split("1,8,1")[1], whole.split("1,9", by="file")[1]):
            data = shardeck.Sequences(corpus, 6, shuffle=shuffle)
            yield [data.spans(index, 1) for index in range(len(data))]

    assert list(spans(True)) == list(spans(False))
    check_lap(shardeck.Corpus(files), 6, 3, 1, shuffle is True)


@pytest.mark.parametrize("seq_len", [128, 1024])
def test_two_laps_share_almost_no_neighbours_or_cuts(tmp_path, seq_len):
    lengths = np.random.default_rng(0).lognormal(2.5, 1, 20_000).astype(int) + 1
    data = shardeck.Sequences(corpus_of(tmp_path, lengths.tolist()), seq_len)
    neighbours, cuts = Counter(), Counter()
    for lap in range(2):
        spans = [data.spans(index, lap) for index in range(len(data))]
        cuts.update(sequence[0][:2] for sequence in spans)
        held = [[document for document, _, _ in sequence] for sequence in spans]
        neighbours.update(frozenset(pair) for each in held for pair in pairwise(each))
        beside_disk_neighbour = sum(
            len({d for d in each if d - 1 in each or d + 1 in each}) for each in map(set, held)
        )
        assert beside_disk_neighbour < 0.06 * len(lengths)
    # By chance alone, about 2 pairs and 1 cut in seq_len come twice.
    assert sum(count > 1 for count in neighbours.values()) <= 20
    assert sum(count > 1 for count in cuts.values()) <= 3 + 2 * len(data) / seq_len


def test_cuts_and_the_tail_move_even_in_one_document(tmp_path):
    data = shardeck.Sequences(corpus_of(tmp_path, [10_000]), 64)
    assert len({data.spans(0, lap)[0][1] % 64 for lap in range(50)}) > 25
    read = {
        at
        for lap in range(3)
        for index in range(len(data))
        for _, start, stop in data.spans(index, lap)
        for at in range(start, stop)
    }
    assert len(read) == 10_000


@pytest.mark.filterwarnings("ignore:shardeck. too_long")
@pytest.mark.parametrize("case", golden_tape.CASES, ids=lambda case: case["name"])
def test_golden_values(tmp_path, case):
    assert golden_tape.recomputed(case, tmp_path) == case


@pytest.mark.filterwarnings("ignore:shardeck. too_long")
def test_the_wheels_check_prints_the_golden_file(capsys):
    golden_tape.main()
    assert capsys.readouterr().out == (TESTS / "fixtures/golden_tape.json").read_text()


def test_the_golden_nested_folders_are_read_as_listed(tmp_path):
    case = next(case for case in golden_tape.CASES if "files" in case)
    corpus = golden_tape.corpus_of(case, tmp_path)
    assert np.concatenate(list(corpus)).tolist() == list(range(corpus.num_tokens))
    # The case is of use only if a sort of Windows's own paths would fail it.
    assert sorted(case["files"], key=lambda name: name.replace("/", "\\")) != case["files"]
