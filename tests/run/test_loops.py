"""Loops as people write them, with no `set_epoch`: each sample comes once, and a look is free."""

from itertools import count, islice

import pytest
import torch.utils.data
from support.streams import LENGTHS, SIZE, flatten
from torchdata.stateful_dataloader import StatefulDataLoader

from shardeck import (
    DataLoader,
    DistributedBatchSampler,
    DistributedSampler,
    Permutation,
    ScheduledBatchSampler,
    TokenBatchSampler,
)

EPOCHS = [list(Permutation(40, 0, epoch)) for epoch in range(3)]
RUN = flatten(EPOCHS)


def stock(make=torch.utils.data.DataLoader, **options):
    return make(range(40), 4, sampler=DistributedSampler(40), collate_fn=list, **options)


def over_batches(**options):
    batches = DistributedBatchSampler(DistributedSampler(40), 4)
    return torch.utils.data.DataLoader(range(40), batch_sampler=batches, collate_fn=list, **options)


def scheduled(shuffle=True, **options):
    batches = ScheduledBatchSampler(DistributedSampler(40, shuffle=shuffle), 4, 8, 15)
    return DataLoader(range(40), batch_sampler=batches, collate_fn=list, **options)


def ours(**options):
    return DataLoader(range(40), 4, shuffle=True, collate_fn=list, **options)


def sampler_of(loader):
    return loader.sampler if hasattr(loader.sampler, "seed") else loader.batch_sampler


QUICK = {"ours": ours, "torch's": stock, "torch's over batches": over_batches}
WITH_WORKERS = {
    "ours with workers": lambda: ours(num_workers=1, persistent_workers=True),
    "torch's with workers": lambda: stock(num_workers=2),
    "torch's with lasting workers": lambda: over_batches(num_workers=2, persistent_workers=True),
    "torchdata's with workers": lambda: stock(StatefulDataLoader, num_workers=2),
}
LOADERS = [
    *(pytest.param(make, id=name) for name, make in QUICK.items()),
    *(pytest.param(make, id=name, marks=pytest.mark.slow) for name, make in WITH_WORKERS.items()),
]
each_loader = pytest.mark.parametrize("make", LOADERS)


@each_loader
def test_a_loop_that_was_left_goes_on(make):
    loader = make()
    first = flatten(islice(loader, 3))
    second = flatten(islice(loader, 5))  # by when workers have prefetched the epoch's end
    assert [first, second, flatten(loader)] == [RUN[:12], RUN[12:32], RUN[32:40]]
    assert flatten(flatten(islice(loader, 10) for _ in range(2))) == RUN[40:]


@each_loader
def test_looks_move_nothing(make):
    loader = make()
    assert next(iter(loader)) == RUN[:4]
    assert next(iter(loader)) == RUN[:4]
    assert flatten(islice(loader, 9)) == RUN[:36]
    assert next(iter(loader)) == RUN[36:40]
    for rest in (RUN[36:40], EPOCHS[1]):
        assert flatten(loader) == rest
    assert next(iter(loader)) == RUN[80:84]
    assert flatten(loader) == EPOCHS[2]


@pytest.mark.parametrize("make", [*QUICK.values(), scheduled])
def test_a_look_in_every_step_gives_every_batch(make):
    loader = make()
    assert flatten(next(iter(loader)) for _ in range(25)) == RUN[:100]
    saved = sampler_of(loader) if type(loader) is not DataLoader else loader
    assert saved.state_dict()["position"] == (96 if make is scheduled else 20)


def test_a_look_in_every_step_of_a_run_of_one_batch():
    loader = DataLoader(range(40), 40, shuffle=True, collate_fn=list)
    assert [next(iter(loader)) for _ in range(3)] == EPOCHS


def test_another_lines_look_does_not_set_back_a_loop_of_looks():
    loader, trained = ours(), []
    for step in range(8):
        trained += next(iter(loader))
        if step == 4:
            next(iter(loader))
    assert trained == RUN[:32]


def test_validation_is_whole_after_any_number_of_looks():
    loader = ours()
    for epoch in range(2):
        for _ in range(3):
            next(iter(loader))
        assert flatten(loader) == EPOCHS[epoch]


@pytest.mark.parametrize("make", [ours, stock, scheduled])
def test_a_look_inside_the_loop_moves_nothing(make):
    loader, trained = make(), []
    for batch in islice(loader, 6):
        trained += batch
        next(iter(loader))
    assert trained + flatten(islice(loader, 4)) == EPOCHS[0]


def test_an_evaluation_inside_the_loop_reads_the_whole_epoch():
    loader, trained = ours(), []
    for step, batch in enumerate(loader):
        trained += batch
        if step in (3, 6):
            assert flatten(loader) == EPOCHS[0]
    assert [trained, flatten(loader)] == EPOCHS[:2]


@pytest.mark.parametrize("make", [*QUICK.values(), *list(WITH_WORKERS.values())[:2]])
@pytest.mark.parametrize("batches", [3, None])
def test_an_evaluation_on_the_training_data_moves_nothing(make, batches):
    loader = make()
    saved = loader if type(loader) is DataLoader else sampler_of(loader)
    for epoch in range(2):
        assert flatten(loader) == EPOCHS[epoch]
        with torch.no_grad():
            assert flatten(islice(loader, batches)) == EPOCHS[epoch + 1][: batches and 4 * batches]
        resumed = DistributedSampler(40)
        resumed.load_state_dict(saved.state_dict())
        assert list(resumed) == EPOCHS[epoch + 1]


@pytest.mark.parametrize("make", [ours, stock, scheduled, WITH_WORKERS["torch's with workers"]])
@pytest.mark.parametrize("batches", [3, None])
def test_an_evaluation_at_any_step_moves_nothing(make, batches):
    loader, trained = make(), []
    for _ in range(3):
        for step, batch in enumerate(loader):
            trained += batch
            if step % 10 in (3, 8, 9):
                with torch.no_grad():
                    flatten(islice(loader, batches))
    assert trained == RUN


def test_a_pause_to_evaluate_on_the_training_data():
    for loader in (ours(), stock(), scheduled()):
        trained = []
        for _ in range(2):
            trained += flatten(islice(loader, 4))
            with torch.no_grad():
                flatten(islice(loader, 4))
        saved = loader if type(loader) is DataLoader else sampler_of(loader)
        assert (trained, saved.state_dict()["position"]) == (RUN[:32], 32)


def test_a_second_loader_may_evaluate_on_the_same_sampler():
    sampler = DistributedSampler(40)
    train, check = (DataLoader(range(40), 4, sampler=sampler, collate_fn=list) for _ in range(2))
    for epoch in EPOCHS:
        assert flatten(train) == epoch
        with torch.no_grad():
            assert sorted(flatten(check)) == list(range(40))


@torch.no_grad()
def test_shuffled_validation_is_whole_after_a_quick_one():
    for loader in (ours(), stock()):
        for epoch in EPOCHS:
            assert flatten(islice(loader, 2)) == epoch[:8]
            assert flatten(loader) == epoch


@pytest.mark.parametrize("make", [ours, stock, scheduled])
def test_a_run_that_fetches_without_gradients_goes_on(make):
    loader = make()
    taken = flatten(islice(loader, 2))
    with torch.no_grad():
        for _ in range(4):
            taken += flatten(islice(loader, 2))
    saved = loader if type(loader) is DataLoader else sampler_of(loader)
    assert (taken, saved.state_dict()["position"]) == (RUN[:40], 40)


@pytest.mark.parametrize("make", [ours, stock])
def test_training_and_evaluation_may_share_an_endless_iterator(make):
    loader, taken = make(), []
    endless = (batch for _ in count() for batch in loader)
    for _ in range(10):
        taken += flatten(islice(endless, 2))
        with torch.no_grad():
            taken += next(endless)
    assert taken == RUN


@pytest.mark.slow
def test_a_look_moves_nothing_once_workers_have_prefetched_the_epochs_end():
    loader, trained = stock(num_workers=2), []
    for _ in range(2):
        for step, batch in enumerate(loader):
            trained += batch
            if step == 7:
                next(iter(loader))
            if step == 8:
                assert loader.sampler.state_dict()["position"] == 36
    assert trained == RUN[:80]


@pytest.mark.slow
def test_a_look_in_every_step_under_lasting_workers():
    loader = stock(num_workers=1, persistent_workers=True)
    assert flatten(next(iter(loader)) for _ in range(12)) == RUN[:48]


def test_a_line_goes_on_though_its_earlier_iterators_are_kept():
    loader, kept, trained = ours(), [], []
    for _ in range(3):
        kept.append(iter(loader))
        trained += flatten(islice(kept[-1], 3))
    assert trained == RUN[:36]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_scheduled_run_pauses_to_evaluate(shuffle, workers):
    loader, trained = scheduled(shuffle, num_workers=workers), []
    for steps in (10, 7, 13, 5):
        loader.set_epoch(0)  # as a wrapper might
        trained += [(loader.update, loader.ends_update, batch) for batch in islice(loader, steps)]
    order = RUN if shuffle else list(range(40)) * 3
    assert trained == [(at // 2, at % 2 == 1, order[4 * at : 4 * at + 4]) for at in range(30)]
    loader.seek(update=0)
    assert flatten(loader) == order


def test_token_batches_go_on():
    whole, paused = (TokenBatchSampler(DistributedSampler(SIZE), LENGTHS, 45) for _ in range(2))
    assert [*islice(paused, 3), *islice(paused, 2), *paused] == list(whole)


def test_an_unshuffled_loader_starts_over():
    sampler = DistributedSampler(40, shuffle=False)
    theirs = torch.utils.data.DataLoader(range(40), 4, sampler=sampler, collate_fn=list)
    for loader in (DataLoader(range(40), 4, collate_fn=list), theirs):
        assert [flatten(islice(loader, 2)) for _ in range(3)] == [list(range(8))] * 3
        assert [next(iter(loader)) for _ in range(3)] == [list(range(4))] * 3


@pytest.mark.parametrize("make", QUICK.values())
def test_set_epoch_still_wins(make):
    loader = make()
    for epoch in (1, 1, 0):
        sampler_of(loader).set_epoch(epoch)
        assert flatten(islice(loader, 3)) == EPOCHS[epoch][:12]


def test_a_last_batch_that_torch_drops_makes_no_empty_pass():
    sampler = DistributedSampler(40)
    loader = torch.utils.data.DataLoader(range(40), 6, sampler=sampler, drop_last=True)
    passes = [torch.cat(list(islice(loader, len(loader)))).tolist() for _ in range(2)]
    assert passes == [epoch[:36] for epoch in EPOCHS[:2]]


def test_a_bare_sampler_may_be_looked_into_and_read_in_stretches():
    sampler = DistributedSampler(40)
    assert list(islice(sampler, 7)) == RUN[:7]
    assert list(sampler) == EPOCHS[0]
    assert flatten(list(islice(sampler, 10)) for _ in range(6)) == RUN[40:100]


@pytest.mark.slow
@pytest.mark.parametrize("make", [stock, over_batches])
def test_a_samplers_state_leaves_out_what_torchs_workers_prefetched(make):
    loader = make(num_workers=2)
    states = [sampler_of(loader).state_dict() for _ in loader]
    assert [state["position"] for state in states] == list(range(4, 41, 4))
    resumed = make(num_workers=2)
    sampler_of(resumed).load_state_dict(states[7])
    next(iter(resumed))  # whose workers prefetch all that is left
    assert flatten(resumed) == RUN[32:40]


class Pairs:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = iter(self.sampler)
        return map(list, zip(indices, indices, strict=True))


@pytest.mark.slow
def test_a_state_is_refused_where_the_prefetched_samples_cannot_be_counted():
    sampler = DistributedSampler(40)
    loader = torch.utils.data.DataLoader(range(40), batch_sampler=Pairs(sampler), num_workers=1)
    for step, _ in enumerate(loader, 1):
        if step == 3:
            with pytest.raises(ValueError, match=r"have read ahead.*pass consumed_samples"):
                sampler.state_dict()
            assert sampler.state_dict(consumed_samples=6)["position"] == 6
    assert sampler.state_dict()["position"] == 40


@pytest.mark.slow
def test_going_on_is_refused_where_the_prefetched_samples_cannot_be_counted():
    sampler = DistributedSampler(40)
    options = {"batch_sampler": Pairs(sampler), "num_workers": 1, "collate_fn": list}
    loader = torch.utils.data.DataLoader(range(40), persistent_workers=True, **options)
    with pytest.raises(ValueError, match=r"cannot go on from there.*call set_epoch"):
        [flatten(islice(loader, 2)) for _ in range(2)]
    for epoch in (1, 2):
        sampler.set_epoch(epoch)
        assert flatten(islice(loader, 2)) == EPOCHS[epoch][:4]


@pytest.mark.slow
def test_a_rollback_behind_torchs_prefetching_needs_a_new_loop():
    loader = stock(num_workers=1)
    start, running = loader.sampler.state_dict(), iter(loader)
    assert flatten(islice(running, 3)) == RUN[:12]
    loader.sampler.load_state_dict(start)
    with pytest.raises(RuntimeError, match="would still arrive first: leave the loop"):
        next(running)
    assert flatten(loader) == EPOCHS[0]
