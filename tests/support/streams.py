"""One small sampler and batch sampler of each kind, and ways to read what ranks get."""

from itertools import zip_longest

import shardeck

SIZE = 53
LENGTHS = [1 + index * 7 % 19 for index in range(SIZE)]
GROUPS = [("wide", "tall", "square")[index**2 % 7 % 3] for index in range(SIZE)]
WEIGHTS = [index % 5 for index in range(SIZE)]

SAMPLERS = {
    "shuffle": lambda **rest: shardeck.DistributedSampler(SIZE, **rest),
    "sequence": lambda **rest: shardeck.DistributedSampler(SIZE, shuffle=False, **rest),
    "mixture": lambda **rest: shardeck.MixtureSampler([40, 13], [1, 2], 71, **rest),
    "with_replacement": lambda **rest: shardeck.WeightedSampler(WEIGHTS, 65, **rest),
    "without_replacement": lambda **rest: shardeck.WeightedSampler(WEIGHTS, 37, False, **rest),
    "blocks": lambda **rest: shardeck.BlockShuffleSampler(
        [9, 0, 14, 3, 20, 7], open_blocks=2, lanes=6, **rest
    ),
    "nested": lambda **rest: shardeck.MixtureSampler(
        {
            "inner": shardeck.MixtureSampler([9, 11], [1, 2]),
            "blocks": shardeck.BlockShuffleSampler([7, 6, 8], open_blocks=2),
            "plain": 12,
        },
        [3, 2, 2],
        67,
        **rest,
    ),
    "repeated": lambda **rest: shardeck.RepeatedSampler(
        shardeck.DistributedSampler(SIZE, **rest), 3, epoch_size=79
    ),
}


def _in_epoch_2(make):
    def batched(sampler):
        sampler.set_epoch(2)
        return make(sampler)

    return batched


# Two of these need padding, and without it fall back on the kind before them.
BATCHINGS = {
    "fixed": _in_epoch_2(lambda s: shardeck.DistributedBatchSampler(s, 4)),
    "tokens": _in_epoch_2(lambda s: shardeck.TokenBatchSampler(s, LENGTHS, 60)),
    "fixed tokens": _in_epoch_2(
        lambda s: shardeck.TokenBatchSampler(s, LENGTHS, 60, steps_per_epoch=9 if s.pad else None)
    ),
    "groups": _in_epoch_2(lambda s: shardeck.GroupedBatchSampler(s, GROUPS, 3)),
    "group steps": _in_epoch_2(
        lambda s: shardeck.GroupedBatchSampler(
            s, GROUPS, **{"global_batch_size": 6} if s.pad else {"batch_size": 3}
        )
    ),
    "scheduled": lambda s: shardeck.ScheduledBatchSampler(s, 2, [(0, 6), (3, 18)], 8),
    "scheduled whole updates": lambda s: shardeck.ScheduledBatchSampler(s, None, 9, 12),
}
ALONE = {"num_replicas": 1, "rank": 0}


def global_order(kind, epoch=0, **rest):
    sampler = SAMPLERS[kind](**ALONE, **rest)
    sampler.set_epoch(epoch)
    return sampler.indices().tolist()


def flatten(lists):
    return [item for items in lists for item in items]


def by_step(shares):
    """The ranks' batches, joined into one sorted list for each step."""
    return [sorted(flatten(step)) for step in zip_longest(*shares, fillvalue=[])]


def chunks(items, size):
    return [sorted(items[start : start + size]) for start in range(0, len(items), size)]


def real_batches(loader):
    return [list(map(int, batch))[: loader.batch_num_real] for batch in loader]
