"""A run loses no batch to an error that the loop catches."""

from contextlib import nullcontext

import pytest
from support.streams import flatten

from shardeck import DataLoader, DistributedSampler, Permutation, ScheduledBatchSampler


class Flaky:
    """Each of some samples fails for as long as its file exists."""

    def __init__(self, folder, error):
        self.folder, self.error = folder, error

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if (self.folder / str(index)).exists():
            raise self.error("unreadable")
        return index


def loader_over(folder, error=OSError, **options):
    batches = ScheduledBatchSampler(DistributedSampler(24, shuffle=False), 2, 8, 3)
    return DataLoader(Flaky(folder, error), batch_sampler=batches, collate_fn=list, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seed_samples": True},
        {"error": StopIteration, "seed_samples": True},
        {"num_workers": 2},
        {"num_workers": 1, "persistent_workers": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:shardeck. a batch of update")
def test_the_batch_is_tried_again(tmp_path, options):
    for index in (0, 7, 13):
        (tmp_path / str(index)).touch()
    loader, seen, failed_at = loader_over(tmp_path, **options), [], []
    batches = iter(loader)
    while len(seen) < 12:
        try:
            seen.append((next(batches), loader.ends_update))
        except (OSError, RuntimeError):
            failed_at.append(len(seen))
            assert loader.update == len(seen) // 4
            assert loader.state_dict()["position"] == len(seen) // 4 * 8
            if failed_at.count(len(seen)) == 2:
                min(tmp_path.iterdir(), key=lambda file: int(file.name)).unlink()
    assert failed_at == [0, 0, 3, 3, 6, 6]
    assert seen == [([at, at + 1], at % 8 == 6) for at in range(0, 24, 2)]
    assert loader.state_dict(consumed_batches=8)["position"] == 16
    assert next(batches, None) is None


def test_the_warning_names_the_update_to_skip(tmp_path):
    (tmp_path / "8").touch()
    loader = loader_over(tmp_path)
    batches = iter(loader)
    for _ in range(4):
        next(batches)
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    with pytest.warns(UserWarning, match=r"skip\(1\)"), pytest.raises(OSError, match="unreadable"):
        next(batches)
    loader.skip(loader.update)
    assert list(batches) == [[16, 17], [18, 19], [20, 21], [22, 23]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("then", ["next", "skip", "a new loop", "skip and a new loop"])
def test_a_run_of_epochs_tries_again_unless_told_to_skip(tmp_path, workers, then):
    order = list(Permutation(24))
    (bad := tmp_path / str(order[9])).touch()
    loader = DataLoader(Flaky(tmp_path, OSError), 8, True, collate_fn=list, num_workers=workers)
    batches = iter(loader)
    next(batches)
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    assert loader.state_dict()["position"] == 8
    loader.skip() if "skip" in then else bad.unlink()
    with (
        pytest.warns(UserWarning, match=r"call loader.skip\(\)")
        if then == "next"
        else nullcontext()
    ):
        rest = flatten(loader if "loop" in then else batches)
    assert rest == order[16 if "skip" in then else 8 :]


def test_a_bare_skip_needs_a_failed_batch_of_an_epoch(tmp_path):
    with pytest.raises(RuntimeError, match="but none has"):
        DataLoader(range(4)).skip()
    with pytest.raises(TypeError, match=r"skip\(loader.update\)"):
        loader_over(tmp_path).skip()
