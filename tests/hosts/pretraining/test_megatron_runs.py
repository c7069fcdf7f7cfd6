"""Megatron's real `pretrain` on CPU processes: whole runs, their parallelism and their resumes."""

import json
import os
import re
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.command import ask
from support.processes import ROOT, logs, wait

import shardeck
from hosts.pretraining.megatron_data import (
    BLEND,
    blend,
    by_iteration,
    loader_of,
    rows_of,
    scheduled,
    sequences,
    unseeded,
    write,
    write_all,
)
from hosts.pretraining.megatron_jobs import GLOBAL_BATCH, SEQ_LEN, STEPS, job, refusal, train
from hosts.pretraining.records import Record, between, in_order, wait_until_stalled

pytestmark = pytest.mark.slow

SAVING = "--save saved --load saved --save-interval 2"
RUN = f"{BLEND} {SAVING} --eval-iters 2"


@pytest.fixture
def folder(tmp_path):
    return write_all(tmp_path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(2, RUN, write_all(tmp_path_factory.mktemp("unbroken")))


def test_each_update_is_that_of_a_scheduled_run(unbroken):
    assert unbroken.rows("training") == scheduled(blend(unbroken.folder))


def test_each_evaluation_scores_the_same_held_out_samples(unbroken):
    def first_two(part):
        rows = scheduled(blend(unbroken.folder, part), steps=2)
        return rows[1] + rows[2]

    # After the last iteration it validates twice, and then tests.
    expected = {5: in_order(first_two(1)), 9: in_order(2 * first_two(1) + first_two(2))}
    assert unbroken.rows("evaluation") == expected


def test_the_command_reads_a_checkpoint(unbroken):
    assert saved_position(unbroken.folder, 6) == 6 * GLOBAL_BATCH


def test_the_saved_state_is_a_loaders_and_opens_without_shardeck(folder):
    train(1, f"{BLEND} {SAVING} --ckpt-format torch --exit-interval 2", folder)
    (file,) = folder.glob("saved/iter_0000002/*/*.pt")
    with zipfile.ZipFile(file) as archive:
        (pickled,) = (archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl"))
    assert b"shardeck." not in pickled
    (loader := loader_of(blend(folder))).seek(update=2)
    assert torch.load(file, weights_only=False)["args"].shardeck_state == loader.state_dict()


@pytest.mark.parametrize(
    ("name", "flags", "data"), [("flags", BLEND, None), ("unseeded", "--seed 7", unseeded)]
)
def test_a_released_checkpoint_resumes(folder, name, flags, data):
    """The fixture is shardeck's part of that checkpoint, and what its run went on to read."""
    old = json.loads(
        (ROOT / f"tests/fixtures/checkpoints/megatron/09ac931/{name}.json").read_text()
    )
    flags += f" {SAVING} --ckpt-format torch --train-iters 4 --exit-interval 2"
    train(1, flags, folder, data=data)
    (file,) = folder.glob("saved/iter_0000002/*/*.pt")
    saved = torch.load(file, weights_only=False)
    saved["args"].shardeck_state = old["shardeck_state"]
    torch.save(saved, file)
    rows = train(1, flags, folder, data=data).rows("training")
    firsts = {str(step): sorted(row["tokens"][0] for row in own) for step, own in rows.items()}
    assert firsts == old["next_first_tokens"]


def saved_position(folder, iteration):
    return ask(f"plan --state {folder}/saved/iter_{iteration:07}")["saved_position"]


@pytest.mark.parametrize("flags", ["", "--ckpt-format torch", "--num-workers 2"])
def test_a_killed_run_resumes_on_one_process(unbroken, folder, flags):
    with job(2, f"{RUN} {flags}", folder, stall_at=6) as ranks:
        wait_until_stalled(ranks, folder)
    assert [rank.poll() for rank in ranks] == [-signal.SIGKILL] * 2
    assert Record(folder).rows("training") == between(1, 5, unbroken.rows("training"))

    resumed = train(1, f"{RUN} {flags} --micro-batch-size 4", folder)
    assert resumed.rows("training") == between(5, STEPS, unbroken.rows("training"))
    assert resumed.rows("evaluation") == between(9, 9, unbroken.rows("evaluation"))
    assert losses(resumed) == pytest.approx(between(5, STEPS, losses(unbroken)), rel=1e-4)


def losses(record):
    last_log = max(record.folder.glob("rank*.log")).read_text()
    logged = re.findall(r"iteration +(\d+)/.* lm loss: (\S+)", last_log)
    return {int(iteration): float(loss) for iteration, loss in logged}


def test_tensor_parallel_peers_get_equal_batches(unbroken, folder):
    flags = f"{RUN} --tensor-model-parallel-size 2"
    first, second = (record := train(2, f"{flags} --exit-interval 4", folder)).ranks
    assert first == second
    assert record.rows("training", slice(1)) == between(1, 4, unbroken.rows("training"))
    assert saved_position(folder, 4) == 4 * GLOBAL_BATCH
    assert "common state dict differs" not in logs(folder)
    assert train(2, RUN, folder).rows("training") == between(5, STEPS, unbroken.rows("training"))


@pytest.mark.parametrize(
    ("stages", "flags", "skipped"),
    [
        (3, "--num-layers 3 --iterations-to-skip 2 6", {2, 6}),
        # Megatron itself fails to skip an iteration under virtual stages.
        (2, "--num-layers 4 --num-layers-per-virtual-pipeline-stage 1", set()),
    ],
    ids=["with a middle stage", "virtual"],
)
def test_a_pipelines_inputs_meet_their_labels(unbroken, folder, stages, flags, skipped):
    flags = f"{RUN} {flags} --pipeline-model-parallel-size {stages}"
    for steps in [{1, 2, 3, 4} - skipped, {5, 6, 7, 8} - skipped]:
        record = train(stages, f"{flags} --exit-interval 4", folder)
        expected = {step: unbroken.rows("training")[step] for step in steps}
        first, last = record.ranks[0]["training"], record.ranks[-1]["training"]
        joined = {
            step: in_order(a | b for a, b in zip(first[step], last[step], strict=True))
            for step in first
        }
        assert joined == expected


def test_context_parallel_peers_share_each_sequence(unbroken, folder):
    flags = f"{RUN} --context-parallel-size 2 --no-create-attention-mask-in-dataloader"
    quarter, rows = SEQ_LEN // 4, {}  # Megatron gives the first rank both ends.

    def joined(ends, middle):
        return {key: ends[key][:quarter] + middle[key] + ends[key][quarter:] for key in ends}

    for _ in range(2):
        record = train(2, f"{flags} --exit-interval 4", folder)
        outer, inner = (rank["training"] for rank in record.ranks)
        rows |= {step: in_order(map(joined, outer[step], inner[step])) for step in outer}
    assert rows == unbroken.rows("training")
    assert saved_position(folder, STEPS) == STEPS * GLOBAL_BATCH


def test_context_parallel_peers_share_each_document_of_a_masked_row(folder):
    flags = f"{BLEND} --context-parallel-size 2 --dataloader-inter-document-masking"
    record = train(2, f"{flags} --train-iters 1", folder)
    got = []
    for ends, middle in zip(*(rank["training"][1] for rank in record.ranks), strict=True):
        # Attention takes each document as padded, and cut in four.
        lengths, halves = np.diff(ends["cu_seqlens"]), np.array(ends["cu_seqlens_padded"]) // 2
        row = {key: [] for key in ("tokens", "labels", "loss_mask", "position_ids")}
        for length, start, stop in zip(lengths, halves, halves[1:], strict=False):
            turn = (start + stop) // 2
            padded = {
                key: ends[key][start:turn] + middle[key][start:stop] + ends[key][turn:stop]
                for key in row
            }
            assert padded["position_ids"][:length] == list(range(length))
            assert not any(padded["loss_mask"][length:])
            for key, column in row.items():
                column += padded[key][:length]
        got += rows_of({key: np.reshape(each, (2, -1)) for key, each in row.items()})
    assert in_order(got) == scheduled(blend(folder, isolate_documents="positions"), steps=1)[1]


RAMP = f'--step-batch-size-schedule "0:4 {10 * SEQ_LEN}:8 {28 * SEQ_LEN}:12" --train-iters {STEPS}'
SIZES = [(0, 4), (3, 8), (5, 12)]


def test_a_batch_ramp_with_skipped_iterations(folder):
    flags = f"{BLEND} --iterations-to-skip 2 6 {STEPS}"
    expected = scheduled(blend(folder), SIZES)
    del expected[2], expected[6], expected[STEPS]
    assert train(2, flags, folder, length=RAMP).rows("training") == expected


def test_a_ramp_goes_on_after_each_change_of_size(folder):
    """Given --save, Megatron ends a launch where the size changes."""
    flags, rows = f"{BLEND} {SAVING} --save-interval 100", {}
    for ranks, last in [(1, 3), (2, 5), (2, STEPS)]:
        rows |= train(ranks, flags, folder, length=RAMP).rows("training")
        assert max(rows) == last
    assert rows == scheduled(blend(folder), SIZES)


def test_a_run_that_is_counted_in_samples(unbroken, folder):
    record = train(
        1, BLEND, folder, length=f"--global-batch-size {GLOBAL_BATCH} --train-samples 30"
    )
    assert record.rows("training") == between(1, 3, unbroken.rows("training"))


@pytest.fixture
def stopped(unbroken, tmp_path):
    """The unbroken run's folder, as it was after four iterations."""
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    (folder / "saved/latest_checkpointed_iteration.txt").write_text("4")
    shutil.copy(
        folder / "saved/iter_0000004/train_state.pt", folder / "saved/latest_train_state.pt"
    )
    return folder


def test_a_resume_may_change_the_batch_size_and_the_length(stopped):
    length = "--global-batch-size 6 --train-iters 10 --override-opt-param-scheduler"
    expected = scheduled(blend(stopped), [(0, GLOBAL_BATCH), (4, 6)], 10)
    for first, last in [(5, 6), (7, 10)]:
        record = train(1, f"{BLEND} {SAVING} --exit-interval 6", stopped, length=length)
        assert record.rows("training") == between(first, last, expected)


def test_a_changed_blend_needs_remix(stopped):
    flags = f"{RUN} --data-path 1 math 1 web 0 code"
    assert "remix=True" in refusal(2, flags, stopped)
    saved = loader_of(blend(stopped))
    saved.seek(update=4)
    loader = loader_of(blend(stopped, weights={"math": 1, "web": 1, "code": 0}))
    loader.load_state_dict(saved.state_dict(), remix=True)
    expected = by_iteration(loader)
    remixed = train(2, f"{flags} --remix --exit-interval 6", stopped)
    assert remixed.rows("training") == between(5, 6, expected)
    assert train(1, flags, stopped).rows("training") == between(7, 8, expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path 3 ./web 1 ./code --split 90,5,5", "cannot tell whether they"),
        ("--data-path 3 web 1 math", "cannot tell whether they"),
        ("--data-path 3 web 0 code 1 both.corpus", "same tokens, so the new one"),
    ],
)
def test_a_new_path_that_may_repeat_tokens_must_be_adopted(stopped, flags, message):
    shardeck.Corpus([stopped / "code", stopped / "math"]).save(stopped / "both.corpus")
    assert message in refusal(1, f"{RUN} {flags} --remix", stopped)
    assert train(1, f"{RUN} {flags} --remix --adopt", stopped).rows("training")


def test_a_function_may_take_over_from_the_flags(unbroken, stopped):
    record = train(1, SAVING, stopped, data=the_same_blend)
    assert record.rows("training") == between(5, STEPS, unbroken.rows("training"))


def the_same_blend(seq_len):
    return blend(Path())


def test_the_command_knows_which_iterations_were_skipped(unbroken, stopped):
    train(1, f"{RUN} --iterations-to-skip 2 5 8 900 --exit-interval 6", stopped)
    record = train(1, f"{RUN} --iterations-to-skip 7", stopped)
    assert record.rows("training") == between(8, 8, unbroken.rows("training"))
    samples = ask(f"step 0-7 --state {stopped}/saved/iter_0000008")["samples"]
    assert {each["update"] + 1 for each in samples if each["status"] == "skipped"} == {5, 7}


@pytest.mark.parametrize("flags", ["", "--remix"])
def test_a_changed_corpus_is_refused(stopped, flags):
    write(stopped, "code", 151)
    assert "state belongs to other data" in refusal(2, f"{RUN} {flags}", stopped)


@pytest.mark.parametrize("flags", ["--split 70,20,10", "--seed 1", "--seq-length 8"])
def test_another_order_is_refused(stopped, flags):
    assert "state belongs to" in refusal(1, f"{RUN} {flags}", stopped)


def test_the_files_may_move_to_a_bucket(unbroken, stopped, store, tmp_path, monkeypatch):
    (moved := tmp_path / "moved").mkdir()
    bucket = store.bucket(write_all(moved))
    paths = f"--data-path 3 {bucket.url('web')} 1 {bucket.url('code')}"
    flags = f"{RUN} {paths} --object-storage-cache-path cache"
    # The environment's keys are wrong, so the second rank needs the options' secret too.
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy-key")
    record = train(2, flags, stopped, storage_options=store.storage_options)
    assert record.rows("training") == between(5, STEPS, unbroken.rows("training"))
    assert any((stopped / "cache").iterdir())


def test_megatron_may_set_the_iteration(unbroken, stopped):
    record = train(1, f"{BLEND} --load saved --override-ckpt-iteration 2", stopped)
    assert record.rows("training") == between(3, STEPS, unbroken.rows("training"))


def test_a_forward_step_that_draws_twice_is_stopped(folder):
    with job(1, BLEND, folder, draws_twice=True) as ranks:
        assert not wait(ranks)
    assert "is in iteration 1 after 0 samples, but the next batch belongs to iteration 2" in logs(
        folder
    )


def seeded_by_rank(seq_len):
    return shardeck.DistributedSampler(sequences("web"), seed=int(os.environ["RANK"]))


def test_ranks_with_different_seeds_are_stopped(folder):
    with job(2, "", folder, data=seeded_by_rank) as ranks:
        assert not wait(ranks)
    assert "ranks disagree on" in logs(folder)


def test_finetuning_starts_the_data_again(unbroken, stopped):
    record = train(1, f"{BLEND} --load saved --finetune", stopped)
    assert record.rows("training") == unbroken.rows("training")


def test_a_checkpoint_of_megatrons_loader_must_be_adopted(unbroken, folder):
    train(1, f"{RUN} --exit-interval 4", folder, has_own_loader=True)
    message = refusal(2, RUN, folder)
    assert "another loader chose its samples" in message
    assert "DatasetProvider(adopt=True)" in message
    adopted = train(2, f"{RUN} --adopt --exit-interval 6", folder)
    assert adopted.rows("training") == between(5, 6, unbroken.rows("training"))
    assert train(1, RUN, folder).rows("training") == between(7, 8, unbroken.rows("training"))


def test_a_changed_count_of_samples_must_be_adopted(stopped):
    flags = f"{BLEND} {SAVING}"
    file = stopped / "saved/iter_0000004/train_state.pt"
    torch.save(torch.load(file) | {"consumed_train_samples": torch.tensor(48)}, file)
    message = refusal(1, flags, stopped)
    assert "puts iteration 4 at 32 samples" in message
    assert "consumed_train_samples of 48" in message
    later = scheduled(blend(stopped), steps=STEPS + 2)
    adopted = train(1, f"{flags} --adopt", stopped)
    assert adopted.rows("training") == {step: later[step + 2] for step in range(5, STEPS + 1)}
