"""Both packings, against their plain-Python twins and against what they promise."""

import pickle
import warnings
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import corpora, packing_twin
from support.corpora import as_lists, numbered

from shardeck import Corpus, Sequences
from shardeck._sources import source_of
from shardeck._sources.draws import Draw

LENGTH = st.one_of(st.just(0), st.integers(0, 6), st.integers(0, 60))
LENGTHS = st.one_of(
    st.lists(LENGTH, min_size=1, max_size=5),
    st.lists(LENGTH, min_size=30, max_size=150),
    st.lists(st.sampled_from([0] * 20 + [3]), min_size=200, max_size=400),
).filter(sum)
WAYS = [("best_fit", None), ("whole", "split"), ("whole", "truncate"), ("whole", "drop")]
STYLES = ["plain", "transformers", "megatron"]
either = pytest.mark.parametrize("packing", ["best_fit", "whole"])


def in_files(folder, documents, masks=None, cuts=()):
    paths = []
    for at, (start, stop) in enumerate(pairwise([0, *sorted(cuts), len(documents)])):
        write = (corpora.megatron, corpora.datatrove)[at % 2]
        paths.append(write(folder / f"{at}", documents[start:stop]))
        if masks is not None:
            mask = corpora.joined(masks[start:stop], "uint8")
            mask.tofile(folder / f"{at}.{('bin', 'ds')[at % 2]}.loss")
    return Corpus(paths)


def of_lengths(folder, lengths):
    return Corpus(corpora.sparse(folder / "sparse", lengths))


def lap_of(data, lap=0):
    return [data.spans(index, lap) for index in range(len(data))]


def twin_rows(lengths, seq_len, packing, too_long, **lap):
    if packing == "best_fit":
        return packing_twin.best_fit(lengths, seq_len, **lap)
    return packing_twin.whole(lengths, seq_len, **lap, too_long=too_long)


def check_holding(data, rows, lap):
    holding = [set() for _ in range(len(data.corpus))]
    for index, row in enumerate(rows):
        for document, _, _ in row:
            holding[document].add(index)
    for document, indices in enumerate(holding):
        assert [i for run in source_of(data).holding(document, lap) for i in run] == sorted(indices)


@pytest.mark.filterwarnings("ignore:shardeck. too_long")
@settings(max_examples=250)
@given(
    LENGTHS, st.sampled_from(WAYS[:1] * 2 + WAYS), st.integers(1, 9) | st.integers(1, 90), st.data()
)
def test_every_lap_is_the_twins(tmp_path_factory, lengths, way, seq_len, data):
    documents, (packing, too_long) = numbered(lengths), way
    masks = data.draw(st.sampled_from([None, [[t * t % 5 % 2 for t in d] for d in documents]]))
    cuts = data.draw(st.lists(st.integers(0, len(lengths)), max_size=12))
    excluded = data.draw(st.sets(st.integers(0, len(lengths) - 1), max_size=3))
    # Masks that leave no target are refused.
    kept = (mask for at, mask in enumerate(masks or ()) if at not in excluded)
    kept = (mask for mask in kept if len(mask) <= seq_len or too_long != "drop")
    masks = masks if any(any(mask[1:seq_len]) for mask in kept) else None
    corpus = in_files(tmp_path_factory.mktemp("packed"), documents, masks, cuts)
    lap, style = data.draw(st.integers(0, 2**64 - 1)), data.draw(st.sampled_from(STYLES))
    order = {
        "seed": data.draw(st.integers(-(2**63), 2**64 - 1)),
        "shuffle": data.draw(st.sampled_from([True, True, "cuts", False])),
    }
    marks = {
        "exclude": excluded,
        "pad_token": data.draw(st.sampled_from([0, 99_999])),
    }
    isolate = data.draw(st.sampled_from([True, True, "positions", False]))
    options = {"packing": packing, "too_long": too_long, "style": style, **order, **marks}
    rows = twin_rows(lengths, seq_len, packing, too_long, lap=lap, **order)
    if not rows:
        with pytest.raises(ValueError, match='too_long="drop" leaves no tokens'):
            Sequences(corpus, seq_len, **options)
        return
    packed = Sequences(corpus, seq_len, isolate_documents=isolate, **options)
    assert lap_of(packed, lap) == rows
    items = packed.__getitems__([Draw(index, lap) for index in range(len(packed))])
    for item, row in zip(items, rows, strict=True):
        expected = packing_twin.item(documents, row, seq_len, isolate=isolate, masks=masks, **marks)
        assert as_lists(item) == packing_twin.styled(expected, style)
    check_holding(packed, rows, lap)

    # The promises, which the twin could break too.
    assert all(0 < sum(map(packing_twin.size, row)) <= seq_len for row in rows)
    kept = {"truncate": lambda d: d[:seq_len], "drop": lambda d: d * (len(d) <= seq_len)}
    wanted = [t for document in documents for t in kept.get(too_long, list)(document)]
    assert sorted(t for row in rows for d, a, b in row for t in documents[d][a:b]) == wanted
    if packing == "whole":
        assert all(b - a == lengths[d] or lengths[d] > seq_len for row in rows for d, a, b in row)


@pytest.mark.parametrize(
    ("seq_len", "mu", "sigma", "count"),
    [
        (256, 3, 1, 1500),
        (100, 3.8, 0.4, 900),
        (64, 5, 0.7, 300),
        (300, 0.5, 1, 3000),
        (5000, 4, 1, 900),
    ],
)
@either
def test_so_is_a_lap_of_many_windows(tmp_path, packing, seq_len, mu, sigma, count):
    lengths = np.random.default_rng(0).lognormal(mu, sigma, count).astype(int).tolist()
    corpus = of_lengths(tmp_path, lengths).split("1,9")[1]
    data = Sequences(corpus, seq_len, seed=3, packing=packing, too_long="split")
    rows = twin_rows(lengths[count // 10 :], seq_len, packing, "split", seed=3, lap=2)
    assert lap_of(data, 2) == rows
    check_holding(data, rows, 2)


@pytest.mark.parametrize(
    ("packing", "most_cut", "most_padding"), [("best_fit", 0.005, 0.006), ("whole", 0, 0.003)]
)
def test_web_documents_are_seldom_cut_or_padded(tmp_path, packing, most_cut, most_padding):
    lengths = np.random.default_rng(1).lognormal(6, 1, 40_000).astype(int) + 1
    data = Sequences(of_lengths(tmp_path, lengths), 4096, packing=packing, too_long="split")
    pieces = Counter(document for row in lap_of(data) for document, _, _ in row)
    assert len(pieces) == len(lengths)
    assert np.mean([pieces[d] > 1 for d in np.flatnonzero(lengths <= 4096)]) <= most_cut
    assert 0 <= 1 - lengths.sum() / (len(data) * 4096) <= most_padding


@either
def test_laps_and_seeds_differ_in_who_shares_a_row(tmp_path, packing):
    corpus = of_lengths(tmp_path, np.random.default_rng(0).integers(20, 100, 5000))

    def pairs(lap, **options):
        rows = lap_of(Sequences(corpus, 256, packing=packing, **options), lap)
        return {(a[0], b[0]) for row in rows for a in row for b in row if a[0] < b[0]}

    first = pairs(0)
    for other in (pairs(1), pairs(0, seed=1)):
        assert len(first & other) < 0.2 * len(first)
    assert pairs(0, shuffle=False) == pairs(1, shuffle=False, seed=1)


def test_unshuffled_whole_rows_do_not_come_longest_first(tmp_path):
    corpus = of_lengths(tmp_path, np.random.default_rng(0).integers(1, 256, 4000))
    rows = lap_of(Sequences(corpus, 256, packing="whole", shuffle=False))
    longest = [packing_twin.size(row[0]) for row in rows]
    assert abs(np.mean(longest[:200]) - np.mean(longest)) < 10


@either
def test_a_row_as_a_user_sees_it(tmp_path, packing):
    corpus = Corpus.write(tmp_path / "a", [[1, 2], [], [3, 4, 5]], "uint8")
    (item,) = Sequences(corpus, 8, shuffle=False, packing=packing, pad_token=9, varlen=True)
    assert as_lists(item) == {
        "input_ids": [3, 4, 5, 1, 2, 9, 9, 9],
        "targets": [4, 5, -100, 2, -100, -100, -100, -100],
        "position_ids": [0, 1, 2, 0, 1, 0, 1, 2],
        "cu_seqlens": [0, 3, 5, 8],
        "max_seqlen": 3,
    }


@either
@pytest.mark.parametrize("marker", ["eos", "bos"])
def test_a_marker_inside_a_chat_does_not_divide_it(tmp_path, marker, packing):
    corpus = Corpus(corpora.megatron(tmp_path / "a", [[1, 9, 2, 3]]), **{marker: 9})
    (item,) = Sequences(corpus, 7, packing=packing, pad_token=9, shuffle=False)
    assert item["targets"].tolist() == [9, 2, 3] + [-100] * 4
    assert item["position_ids"].tolist() == [0, 1, 2, 3, 0, 1, 2]


def test_a_marker_divides_an_arrays_row_but_not_the_padding(tmp_path):
    np.save(tmp_path / "rows.npy", [[1, 9, 2, 3]])
    (item,) = Sequences(Corpus(tmp_path, eos=9), 7, packing="whole", pad_token=9)
    assert item["targets"].tolist() == [9, -100, 3] + [-100] * 4
    assert item["position_ids"].tolist() == [0, 1, 0, 1, 0, 1, 2]


def test_a_packed_document_learns_to_stop_with_the_next_ones_bos(tmp_path):
    corpus = Corpus(corpora.megatron(tmp_path / "a", [[9, 1, 2], [9, 3]]), bos=9)
    (item,) = Sequences(corpus, 7, packing="whole", pad_token=9)
    assert item["targets"].tolist() == [1, 2, 9, 3] + [-100] * 3


@pytest.mark.parametrize("too_long", ["truncate", "drop"])
def test_a_length_that_loses_every_answer_is_refused(tmp_path, too_long):
    masks = [[0] * 6 + [1] * 2] * 3 + [[0, 0]]
    corpus = in_files(tmp_path, numbered([8, 8, 8, 2]), masks)
    with pytest.raises(ValueError, match=r"leaves no target.*a greater seq_len"):
        Sequences(corpus, 5, packing="whole", too_long=too_long)
    split = Sequences(corpus, 5, packing="whole", too_long="split")
    assert sum((item["targets"] != -100).sum() for item in split) == 6
    corpus = in_files(tmp_path, numbered([8, 8, 8, 2]), [*masks[:3], [0, 1]])
    with pytest.warns(UserWarning, match="are never read"):
        kept = Sequences(corpus, 5, packing="whole", too_long=too_long)
    assert sum((item["targets"] != -100).sum() for item in kept) == 1


def test_markers_at_the_ends_of_documents_are_no_cause_to_warn(tmp_path):
    corpus = Corpus(corpora.megatron(tmp_path / "a", [[8, 1, 9], [], [8, 9]]), bos=8, eos=9)
    (item,) = Sequences(corpus, 5, packing="whole")
    assert item["targets"].tolist() == [1, 9, -100, 9, -100]


class TestTooLong:
    @pytest.fixture
    def corpus(self, tmp_path):
        return in_files(tmp_path, numbered([4, 2, 1, 7, 5]), cuts=[2])

    def test_it_is_refused_by_name(self, corpus):
        named = r"document 3, in .*1\.ds\.index, has 7 tokens.* 2 of 5 documents .* seq_len=4"
        with pytest.raises(ValueError, match=named):
            Sequences(corpus, 4, packing="whole")
        assert len(Sequences(corpus, 7, packing="whole")) == 3

    @pytest.mark.parametrize(("too_long", "lost"), [("truncate", 4), ("drop", 12)])
    def test_what_is_lost_is_counted_once(self, corpus, too_long, lost):
        counted = f"{too_long}s 2 of 5 documents .* so {lost} of 19 tokens .* document 3, in"
        with pytest.warns(UserWarning, match=counted):
            data = Sequences(corpus, 4, packing="whole", too_long=too_long)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert lap_of(pickle.loads(pickle.dumps(data)), 1) == lap_of(data, 1)
            Sequences(corpus, 4, packing="whole", too_long="split")
            Sequences(corpus, 7, packing="whole", too_long=too_long)


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"packing": "bfd"}, ValueError, "packing must be None, .* got 'bfd'"),
        ({"packing": True}, ValueError, "packing must be None, .* got True"),
        ({"packing": ["whole"]}, ValueError, "packing must be"),
        ({"too_long": "drop"}, ValueError, "too_long='drop' would have no effect without packing"),
        ({"packing": "whole", "too_long": "cut"}, ValueError, "too_long must be one of .* 'cut'"),
        ({"packing": "best_fit", "too_long": "raise"}, ValueError, 'Only packing="whole"'),
        ({"packing": "whole", "pad_token": None}, TypeError, "pad_token must be an integer"),
        ({"packing": "whole", "pad_token": -100}, ValueError, "pad_token .* got -100"),
        ({"packing": "whole", "seq_len": 2**24}, ValueError, "seq_len.* 16777215, got 16777216"),
    ],
)
def test_bad_options_are_named(tmp_path, options, error, named):
    with pytest.raises(error, match=named):
        Sequences(of_lengths(tmp_path, [3, 4, 5]), **{"seq_len": 8} | options)


@either
def test_what_cannot_be_packed_is_refused(tmp_path, packing):
    with pytest.raises(ValueError, match=r"needs a document index, and there is none in .*a\.npy"):
        Sequences(Corpus(corpora.npy(tmp_path / "a", [[1, 2, 3]]), eos=2), 2, packing=packing)
    for documents in ([], [[], []]):
        with pytest.raises(ValueError, match="no tokens to pack"):
            Sequences(Corpus.write(tmp_path / "b", documents, "uint8"), 2, packing=packing)


@either
def test_the_longest_row(tmp_path, packing):
    longest = 2**24 - 1
    corpus = of_lengths(tmp_path, [longest, longest - 1, 5, 1])
    rows = lap_of(Sequences(corpus, longest, shuffle=False, packing=packing))
    assert sorted([span[0] for span in row] for row in rows) == [[0], [1, 3], [2]]


def test_whole_packing_refuses_what_is_past_its_limits(tmp_path):
    with open(tmp_path / "a.ds", "wb") as file:
        file.truncate(2 * (2**32 + 1))
    np.array([1, 2**32 + 1], "<u8").tofile(tmp_path / "a.ds.index")
    with pytest.raises(ValueError, match=r"document 1, in .* has 4,294,967,296 tokens, but"):
        Sequences(Corpus(tmp_path / "a.ds"), 8, packing="whole", too_long="drop")
    np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", "uint8", (2**32, 2))
    with pytest.raises(ValueError, match="at most 4,294,967,295 documents"):
        Sequences(rows := Corpus(tmp_path / "rows.npy"), 8, packing="whole")
    assert sum(map(packing_twin.size, Sequences(rows, 8, packing="best_fit").spans(-1))) <= 8


def test_the_pass_names_an_index_that_goes_backwards(tmp_path):
    path = corpora.datatrove(tmp_path / "a", numbered([2] * 140_000))
    np.memmap(f"{path}.index", "<u8")[135_000] = 7
    with pytest.raises(
        ValueError, match=r"a\.ds\.index is damaged: .* backwards at document 135000"
    ):
        Sequences(Corpus(path), 8, packing="whole")


@pytest.mark.filterwarnings("ignore:shardeck. too_long")
@pytest.mark.parametrize("too_long", ["split", "truncate", "drop"])
def test_a_pickle_needs_no_second_pass(tmp_path, too_long):
    data = Sequences(
        in_files(tmp_path, numbered([3, 9, 4, 1])), 4, packing="whole", too_long=too_long
    )
    expected, pickled = list(map(as_lists, data)), pickle.dumps(data)
    away = (tmp_path / "0.idx").rename(tmp_path / "away")
    copy = pickle.loads(pickled)
    assert len(copy) == len(expected)
    away.rename(tmp_path / "0.idx")
    assert list(map(as_lists, copy)) == expected
