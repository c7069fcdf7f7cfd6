"""Tensors and arrays are fetched a batch at a time, with exactly torch's results."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, random_split

from shardeck import DataLoader

ROWS = torch.arange(66.0).reshape(11, 2, 3)
NUMBERS = np.arange(11)

DATASETS = {
    "tensor": ROWS,
    "scalars": torch.arange(11),
    "strided": ROWS.permute(0, 2, 1)[::2],
    "channels last": torch.rand(11, 3, 2, 2).to(memory_format=torch.channels_last),
    "bfloat16": ROWS.bfloat16(),
    "uint16": ROWS.to(torch.uint16),
    "with gradients": ROWS.clone().requires_grad_(),
    "array": ROWS.numpy(),
    "fortran": np.asfortranarray(ROWS.numpy()),
    **{f"{kind} scalars": NUMBERS.astype(kind) for kind in ("?", "i1", "i4", "f2", "f4", "c8")},
    "pairs": TensorDataset(ROWS, torch.arange(11)),
    "single": TensorDataset(ROWS),
    "split": random_split(TensorDataset(ROWS, ROWS), [7, 4], torch.Generator().manual_seed(0))[0],
    "subset of a subset": Subset(
        Subset(ROWS.numpy(), range(1, 11)), torch.tensor([9, -2, 0, 0, 4])
    ),
    "subset by array": Subset(ROWS, NUMBERS[::-1].astype("i4")),
    "subset by rows": Subset(ROWS, [[0, 1], [2, 3], [4, 5]]),
}


def leaves(batch):
    return batch if type(batch) is list else [batch]


@pytest.mark.parametrize("name", DATASETS)
def test_batches_equal_torchs_and_do_not_alias_the_data(name):
    data = DATASETS[name]
    expected = list(torch.utils.data.DataLoader(data, 4))
    for _ in range(2):
        for batch, stock in zip(DataLoader(data, 4), expected, strict=True):
            assert type(batch) is type(stock)
            for ours, theirs in zip(leaves(batch), leaves(stock), strict=True):
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
                assert (ours.requires_grad, ours.is_contiguous()) == (theirs.requires_grad, True)
                ours.detach().zero_()


def test_it_is_one_indexing_call_and_a_subclass_is_not(monkeypatch):
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return tuple(2 * part for part in super().__getitem__(index))

    calls, get = [], TensorDataset.__getitem__
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *args: calls.append(1) or get(*args))
    assert torch.equal(next(iter(DataLoader(TensorDataset(ROWS), 11)))[0], ROWS)
    assert len(calls) == 1  # the trial of the first item
    assert torch.equal(next(iter(DataLoader(Doubled(ROWS), 11)))[0], 2 * ROWS)
    assert len(calls) == 12


def test_workers_a_memory_map_and_a_collate_fn(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS.numpy())
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r+")
    assert torch.equal(torch.cat(list(DataLoader(mapped, 4, num_workers=2))), ROWS)
    assert list(DataLoader(ROWS, 4, collate_fn=len)) == [4, 4, 3]


def test_what_torch_cannot_collate_fails_as_it_does_there():
    with pytest.raises(TypeError, match="default_collate"):
        next(iter(DataLoader(np.array([["a"], ["b"]]), 2)))


NINE = {
    "array": np.arange(9),
    "tensor": torch.arange(9),
    "rows": ROWS[:9],
    "pairs": TensorDataset(ROWS[:9], torch.arange(9)),
    "subset by list": Subset(NUMBERS, list(range(9))),
    "subset by range": Subset(NUMBERS, range(9)),
    "subset by array": Subset(NUMBERS, np.arange(9)),
    "subset by tensor": Subset(NUMBERS, torch.arange(9)),
}


@pytest.mark.parametrize("name", NINE)
@pytest.mark.parametrize("holder", [list, np.array, torch.tensor])
def test_a_subsets_index_beyond_either_end_raises_torchs_error(name, holder):
    for index in (-10, -12, -18, -19, 9, 2**40):
        # The fast path tries the first item, so a fault there and a later one differ.
        for indices in ([index], [0, index]):
            data = Subset(NINE[name], holder(indices))
            with pytest.raises(IndexError) as stock:
                list(torch.utils.data.DataLoader(data, 2))
            with pytest.raises(IndexError) as ours:
                list(DataLoader(data, 2))
            assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("dtype", ["i1", "i8"])
def test_a_subsets_indices_at_either_end(dtype):
    (batch,) = DataLoader(Subset(np.arange(9), np.array([0, -9, 8, -1], dtype)), 4)
    assert batch.tolist() == [0, 0, 8, 8]
    (batch,) = DataLoader(Subset(np.arange(300), np.array([-128, 127], dtype)), 2)
    assert batch.tolist() == [172, 127]


def test_a_batch_is_taken_on_the_datas_own_device():
    batches = [(batch.device.type, len(batch)) for batch in DataLoader(ROWS.to("meta"), 8)]
    assert batches == [("meta", 8), ("meta", 3)]


def test_it_draws_what_torchs_loader_draws():
    def number_after(make):
        torch.manual_seed(0)
        list(make(ROWS, 4))
        return torch.rand(())

    assert number_after(DataLoader) == number_after(torch.utils.data.DataLoader)
