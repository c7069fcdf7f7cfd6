"""Ranks compare their orders as a loop begins, and wait for nobody."""

from itertools import islice
from unittest import mock

import torch
import torch.distributed as dist
from support.ranks import assert_stream, error_of, everyone, steps_of, world

from shardeck import (
    DataLoader,
    DistributedSampler,
    MixtureSampler,
    Permutation,
    ScheduledBatchSampler,
    gather,
)


def loader_of(size=60, batch_size=2, **options):
    return DataLoader(range(size), batch_size, shuffle=True, **options)


def assert_refused(source, words):
    """Each rank differs from the others, so only the one that comes first has a batch."""
    errors = everyone(error_of(source))
    assert errors.count(None) == 1
    assert all(f"ranks disagree on {words}" in error for error in filter(None, errors))


def check_a_seed_for_each_rank_is_refused():
    seed = 42 + dist.get_rank()
    assert_refused(loader_of(seed=seed), "the order's seed: 4")
    assert_refused(DistributedSampler(60, world(), dist.get_rank(), seed=seed), "the order's seed")
    stock = torch.utils.data.DataLoader(range(60), 2, sampler=DistributedSampler(60, seed=seed))
    assert_refused(stock, "the order's seed")
    assert_stream(steps_of(loader_of(seed=42)), list(Permutation(60, 42)), 2 * world())
    alone = loader_of(seed=seed, num_replicas=1)
    assert torch.cat(list(alone)).tolist() == list(Permutation(60, seed))


def check_the_refusal_stands_when_the_loop_is_tried_again():
    loader = loader_of(seed=dist.get_rank())
    first, second = (error_of(loader) for _ in range(2))
    assert first == second
    assert everyone(second).count(None) == 1


def check_other_data_batches_or_weights_are_refused():
    rank = dist.get_rank()
    assert_refused(loader_of(60 + rank), "the order's size")
    assert_refused(loader_of(batch_size=2 + rank), "batch_size")
    assert_refused(MixtureSampler([9, 9], [1, 1 + rank]), "the order's weights")


def check_other_costs_or_balancing_on_some_ranks_are_refused():
    def run(balance):
        return ScheduledBatchSampler(DistributedSampler(6000), 1, 2 * world(), 3, balance=balance)

    rank = dist.get_rank()
    assert_refused(run([0.5, rank / 8] + [0] * 5998), "balance: 'costs #")
    assert_refused(run([rank] * 6000 if rank else False), "balance")


def check_another_place_is_refused():
    loader = loader_of()
    loader.set_epoch(dist.get_rank())
    assert_refused(loader, "the epoch")
    state = loader_of().state_dict()
    loader.load_state_dict(state | {"epoch": 7, "position": 6 * dist.get_rank()})
    assert_refused(loader, "the position")
    loader.load_state_dict(state | {"epoch": 7, "position": 6})
    assert_stream(steps_of(loader), Permutation(60, 0, 7)[6:].tolist(), 2 * world())


def check_one_rank_may_look_before_a_load():
    loader = loader_of()
    if dist.get_rank() == 0:
        next(iter(loader))
    loader.load_state_dict(loader_of().state_dict() | {"position": 12})
    assert_stream(steps_of(loader), Permutation(60)[12:].tolist(), 2 * world())


def check_one_rank_reads_loaders_of_its_own_while_the_others_wait():
    if dist.get_rank() == 0:
        assert len(list(loader_of(seed=5, num_replicas=1))) == 30
        assert len(list(loader_of(seed=6))) == 30 // world()
    dist.barrier()
    assert_stream(steps_of(loader_of(seed=7)), list(Permutation(60, 7)), 2 * world())


def check_several_loaders_of_one_size():
    loaders = [loader_of(seed=seed) for seed in range(4)]
    for turn in range(world()):  # so that a rank is through them all before the next one starts
        if turn == dist.get_rank():
            shares = [list(loader) for loader in loaders]
        dist.barrier()
    for seed, share in enumerate(shares):
        assert_stream(steps_of(share), list(Permutation(60, seed)), 2 * world())


def check_validation_between_stretches_of_training():
    train, shuffled, in_order = loader_of(), loader_of(seed=1), DataLoader(range(60), 2)
    trained = []
    for _ in range(3):
        trained += islice(train, 3)
        assert gather(torch.cat(list(shuffled)), shuffled).tolist() == list(range(60))
        assert_stream(steps_of(islice(in_order, 2)), list(range(4 * world())), 2 * world())
    assert_stream(steps_of(trained), Permutation(60)[: 18 * world()].tolist(), 2 * world())


def epochs_while_rank_0_evaluates(mode):
    loader, epochs = loader_of(), []
    for _ in range(2):
        try:
            epochs.append(list(loader))
        except ValueError as error:
            return str(error)
        if dist.get_rank() == 0:
            with mode():
                list(loader)
    return epochs


def check_one_rank_may_evaluate_on_the_training_data():
    for epoch, batches in enumerate(epochs_while_rank_0_evaluates(torch.no_grad)):
        assert_stream(steps_of(batches), list(Permutation(60, 0, epoch)), 2 * world())


def check_ranks_that_part_later_are_refused():
    outcomes = everyone(epochs_while_rank_0_evaluates(torch.enable_grad))
    assert any(
        "ranks disagree on the epoch" in outcome for outcome in outcomes if type(outcome) is str
    )


def check_a_random_split_for_each_rank_is_refused():
    def training_part(seed):
        generator = torch.Generator().manual_seed(seed)
        part, _ = torch.utils.data.random_split(range(80), [60, 20], generator)
        return DataLoader(part, 2, shuffle=True)

    assert_refused(training_part(dist.get_rank()), "the Subset's first indices")
    assert len({int(row) for step in steps_of(training_part(0)) for row in step}) == 60


def check_a_loader_costs_a_few_calls():
    store = mock.Mock(wraps=dist.distributed_c10d._get_default_store())
    with mock.patch.object(dist.distributed_c10d, "_get_default_store", return_value=store):
        for loader, comparisons in ((loader_of(), 7), (DataLoader(range(60), 2), 1)):
            store.reset_mock()
            assert sum(len(list(loader)) for _ in range(100)) == 100 * len(loader)
            assert [call[0] for call in store.method_calls] == ["add"] + [
                "compare_set"
            ] * comparisons
            assert max(len(str(call)) for call in store.method_calls) < 1000
