"""Random runs of a whole job's loaders, against a plain list."""

import json
from itertools import islice

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support.streams import SAMPLERS, SIZE, by_step, chunks, global_order

import shardeck

pytestmark = pytest.mark.filterwarnings(
    "ignore:shardeck. (epoch . keeps|epoch .. keeps|the epoch is empty)"
)

shapes = st.tuples(st.integers(1, 4), st.integers(1, 9), st.sampled_from([0] * 7 + [1]))


class Job(RuleBasedStateMachine):
    @initialize(kind=st.sampled_from(list(SAMPLERS)), drop_last=st.booleans(), shape=shapes)
    def start(self, kind, drop_last, shape):
        self.kind, self.drop_last, self.size = kind, drop_last, len(global_order(kind))
        self.checkpoints = []
        self.launch(*shape)
        # Where the next pass begins, and what a checkpoint would say.
        self.next, self.here = (0, 0), (0, 0)
        self.loaded = None

    def launch(self, replicas, batch_size, workers):
        self.global_batch = replicas * batch_size
        samplers = [SAMPLERS[self.kind](num_replicas=replicas, rank=r) for r in range(replicas)]
        options = {"num_workers": workers, "drop_last": self.drop_last, "collate_fn": list}
        self.loaders = [
            shardeck.DataLoader(range(SIZE), batch_size, sampler=s, **options) for s in samplers
        ]

    def expected_steps(self):
        epoch, start = self.next
        steps = chunks(global_order(self.kind, epoch)[start:], self.global_batch)
        return [step for step in steps if len(step) == self.global_batch or not self.drop_last]

    @rule(steps=st.none() | st.integers(1, 6))
    def iterate_or_break(self, steps):
        expected, (epoch, start) = self.expected_steps(), self.next
        assert {loader.remaining for loader in self.loaders} == {len(expected)}
        shares = [
            [b[: loader.batch_num_real] for b in islice(loader, steps)] for loader in self.loaders
        ]
        assert len(set(map(len, shares))) == 1
        assert by_step(shares) == expected[:steps]
        if steps is None or steps >= len(expected):
            self.next, self.here, self.loaded = (epoch + 1, 0), (epoch, self.size), None
        else:
            self.here = (epoch, start + steps * self.global_batch)
            self.loaded = self.loaded if self.loaded and self.loaded[0] == epoch else None

    @precondition(lambda self: len(self.expected_steps()) > 1 and not self.loaded_is_finished())
    @rule()
    def peek_on_one_rank(self):
        next(iter(self.loaders[0]))
        self.here = None
        if self.loaded and self.loaded[0] != self.next[0]:
            self.loaded = None

    def loaded_is_finished(self):
        return self.loaded is not None and self.loaded[1] == self.size

    @rule(ahead=st.integers(0, 2))
    def set_epoch(self, ahead):
        epoch = (
            self.loaded[0]
            if self.loaded_is_finished() and self.here == self.loaded
            else self.next[0]
        ) + ahead
        for loader in self.loaders:
            loader.set_epoch(epoch)
        if self.loaded and self.loaded[0] == epoch:
            self.next = self.loaded
        else:
            self.next = (epoch, 0)
        if self.here and self.here[0] != epoch:
            self.here = (epoch, 0)

    @precondition(lambda self: self.here is not None)
    @rule()
    def save(self):
        states = [loader.state_dict() for loader in self.loaders]
        assert all(state == states[0] for state in states)
        assert (states[0]["epoch"], states[0]["position"]) == self.here
        self.checkpoints.append(json.dumps(states[0]))

    @precondition(lambda self: self.checkpoints)
    @rule(shape=shapes, which=st.integers(0, 99))
    def restart_from_a_checkpoint(self, shape, which):
        state = json.loads(self.checkpoints[which % len(self.checkpoints)])
        self.launch(*shape)
        for loader in self.loaders:
            loader.load_state_dict(state)
        self.loaded = self.here = (state["epoch"], state["position"])
        self.next = (state["epoch"] + 1, 0) if self.loaded_is_finished() else self.loaded


TestJob = Job.TestCase
TestJob.settings = settings(max_examples=150, stateful_step_count=20)
