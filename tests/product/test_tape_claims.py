"""What docs/orders.md says that the tape does not mix."""

from itertools import pairwise

import numpy as np
import pytest
from support.corpora import megatron_index

from shardeck import Corpus, Sequences


def corpus_of(prefix, documents, seed):
    """Documents of 5 to 15 tokens."""
    lengths = np.random.default_rng(seed).integers(5, 16, documents)
    np.ones(lengths.sum(), "uint8").tofile(f"{prefix}.bin")
    return Corpus(megatron_index(prefix, lengths, "uint8"))


@pytest.mark.parametrize(
    ("per_sequence", "share"), [(1311, 0.017), (2621, 0.07), (5243, 0.27), (10_486, 0.61)]
)
def test_how_often_neighbours_on_disk_share_a_sequence(tmp_path, per_sequence, share):
    data = Sequences(corpus_of(tmp_path / "a", 200_000, 0), 10 * per_sequence)
    held = [{span[0] for span in data.spans(at)} for at in range(len(data))]
    met = sum(number + 1 in own for own in held for number in own)
    assert met / sum(map(len, held)) == pytest.approx(share, rel=0.15)


def test_corpora_with_equal_counts_share_an_order_unless_their_seeds_differ(tmp_path):
    def neighbours(name, lengths_seed, seed):
        data = Sequences(corpus_of(tmp_path / name, 5000, lengths_seed), 64, seed=seed)
        spans = (span for at in range(len(data)) for span in data.spans(at))
        return set(pairwise(dict.fromkeys(span[0] for span in spans)))

    first = neighbours("a", 1, seed=0)
    assert len(first & neighbours("b", 2, seed=0)) > 4950
    assert len(first & neighbours("c", 2, seed=1)) < 50
