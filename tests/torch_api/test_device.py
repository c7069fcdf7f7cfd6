"""`device=`. A CPU shows the order and the state, "meta" what is moved, and a GPU the rest."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from itertools import islice

import pytest
import torch

from shardeck import DataLoader, DistributedSampler, ScheduledBatchSampler

GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
any_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Boxed:
    value: torch.Tensor


class Flaky:
    def __init__(self, error):
        self.error, self.asked = error, []

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.asked.append(index)
        if index == 4 and self.error and self.asked.count(4) == 1:
            raise self.error
        return index


def scheduled(**options):
    batches = ScheduledBatchSampler(DistributedSampler(23), 2, [(0, 4), (2, 6)], 7)
    return DataLoader(torch.arange(23), batch_sampler=batches, **options)


@any_device
@pytest.mark.parametrize("workers", [0, 2])
def test_all_that_a_loop_sees_describes_the_batch_that_it_holds(device, workers):
    def seen(loader):
        for batch in loader:
            yield batch.tolist(), loader.update, loader.ends_update, loader.state_dict()
            if loader.update == 1 and loader.ends_update:
                loader.skip(2)

    whole = list(seen(scheduled()))
    assert list(seen(scheduled(device=device, num_workers=workers))) == whole
    resumed = scheduled(device=device)
    resumed.load_state_dict(whole[6][3])
    assert resumed.peek().device.type == device
    assert list(seen(resumed)) == whole[7:]


@any_device
def test_epochs_and_loops_that_are_left(device):
    def read(**options):
        loader = DataLoader(torch.arange(21), 4, shuffle=True, **options)
        return [[batch.tolist() for batch in islice(loader, most)] for most in (2, 2, 9, 6, 3)]

    assert read(device=device) == read()
    assert read(device=device, num_workers=1, persistent_workers=True) == read()


@any_device
def test_it_is_one_batch_ahead_and_an_error_waits_for_its_turn(device):
    data = Flaky(OSError("bad sample"))
    loader = DataLoader(data, 2, device=device)
    batches = iter(loader)
    assert (next(batches).tolist(), data.asked) == ([0, 1], [0, 1, 2, 3])
    assert next(batches).tolist() == [2, 3]
    with pytest.raises(OSError, match="bad sample"):
        next(batches)
    assert loader.state_dict()["position"] == 4
    loader.skip()
    assert torch.cat(list(batches)).tolist() == list(range(6, 12))


@any_device
def test_an_interrupt_loses_no_batch(device):
    batches, found = iter(DataLoader(Flaky(KeyboardInterrupt()), 2, device=device)), []
    with pytest.raises(KeyboardInterrupt):
        found.extend(batches)
    assert torch.cat([*found, *batches]).tolist() == list(range(12))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=GPU)])
def test_every_tensor_is_moved_and_all_else_is_kept(device):
    one = torch.ones(1)
    kept = {
        "pair": Pair(one, "a"),
        "more": UserDict(rows=[(one, 3)]),
        "box": Boxed(one),
        "no": None,
    }
    (batch,) = DataLoader([0], collate_fn=lambda _: kept, device=device)
    tensors = batch["pair"].left, batch["more"]["rows"][0][0], batch["box"].value
    assert {tensor.device.type for tensor in tensors} == {device}
    assert (batch["pair"].right, type(batch["more"]), batch["no"]) == ("a", UserDict, None)
    assert all(each is one for each in (kept["more"]["rows"][0][0], kept["box"].value))


def test_the_name_is_free_only_in_a_subclass_that_was_given_no_device():
    class Own(DataLoader):
        def __init__(self):
            self.device = "mine"
            super().__init__([0])
            self.device += " again"

    assert (Own().device, Own().peek().device.type) == ("mine again", "cpu")
    given = type("Given", (DataLoader,), {})([0], device="cpu")
    for loader in (DataLoader([0]), DataLoader([0], device="cpu"), given):
        with pytest.raises(ValueError, match="setting device would have no effect"):
            loader.device = "meta"
        assert loader.peek().device.type == "cpu"


def test_bad_devices():
    with pytest.raises(ValueError, match=r"device must be one such as .* got 'gpu'"):
        DataLoader([0], device="gpu")
    with pytest.raises(ValueError, match="device is 'cuda:99', but this process sees"):
        DataLoader([0], device="cuda:99")


@GPU
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("busy_cycles", [0, 30_000_000])
def test_a_step_never_sees_half_a_copy_or_a_later_batch(workers, busy_cycles):
    rows = torch.arange(48.0)[:, None].expand(48, 1 << 21)
    extremes = []
    for batch in DataLoader(rows, 2, num_workers=workers, device="cuda"):
        torch.cuda._sleep(busy_cycles)  # The loop runs far ahead of the GPU.
        extremes.append(torch.stack(batch.aminmax(dim=1), 1))
    assert torch.cat(extremes).tolist() == [[row, row] for row in range(48)]


@GPU
def test_the_loop_never_waits_for_the_gpu():
    loader = DataLoader(torch.arange(64), 4, device="cuda")
    list(loader)
    torch.cuda._sleep(4_000_000_000)
    batches = list(loader)
    assert not torch.cuda.current_stream().query()
    assert torch.cat(batches).tolist() == list(range(64))


@GPU
def test_tensors_that_are_there_already():
    loader = DataLoader(torch.arange(8, device="cuda"), 4, device="cuda")
    assert torch.cat(list(loader)).tolist() == list(range(8))
