"""Packed rows and loss masks under Megatron's real `pretrain`."""

import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.command import ask

from hosts.pretraining import packed_data
from hosts.pretraining.megatron_data import blend, scheduled
from hosts.pretraining.megatron_jobs import SEQ_LEN, job, refusal, train
from hosts.pretraining.records import Record, between, in_order, wait_until_stalled
from shardeck._sources import Draw

pytestmark = pytest.mark.slow

MASKING, PER_TOKEN = "--dataloader-inter-document-masking", "--calculate-per-token-loss"
RAMP = f'--step-batch-size-schedule "0:4 {16 * SEQ_LEN}:8" --train-iters 7'
SHORT = "--global-batch-size 8 --train-iters 2"
#: The tokenizer's last token is its end token.
VOCABULARY = f"--vocab-size {packed_data.END + 1}"


@pytest.fixture
def folder(tmp_path):
    return packed_data.write(tmp_path, SEQ_LEN)


def packed(seq_len, **options):
    return packed_data.blend(Path(), seq_len, style="megatron", **options)


def given_rows(record):
    """Megatron makes one row of a micro-batch."""
    found = {}
    for step, batches in record.rows("training").items():
        rows = []
        for joined in batches:
            positions = joined["position_ids"]
            assert joined["cu_seqlens"] == [*np.flatnonzero(np.equal(positions, 0)), len(positions)]
            targets = np.where(joined["loss_mask"], joined["labels"], -100)
            columns = np.reshape([joined["tokens"], targets, positions], (3, -1, SEQ_LEN))
            rows += columns.swapaxes(0, 1).tolist()
        found[step] = in_order(rows)
    return found


def test_a_ramped_blend_of_all_kinds_resumes_on_other_ranks(folder):
    rows = packed_data.expected(folder, SEQ_LEN, [(0, 4), (4, 8)], 7)
    expected = {step: in_order(row[:3] for row in each) for step, each in rows.items()}
    flags = f"{VOCABULARY} {MASKING} {PER_TOKEN} --save saved --load saved --save-interval 2"
    options = {"length": RAMP, "data": partial(packed, varlen=True)}
    with job(2, flags, folder, stall_at=4, **options) as ranks:
        wait_until_stalled(ranks, folder)
    assert [rank.poll() for rank in ranks] == [-signal.SIGKILL] * 2
    assert given_rows(Record(folder)) == between(1, 3, expected)
    # Megatron ends a launch where the size changes.
    assert given_rows(train(1, flags, folder, **options)) == between(3, 4, expected)
    flags += " --reset-position-ids --num-workers 1"  # Neither changes a row.
    assert given_rows(train(2, flags, folder, **options)) == between(5, 7, expected)


def test_balanced_iterations_keep_their_rows_and_the_command_knows_each_ranks(folder):
    flags = f"{VOCABULARY} {PER_TOKEN} --micro-batch-size 1 --save saved --save-interval 2"
    options = {"length": SHORT, "data": packed, "balance": True}
    assert f"keeps to each document: pass {MASKING}" in refusal(1, flags, folder, **options)
    record = train(2, f"{flags} {MASKING}", folder, **options)
    rows = packed_data.expected(folder, SEQ_LEN, 8, 2)
    assert given_rows(record) == {at: in_order(row[:3] for row in rows[at]) for at in rows}
    data = packed_data.blend(folder, SEQ_LEN, style="megatron").concat()
    question = f"step 1 --state {folder}/saved/iter_0000002 -w 2 -b 1"
    plain, balanced = (
        [
            data[Draw(each["index"], each["lap"])]["tokens"].tolist()
            for each in ask(given)["samples"]
        ]
        for given in (question, f"{question} --balance --corpora {folder}")
    )
    assert (
        plain != [row["tokens"] for rank in record.ranks for row in rank["training"][2]] == balanced
    )


@pytest.mark.parametrize("flag", ["--reset-position-ids", "--reset-attention-mask"])
def test_packed_documents_are_not_looked_for_by_their_end_token(folder, flag):
    assert f"pass {MASKING} in their place" in refusal(1, flag, folder, data=packed)


def test_packed_documents_attend_to_each_other_only_if_that_is_meant(folder):
    message = refusal(1, PER_TOKEN, folder, data=packed)
    assert f"would attend to each other: pass {MASKING}" in message
    data = partial(packed, isolate_documents=False)
    got = train(1, PER_TOKEN, folder, length=SHORT, data=data).rows("training")
    mix = packed_data.blend(folder, SEQ_LEN, style="megatron", isolate_documents=False)
    assert got == scheduled(mix, steps=2)


def test_packed_rows_need_a_loss_per_token(folder):
    assert f"pass {PER_TOKEN}" in refusal(1, MASKING, folder, data=packed)


def test_a_paths_loss_mask_is_honoured_with_a_loss_per_token(folder):
    flags = "--train-data-path chats"
    assert f"pass {PER_TOKEN}" in refusal(1, flags, folder)
    got = train(1, f"{flags} {PER_TOKEN}", folder, length=SHORT).rows("training")
    assert got == scheduled(blend(folder, None, {"chats": 1}), steps=2)
    assert 0.3 < np.mean([row["loss_mask"] for row in got[1]]) < 0.7


def test_held_out_loss_masks_need_no_flag(folder):
    """An evaluation's loss is a mean over its targets in any case."""
    flags = "--train-data-path text --valid-data-path chats --eval-iters 1"
    assert train(1, flags, folder, length=SHORT).rows("evaluation")
