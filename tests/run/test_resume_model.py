"""Random runs of a whole job, against a plain list."""

import itertools
import json
from itertools import islice

import pytest
import torch.utils.data
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support import twin
from support.groups_twin import grouped_batches
from support.streams import (
    GROUPS,
    LENGTHS,
    SAMPLERS,
    SIZE,
    by_step,
    flatten,
    global_order,
    real_batches,
)

import shardeck

shapes = st.tuples(st.integers(1, 4), st.integers(1, 9))
kinds = st.sampled_from(list(SAMPLERS))
MAX_TOKENS, MIXTURE_EPOCH = 45, 71
_LINES = itertools.count()


def from_a_new_line(call):
    """Each of the model's loops is another line of a script, so that a short one is a peek."""
    return eval(compile("call()", f"line {next(_LINES)}", "eval"))


class Job(RuleBasedStateMachine):
    """Loaders. A position counts samples, or if they are `packed`, batches."""

    workers = 0

    @initialize(
        kind=kinds | st.just("mixture"),
        packed=st.sampled_from([None, None, None, "tokens", "groups", "group steps"]),
        drop_last=st.booleans(),
        shape=shapes,
    )
    def start(self, kind, packed, drop_last, shape):
        self.kind, self.packed, self.drop_last = kind, packed, drop_last
        # The weights that the script names, and those that the run has really followed.
        self.weights, self.followed = [1, 2], [(0, [1, 2])]
        self.checkpoints = []
        self.launch(*shape)
        # Where the next pass begins, and what a checkpoint would say.
        self.next, self.here = (0, 0), (0, 0)
        self.loaded = None

    def sampler(self, **rest):
        if self.kind == "mixture":
            return shardeck.MixtureSampler([40, 13], self.weights, MIXTURE_EPOCH, **rest)
        return SAMPLERS[self.kind](**rest)

    def launch(self, replicas, batch_size):
        self.per_step = replicas * (1 if self.packed else batch_size)
        if self.packed == "group steps":
            self.per_step = 1
            replicas = min(replicas, 3)  # which all divide a step of 6
        self.batch_samplers = []
        for rank in range(replicas):
            sampler = self.sampler(num_replicas=replicas, rank=rank, drop_last=self.drop_last)
            self.batch_samplers.append(self.batched(sampler, batch_size))
        self.streams = list(map(self.stream_over, self.batch_samplers))

    def batched(self, sampler, batch_size):
        if self.packed == "tokens":
            return shardeck.TokenBatchSampler(sampler, LENGTHS, MAX_TOKENS)
        if self.packed == "groups":
            return shardeck.GroupedBatchSampler(sampler, GROUPS, 3)
        if self.packed == "group steps":
            return shardeck.GroupedBatchSampler(sampler, GROUPS, global_batch_size=6)
        return shardeck.DistributedBatchSampler(sampler, batch_size)

    def stream_over(self, batches):
        options = {"num_workers": self.workers, "collate_fn": list}
        return shardeck.DataLoader(range(SIZE), batch_sampler=batches, **options)

    def units(self, epoch):
        """The samples at each position."""
        if self.kind == "mixture":
            unbroken = shardeck.MixtureSampler([40, 13], self.followed, MIXTURE_EPOCH)
            unbroken.set_epoch(epoch)
            order = unbroken.indices().tolist()
        else:
            order = global_order(self.kind, epoch)
        if not self.packed:
            return [[index] for index in order]
        keyed_by = 0 if self.kind == "sequence" else epoch
        if self.packed != "tokens":
            options = {"shuffled": self.kind != "sequence", "drop_last": self.drop_last}
            size = 3 if self.packed == "groups" else 6
            return list(grouped_batches(order, GROUPS, size, 0, keyed_by, **options))
        return list(twin.token_batches(order, LENGTHS, MAX_TOKENS, "padded", 0, keyed_by))

    def steps_from(self, epoch, start):
        units, size = self.units(epoch), self.per_step
        stop = len(units) - (size - 1 if self.drop_last else 0)
        return [sorted(flatten(units[at : at + size])) for at in range(start, stop, size)]

    def read_and_check(self, steps, expected):
        shares = [[b[: s.batch_num_real] for b in islice(s, steps)] for s in self.streams]
        assert len(set(map(len, shares))) == 1
        assert by_step(shares) == expected[:steps]

    @rule(steps=st.none() | st.integers(1, 6))
    def iterate_or_break(self, steps):
        expected, (epoch, start) = self.steps_from(*self.next), self.next
        assert {stream.remaining for stream in self.streams} == {len(expected)}
        from_a_new_line(lambda: self.read_and_check(steps, expected))
        is_whole = steps is None or steps >= len(expected)
        self.here = (epoch, len(self.units(epoch)) if is_whole else start + steps * self.per_step)
        self.loaded = self.loaded if self.loaded and self.loaded[0] == epoch else None
        if self.is_peek(steps, len(expected)):
            self.here = None if is_whole else self.here
        elif is_whole:
            self.next, self.loaded = (epoch + 1, 0), None
        elif self.kind != "sequence":
            self.next = self.here

    def is_peek(self, steps, left):
        return steps == 1 and left > 0

    @precondition(lambda self: len(self.steps_from(*self.next)) > 1)
    @precondition(lambda self: not self.loaded_is_finished())
    @rule()
    def peek_on_one_rank(self):
        from_a_new_line(lambda: next(iter(self.streams[0])))
        self.here = None
        if self.loaded and self.loaded[0] != self.next[0]:
            self.loaded = None

    def loaded_is_finished(self):
        return self.loaded is not None and self.loaded[1] == len(self.units(self.loaded[0]))

    @rule(ahead=st.integers(0, 2))
    def set_epoch(self, ahead):
        is_at_loaded_end = self.loaded_is_finished() and self.here == self.loaded
        epoch = (self.loaded if is_at_loaded_end else self.next)[0] + ahead
        for stream in self.streams:
            stream.set_epoch(epoch)
        self.next = self.loaded if self.loaded and self.loaded[0] == epoch else (epoch, 0)
        if self.here and (self.here[0] != epoch or self.here[1] == len(self.units(epoch))):
            self.here = self.next

    @rule(epoch=st.integers(0, 4), step=st.integers(0, 99))
    def seek(self, epoch, step):
        if steps := len(self.steps_from(epoch, 0)):
            for stream, batches in zip(self.streams, self.batch_samplers, strict=True):
                stream.set_epoch(epoch)
                batches.seek(step % steps)
            self.next = self.here = self.loaded = (epoch, step % steps * self.per_step)

    @precondition(lambda self: self.here is not None)
    @rule()
    def save(self):
        states = [stream.state_dict() for stream in self.streams]
        assert all(state == states[0] for state in states)
        assert (states[0]["epoch"], states[0]["position"]) == self.here
        self.checkpoints.append(json.dumps([states[0], self.weights, self.followed]))

    @precondition(lambda self: self.checkpoints)
    @rule(shape=shapes, which=st.integers(0, 99), weights=st.sampled_from([None, [5, 1], [0, 1]]))
    def restart_from_a_checkpoint(self, shape, which, weights):
        saved = json.loads(self.checkpoints[which % len(self.checkpoints)])
        state, self.weights, self.followed = saved
        remix = self.kind == "mixture" and weights not in (None, self.weights)
        if remix:
            # Batches are packed a whole window at a time, which here is the whole epoch.
            offset = MIXTURE_EPOCH if self.packed and state["position"] else state["position"]
            cut = state["epoch"] * MIXTURE_EPOCH + offset
            past = [phase for phase in self.followed if phase[0] < cut]
            self.weights, self.followed = weights, [*past, (cut, weights)]
        self.launch(*shape)
        for stream in self.streams:
            stream.load_state_dict(state, remix=remix)
        self.loaded = self.here = (state["epoch"], state["position"])
        self.next = (state["epoch"] + 1, 0) if self.loaded_is_finished() else self.loaded


class JobWithWorkers(Job):
    workers = 1


class BareBatchSamplers(Job):
    def stream_over(self, batches):
        return batches

    def read_and_check(self, steps, expected):
        is_whole = steps is None or steps >= len(expected)
        shares = [list(stream if is_whole else islice(stream, steps)) for stream in self.streams]
        assert {len(share) for share in shares} == {len(expected[:steps])}
        got = by_step(shares)
        if self.packed == "group steps":  # Any step may be padded, with its own samples.
            assert list(map(set, got)) == list(map(set, expected[:steps]))
            return
        if is_whole and got and not self.drop_last:
            # Nothing here tells padding apart, which has fewer units than there are ranks.
            last = got.pop()
            for index in expected[-1]:
                last.remove(index)
            assert len(last) <= (len(shares) - 1) * (MAX_TOKENS if self.packed else 1)
            expected = expected[:-1]
        assert got == expected[:steps]

    def is_peek(self, steps, left):
        return steps == 1 and left > 1


class BareSamplers(BareBatchSamplers):
    """A step is one sample a rank."""

    def launch(self, replicas, batch_size):
        self.packed = None
        super().launch(replicas, 1)

    def stream_over(self, batches):
        return OneAtATime(batches.sampler)

    def is_peek(self, steps, left):
        return steps is not None and steps < left


class OneAtATime:
    def __init__(self, sampler):
        self.sampler = sampler

    def __getattr__(self, name):
        return getattr(self.sampler, name)

    def __iter__(self):
        return ([index] for index in self.sampler)


def case_of(machine, examples):
    machine.TestCase.settings = settings(max_examples=examples, stateful_step_count=20)
    return machine.TestCase


TestJob = case_of(Job, 150)
TestJobWithWorkers = pytest.mark.slow(case_of(JobWithWorkers, 12))
TestBareBatchSamplers = case_of(BareBatchSamplers, 80)
TestBareSamplers = case_of(BareSamplers, 80)


def counted_by_a_wrapper(sampler, batch_size):
    loader = shardeck.DataLoader(range(SIZE), batch_size, sampler=sampler, collate_fn=list)

    def one_pass(count):
        sampler.set_epoch(count)
        return real_batches(loader)

    return one_pass


def counted_by_accelerate(sampler, batch_size):
    from accelerate.data_loader import prepare_data_loader

    stock = torch.utils.data.DataLoader(range(SIZE), batch_size, sampler=sampler, collate_fn=list)
    place = {"num_processes": sampler.num_replicas, "process_index": sampler.rank}
    loader = prepare_data_loader(stock, **place, even_batches=False)
    return lambda count: [batch for batch in loader if batch]


@pytest.mark.parametrize(
    "host", [counted_by_a_wrapper, pytest.param(counted_by_accelerate, marks=pytest.mark.slow)]
)
@given(kinds, st.integers(0, 3), st.integers(0, 99), st.lists(st.tuples(shapes, st.integers(1, 3))))
@settings(max_examples=60)
def test_a_host_that_counts_from_zero_at_every_launch(host, kind, epoch, position, launches):
    size = len(global_order(kind))
    position = min(position, size)
    state = SAMPLERS[kind]().state_dict() | {"epoch": epoch, "position": position}
    for (replicas, batch_size), passes in launches:
        samplers = [SAMPLERS[kind](num_replicas=replicas, rank=rank) for rank in range(replicas)]
        ranks = [host(sampler, batch_size) for sampler in samplers]
        for sampler in samplers:
            sampler.load_state_dict(state)
        for count in range(passes):
            # To set the very epoch that a loaded state has finished gives an empty pass.
            is_told = host is counted_by_a_wrapper and count == epoch == 0
            if position == size and not is_told:
                epoch, position = epoch + 1, 0
            got = flatten(by_step([one_pass(count) for one_pass in ranks]))
            assert sorted(got) == sorted(global_order(kind, epoch)[position:])
            position = size
        state = samplers[0].state_dict()
        assert (state["epoch"], state["position"]) == (epoch, size)
