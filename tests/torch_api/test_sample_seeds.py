"""`seed_samples`: a sample's randomness depends on its place in the run alone."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from support.streams import LENGTHS, SAMPLERS, SIZE, flatten

from shardeck import DataLoader, DistributedSampler, ScheduledBatchSampler, TokenBatchSampler


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return (index, *draws())


class AugmentedTogether(Augmented):
    def __getitems__(self, indices):
        noise = draws()
        return [(index, *noise) for index in indices]


class OwnGenerator(torch.utils.data.Dataset):
    """It keeps a generator, as a transform of albumentations 2 does."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.generator.random()


class Reseeded(OwnGenerator):
    def __getitem__(self, index):
        self.generator = np.random.default_rng(torch.randint(2**62, ()).item())
        return super().__getitem__(index)


def loader_of(size=4, kind="shuffle", replicas=1, rank=0, data=Augmented, **rest):
    sampler = SAMPLERS[kind](num_replicas=replicas, rank=rank)
    return DataLoader(
        data(), size, sampler=sampler, seed_samples=True, **{"collate_fn": list} | rest
    )


def real(loader):
    return flatten(batch[: loader.batch_num_real] for batch in loader)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_samples_are_the_same_for_any_job_and_differ_by_epoch_and_position(kind):
    loader = loader_of(kind=kind)
    first, second = real(loader), real(loader)
    for column in (1, 2, 3):
        assert len({sample[column] for sample in first + second}) == 2 * len(first)
    shares = [real(loader_of(5, kind, 3, rank, AugmentedTogether)) for rank in range(3)]
    assert sorted(flatten(shares)) == sorted(first)


def test_the_values_are_pinned():
    (index, *values), *_ = loader_of().peek()
    assert (index, values) == (20, [0.8117328882217407, 0.8470941835252396, 0.4503934479396837])


def test_a_datasets_own_generator_repeats_unless_it_is_seeded_from_torchs():
    def two_epochs(data, size, workers):
        loader = DataLoader(data, size, num_workers=workers, seed_samples=True)
        return torch.cat([*loader, *loader]).tolist()

    assert len(set(two_epochs(OwnGenerator(), 4, 2))) == 8
    cured = two_epochs(Reseeded(), 4, 2)
    assert len(set(cured)) == 32
    assert cured == two_epochs(Reseeded(), 3, 0)


@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 1},
        {"num_workers": 2, "persistent_workers": True},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_resume_with_other_workers_gives_the_same_samples(workers):
    loader, resumed = loader_of(), loader_of(7, **workers)
    loader.set_epoch(1)
    running = iter(loader)
    list(islice(running, 3))
    resumed.load_state_dict(loader.state_dict())
    assert real(resumed) == flatten(running)


def test_every_batching_gives_a_position_the_same_seed():
    loader = loader_of()
    epochs = real(loader), real(loader)
    for batches, expected in (
        (TokenBatchSampler(DistributedSampler(SIZE), LENGTHS, 60), epochs[0]),
        (ScheduledBatchSampler(DistributedSampler(SIZE), 5, 10, 9), flatten(epochs)[:90]),
    ):
        other = DataLoader(Augmented(), batch_sampler=batches, collate_fn=list, seed_samples=True)
        assert sorted(real(other)) == sorted(expected)


def mix_up(samples):
    return [samples[0], draws()]


def test_collation_is_seeded_from_the_batchs_first_position():
    fours, eights = (list(loader_of(size, collate_fn=mix_up)) for size in (4, 8))
    assert fours[::2] == eights
    assert len({noise for _, noise in fours} | {sample[1:] for sample, _ in fours}) == 2 * len(
        fours
    )


def test_the_loops_own_generators_are_left_alone():
    def loop_draws(loader):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return [(*draws(), np.random.randn(), random.gauss(0, 1)) for _ in loader]

    assert loop_draws(loader_of()) == loop_draws(DataLoader(range(SIZE), 4))


def mark_dataset(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.__class__ = type("Marked", (Augmented,), {"__getitem__": lambda self, index: worker})


def test_a_worker_sees_the_real_dataset():
    loader = loader_of(num_workers=2, worker_init_fn=mark_dataset)
    assert isinstance(loader.dataset, Augmented)
    assert list(islice(loader, 2)) == [[0] * 4, [1] * 4]


def test_it_must_be_a_flag():
    with pytest.raises(TypeError, match=r"seed_samples .* 7"):
        DataLoader(range(4), seed_samples=7)
