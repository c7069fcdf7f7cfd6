"""Where the tensors in `gather`'s lists land, as far as that can be tested without a GPU."""

import pytest
import torch

from shardeck import DistributedSampler, gather
from shardeck._torch.collectives.columns import nearest


@pytest.mark.parametrize(
    ("sent_from", "own", "lands_on"),
    [
        ("cuda:1", ["cpu", "cuda:3"], "cuda:3"),
        ("cuda:1", ["cuda:0", "cuda:1"], "cuda:1"),
        ("cuda:1", ["cpu"], "cuda"),
        ("cuda:1", [], "cuda"),
        ("cpu", ["cuda:3"], "cpu"),
    ],
)
def test_the_receivers_device(sent_from, own, lands_on):
    assert nearest(torch.device(sent_from), list(map(torch.device, own))) == torch.device(lands_on)


def test_each_kind_of_tensor_arrives_as_it_was_sent():
    grid = torch.arange(6.0).reshape(2, 3)
    kinds = [grid.T, grid[0, 0], grid.bfloat16(), grid > 2, (grid * 1j).conj()]
    kinds += [grid.to("meta"), grid.to_sparse(), torch.nn.Parameter(grid)]
    sampler = DistributedSampler(len(kinds), shuffle=False)
    rows = gather([{"inside": (kinds[index],)} for index in sampler], sampler)
    for row, sent in zip(rows, kinds, strict=True):
        assert type(row["inside"][0]) is type(sent)
        torch.testing.assert_close(row["inside"][0], sent, rtol=0, atol=0)
