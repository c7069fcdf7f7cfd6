"""`Corpus.sample`, beside its specification in docs/orders.md."""

import numpy as np
import pytest
from support import corpora

import shardeck


def twin(lengths, tokens, seed):
    run = max(len(lengths) * tokens // sum(lengths) // 4096, 1)
    order = shardeck.Permutation(-(-len(lengths) // run), seed)
    chosen, misfits = [], 0
    for document in (d for at in order for d in range(at * run, min((at + 1) * run, len(lengths)))):
        if lengths[document] <= tokens:
            chosen.append(document)
            tokens -= lengths[document]
        elif (misfits := misfits + 1) == 256:
            break
    return sorted(chosen)


def corpus_of(folder, lengths):
    corpora.sparse(folder / "web", lengths)
    with open(folder / "web.bin", "r+b") as file:
        file.write(bytes(range(1, 100)))
    return shardeck.Corpus(folder / "web")


def rows_of(sample):
    return [sample.origin(document)[1] for document in range(len(sample))]


@pytest.mark.parametrize("documents", [30, 3000, 30_001])
@pytest.mark.parametrize("share", [0.03, 0.6, 1])
def test_it_is_as_specified_and_has_nearly_that_many_tokens(tmp_path, documents, share):
    lengths = np.random.default_rng(0).lognormal(5, 1.5, documents).astype(int).tolist()
    corpus, tokens = corpus_of(tmp_path, lengths), int(sum(lengths) * share)
    for seed in (0, -3):
        sample = corpus.sample(tokens, seed)
        assert rows_of(sample) == twin(lengths, tokens, seed)
        shortest_left = np.delete(lengths, rows_of(sample)).min(initial=tokens)
        assert 0 <= tokens - sample.num_tokens < max(shortest_left, tokens / 1000)


def test_a_sample_of_more_documents_than_are_taken_at_once(tmp_path):
    lengths = (np.arange(400_000) % 7 + 1).tolist()
    sample = corpus_of(tmp_path, lengths).sample(1_200_001, 1)
    assert sample.lengths().tolist() == [lengths[row] for row in twin(lengths, 1_200_001, 1)]


def test_a_huge_document_that_does_not_fit_leaves_no_gap(tmp_path):
    corpus = corpus_of(tmp_path, [10] * 5000 + [10**6] * 50)
    assert corpus.sample(40_000).num_tokens == 40_000


def test_its_values_are_pinned(tmp_path):
    corpus = corpus_of(tmp_path, np.arange(50) % 9 + 1)
    assert rows_of(corpus.sample(30)) == [4, 9, 13, 14, 31, 37, 45, 49]
    assert rows_of(corpus.split("1,1")[1].sample(20, seed=1)) == [27, 28, 32, 37, 41, 45, 46]


def test_the_values_of_a_sample_in_runs_are_pinned(tmp_path):
    rows = rows_of(corpus_of(tmp_path, np.arange(50_000) % 9 + 1).sample(70_000, 2))
    assert (len(rows), sum(rows), rows[:7]) == (14190, 353954296, [9, 10, 11, 12, 13, 14, 18])


def test_with_no_index_it_is_a_stretch_of_each_file(tmp_path):
    files = [corpora.npy(tmp_path / f"{at}", [np.arange(1000) + 1000 * at]) for at in range(2)]
    stretches = [list(shardeck.Corpus(files).sample(200, seed)) for seed in (0, 1)]
    assert [[(each[0], len(each)) for each in own] for own in stretches] == [
        [(678, 100), (1678, 100)],
        [(565, 100), (1565, 100)],
    ]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [(0, "between 1 and 500"), (501, "got 501"), (0.5, "integer"), (99, "longer than that")],
)
def test_a_bad_number_of_tokens_is_named(tmp_path, tokens, message):
    with pytest.raises((ValueError, TypeError), match=message):
        corpus_of(tmp_path, [100] * 5).sample(tokens)
