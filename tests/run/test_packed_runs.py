"""Packed and concatenated sources in one mixture and one ramped run."""

import json
import random
from itertools import islice

import pytest
import torch.utils.data
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support import blend
from support.command import ask, run
from support.damage import damaged_states
from support.processes import TESTS
from support.released import as_released

from shardeck import Corpus, DataLoader, Sequences

#: Nothing there ever changes. It has the written corpora, and the state after `SAVED` batches.
FIXTURE, SAVED = TESTS / "fixtures/packed_v1", 41
ROWS = [row for update in blend.updates() for row in update]
RUN = f"--state {FIXTURE}/state.json " + " ".join(f"--corpus {FIXTURE}/{n}" for n in blend.PACKING)


def stored(name):
    return Corpus(FIXTURE / name)


def saved_state():
    return json.loads((FIXTURE / "state.json").read_text())


def rows_in(batch, keys=("position_ids", "input_ids", "targets")):
    columns = (batch[key].view(-1, blend.SEQ_LEN).tolist() for key in keys)
    return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]


def check_run(batches, style="plain", rows=ROWS):
    expected = [blend.item(*row, style) for row in rows]
    assert [row for batch in batches for row in rows_in(batch, list(expected[0]))] == expected


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("style", ["plain", "transformers", "megatron"])
def test_in_every_style(style, varlen):
    ours, other = (blend.loader(blend.mixture(stored, style=style, varlen=varlen)) for _ in "ab")
    torchs = torch.utils.data.DataLoader(other.dataset, batch_sampler=other.batch_sampler)
    check_run(batches := list(ours), style)
    check_run(torchs, style)
    for batch in batches if varlen else ():
        positions = batch["position_ids"].view(-1, blend.SEQ_LEN)
        for at, row in enumerate(positions if style == "megatron" else [positions.flatten()]):
            offsets = batch.get("cu_seqlens", batch.get("cu_seq_lens_q"))
            offsets = offsets[at].unique() if style == "megatron" else offsets
            assert offsets.tolist() == [*(row == 0).nonzero().flatten().tolist(), len(row)]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_in_workers(start):
    check_run(blend.loader(blend.mixture(stored), num_workers=1, multiprocessing_context=start))


def test_a_run_moves_to_a_bucket(store, monkeypatch):
    monkeypatch.setattr("shardeck._base.costs._DOLLARS_A_REQUEST", 1)
    bucket = store.bucket(FIXTURE)
    with pytest.warns(UserWarning, match="takes a request for each document") as told:
        mix = blend.mixture(lambda n: Corpus(bucket.url(n), storage_options=store.storage_options))
    assert sum("packing over s3://" in str(each.message) for each in told) == 2
    loader = blend.loader(mix)
    loader.load_state_dict(saved_state())
    check_run(loader, rows=ROWS[saved_state()["position"] :])


def test_the_stored_state_loads_whole():
    loader = blend.loader(blend.mixture(stored))
    loader.load_state_dict(saved_state())
    assert as_released(loader.state_dict()) == saved_state()
    check_run(loader, rows=ROWS[saved_state()["position"] :])


def test_the_same_run_stores_the_same_files_and_state(tmp_path):
    for path in blend.write(tmp_path).iterdir():
        assert path.read_bytes() == (FIXTURE / path.name).read_bytes()
    loader = blend.loader(blend.mixture(lambda name: Corpus(tmp_path / name)))
    list(islice(loader, SAVED))
    assert as_released(loader.state_dict()) == saved_state()


@pytest.mark.parametrize(
    ("saved", "own", "named"),
    [
        ({}, {"packing": "whole"}, "packing of the dataset is None in it, but here it is 'whole'"),
        ({"packing": "whole"}, {}, "packing of the dataset is 'whole' in it, but here it is None"),
        ({"packing": "best_fit"}, {"packing": "whole"}, "packing of the dataset is 'best_fit'"),
        ({"packing": "whole"}, {"packing": "whole", "too_long": "drop"}, "too_long of the dataset"),
    ],
)
def test_a_resume_under_another_packing_is_refused(saved, own, named):
    state = DataLoader(Sequences(stored("chats"), 10, **saved), 2).state_dict()
    with pytest.raises(ValueError, match=named):
        DataLoader(Sequences(stored("chats"), 10, **own), 2).load_state_dict(state)


def test_the_inspector_finds_each_updates_documents():
    found = ask(f"step 0-{blend.UPDATES - 1} --documents {RUN}")["documents"]
    assert [
        (at["update"], at["corpus"], at["document"], at["start"], at["stop"]) for at in found
    ] == [
        (update, name, *span)
        for update, rows in enumerate(blend.updates())
        for name, spans in rows
        for span in spans
    ]


@pytest.mark.parametrize("source", ["books", "chats"])
def test_the_inspector_finds_each_documents_updates(source):
    for document in range(0, 40, 3):
        seen = ask(f"document {source}:{document} {RUN}")["seen"]
        assert sorted((at["update"], at["start"], at["stop"]) for at in seen) == sorted(
            (update, start, stop)
            for update, rows in enumerate(blend.updates())
            for name, spans in rows
            for number, start, stop in spans
            if (name, number) == (source, document)
        )


def test_the_inspector_says_why_a_document_was_not_read(tmp_path):
    with pytest.warns(UserWarning, match="drops"):
        data = Sequences(stored("chats"), 5, packing="whole", too_long="drop")
    (tmp_path / "state.json").write_text(json.dumps(DataLoader(data).state_dict()))
    answer = ask(f"document 1 --state {tmp_path}/state.json --corpus {FIXTURE}/chats -w 1 -b 1")
    assert [answer[key] for key in ("tokens", "seq_len", "too_long", "seen")] == [8, 5, "drop", []]


@pytest.mark.slow
def test_the_inspector_answers_or_refuses_fuzzed_state(tmp_path):
    statuses, command = set(), RUN.replace(str(FIXTURE), str(tmp_path), 1)
    for damaged in islice(damaged_states(saved_state(), random.Random(0)), 300):
        (tmp_path / "state.json").write_text(json.dumps(damaged))
        statuses.add(run(f"step 3 {command}")[0])
    assert statuses == {0, 2}


shapes = st.sampled_from([(1, 1), (1, 4), (2, 1), (2, 2), (4, 1)])


class Job(RuleBasedStateMachine):
    """The resume model, down to the tokens: stops, rollbacks, seeks and skips on any ranks."""

    @initialize(shape=shapes)
    def start(self, shape):
        self.next, self.skipped, self.checkpoints = 0, set(), []
        self.launch(*shape)

    def launch(self, ranks, batch_size):
        mixtures = (blend.mixture(stored, ranks, rank) for rank in range(ranks))
        self.loaders = [blend.loader(mix, batch_size) for mix in mixtures]
        self.per_step = ranks * batch_size

    @rule(count=st.integers(1, 9))
    def train(self, count):
        updates = [u for u in range(self.next, blend.UPDATES) if u not in self.skipped][:count]
        if not updates:
            return
        expected = [blend.item(*row) for update in updates for row in blend.updates()[update]]
        steps = zip(*(islice(r, len(expected) // self.per_step) for r in self.loaders), strict=True)
        assert [row for step in steps for batch in step for row in rows_in(batch)] == expected
        self.next = updates[-1] + 1
        state = json.dumps(self.loaders[-1].state_dict())
        self.checkpoints.append((state, self.next, set(self.skipped)))
        for loader in self.loaders:
            loader.seek(update=self.next)

    @rule(update=st.integers(0, blend.UPDATES - 1))
    def seek(self, update):
        self.next = update
        for loader in self.loaders:
            loader.seek(update=update)

    @precondition(lambda self: self.next < blend.UPDATES - 2)
    @rule()
    def skip_the_next_update_but_one(self):
        self.skipped.add(self.next + 1)
        for loader in self.loaders:
            loader.skip(self.next + 1)

    @precondition(lambda self: self.checkpoints)
    @rule(shape=shapes, which=st.integers(0, 99))
    def restart_from_a_checkpoint(self, shape, which):
        state, self.next, skipped = self.checkpoints[which % len(self.checkpoints)]
        self.launch(*shape)
        self.skipped = set(skipped)
        for loader in self.loaders:
            loader.load_state_dict(json.loads(state))
            loader.skip(sorted(skipped))


Job.TestCase.settings = settings(max_examples=25, stateful_step_count=15)
TestJob = Job.TestCase
