"""Random runs counted in updates, against a plain list. The command must agree with it too."""

import json
import tempfile
from itertools import count, islice
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support.command import ask
from support.streams import SAMPLERS, SIZE, flatten

import shardeck

LONGEST, MIXTURE_EPOCH = 16, 71

# Every shape divides every size.
shapes = st.sampled_from([(1, 12), (1, 4), (2, 3), (3, 2), (4, 1), (4, 3), (1, None), (3, None)])
sizes = st.sampled_from([12, 24, 36])
schedules = st.builds(
    lambda first, later: [(0, first), *sorted(later.items())],
    sizes,
    st.dictionaries(st.integers(1, LONGEST), sizes, max_size=3),
)
scripts = st.tuples(shapes, schedules, st.integers(8, LONGEST))
skips = st.builds(
    lambda start, more: range(start, start + more), st.integers(0, 14), st.integers(1, 3)
)
# Those whose state holds their whole order, so that the command needs no arrays.
SELF_CONTAINED = ("shuffle", "sequence", "mixture")


class Run(RuleBasedStateMachine):
    """One loop a launch, which is never left: skips and rollbacks happen inside it."""

    workers = 0

    @initialize(kind=st.sampled_from(list(SAMPLERS)) | st.just("mixture"), script=scripts)
    def start(self, kind, script):
        self.kind, self.checkpoints = kind, []
        self.launch(script, [1, 2])
        # What the run follows: each update's size, the mixture's phases, and the updates left out.
        self.sizes, self.phases, self.skipped = self.given_sizes, [(0, [1, 2])], set()
        # The first update that is not over, and the batches that a rank has had of it.
        self.update, self.part, self.total = 0, 0, self.given_total

    def sampler(self, weights, **rest):
        if self.kind == "mixture":
            return shardeck.MixtureSampler([40, 13], weights, MIXTURE_EPOCH, **rest)
        return SAMPLERS[self.kind](**rest)

    def launch(self, script, weights):
        (self.replicas, self.batch_size), schedule, self.given_total = script
        self.given_sizes = [
            [size for first, size in schedule if first <= update][-1] for update in range(LONGEST)
        ]
        self.weights, self.wanted, self.loaders = weights, set(), []
        for rank in range(self.replicas):
            sampler = self.sampler(weights, num_replicas=self.replicas, rank=rank)
            batches = shardeck.ScheduledBatchSampler(sampler, self.batch_size, *script[1:])
            options = {"num_workers": self.workers, "collate_fn": list}
            self.loaders.append(shardeck.DataLoader(range(SIZE), batch_sampler=batches, **options))
        self.loops = list(map(iter, self.loaders))

    def samples_of(self, update):
        def epochs(sampler):
            for epoch in count():
                sampler.set_epoch(epoch)
                yield from sampler.indices().tolist()

        start = sum(self.sizes[:update])
        return list(islice(epochs(self.sampler(self.phases)), start, start + self.sizes[update]))

    def ahead(self):
        return [u for u in range(self.update, self.total) if u not in self.skipped]

    @precondition(lambda self: self.ahead())
    @rule(batches=st.integers(1, 7))
    def train(self, batches):
        while batches and self.ahead():
            batches, update = batches - 1, self.ahead()[0]
            rows = self.batch_size * self.replicas if self.batch_size else self.sizes[update]
            parts = self.sizes[update] // rows
            got = list(map(next, self.loops))
            assert {len(batch) for batch in got} == {rows // self.replicas}
            assert sorted(flatten(got)) == sorted(
                self.samples_of(update)[self.part * rows :][:rows]
            )
            self.part = (self.part + 1) % parts
            told = {(each.update, each.accumulation, each.ends_update) for each in self.loaders}
            assert told == {(update, parts, not self.part)}
            self.update = update + (not self.part)
            if not self.ahead():
                self.update = self.total

    @precondition(lambda self: not self.ahead())
    @rule()
    def end(self):
        assert [list(loop) for loop in self.loops] == [[]] * self.replicas
        self.update, self.loops = self.total, list(map(iter, self.loaders))

    @rule(updates=skips)
    def skip(self, updates):
        self.ask_to_skip(updates)
        self.skipped = self.skipped | {u for u in self.wanted if u >= self.update}
        self.part = 0 if self.update in self.skipped else self.part

    def ask_to_skip(self, updates):
        if updates := range(updates.start, min(updates.stop, self.given_total)):
            self.wanted |= set(updates)
            for loader in self.loaders:
                loader.skip(updates)

    @precondition(lambda self: self.ahead() or self.update == self.total)
    @rule(inspected=st.booleans())
    def save(self, inspected):
        states = [loader.state_dict() for loader in self.loaders]
        assert all(state == states[0] for state in states)
        assert states[0]["position"] == sum(self.sizes[: self.update])
        self.checkpoints.append(
            (json.dumps(states[0]), self.update, self.sizes, self.phases, self.skipped)
        )
        if inspected and self.kind in SELF_CONTAINED:
            self.inspect(states[0])

    def inspect(self, state):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.json").write_text(json.dumps(state))
            rows = ask(f"step 0-{self.total - 1} --state {Path(folder).as_posix()}")["samples"]
        for update in range(self.total):
            status = "trained" if update < self.update else "to come"
            status = "skipped" if update in self.skipped else status
            named = [(row["index"], row["status"]) for row in rows if row["update"] == update]
            assert named == [(index, status) for index in self.samples_of(update)]

    @precondition(lambda self: self.checkpoints)
    @rule(which=st.integers(0, 99))
    def roll_back(self, which):
        state, self.update, sizes, phases, skipped = self.checkpoints[which % len(self.checkpoints)]
        for loader in self.loaders:
            loader.load_state_dict(json.loads(state), remix=self.kind == "mixture")
        cut = sum(sizes[: self.update])
        self.sizes = sizes[: self.update] + self.given_sizes[self.update :]
        self.phases = [*(phase for phase in phases if phase[0] < cut), (cut, self.weights)]
        self.skipped = skipped | {u for u in self.wanted if u >= self.update}
        self.wanted |= skipped
        self.part, self.total = 0, max(self.given_total, self.update)

    @precondition(lambda self: self.checkpoints)
    @rule(
        which=st.integers(0, 99),
        script=scripts,
        weights=st.sampled_from([[1, 2], [1, 2], [5, 1]]),
        skipped_first=st.none() | skips,
    )
    def restart(self, which, script, weights, skipped_first):
        self.launch(script, weights)
        if skipped_first:
            self.ask_to_skip(skipped_first)
        self.roll_back(which)


class RunWithWorkers(Run):
    workers = 1


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=60, stateful_step_count=25)
RunWithWorkers.TestCase.settings = settings(max_examples=6, stateful_step_count=20)
TestRunWithWorkers = pytest.mark.slow(RunWithWorkers.TestCase)
