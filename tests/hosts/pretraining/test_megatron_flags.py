"""Under Megatron's real `pretrain`, each data flag is honoured, or refused by name."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.processes import logs, wait

import shardeck
from hosts.pretraining.megatron_data import (
    BLEND,
    blend,
    rows_of,
    scheduled,
    sequences,
    unseeded,
    write,
    write_all,
)
from hosts.pretraining.megatron_jobs import END, SEED, SEQ_LEN, job, refusal, train
from hosts.pretraining.records import in_order

pytestmark = pytest.mark.slow

SHORT = "--global-batch-size 8 --train-iters 2"


@pytest.fixture
def folder(tmp_path):
    return write_all(tmp_path)


def rows(flags, folder, ranks=1, **options):
    return train(ranks, flags, folder, length=SHORT, **options).rows("training")


def every_row(dataset):
    return [row for batch in shardeck.DataLoader(dataset, 8) for row in rows_of(batch)]


@pytest.mark.parametrize(
    "flags",
    [
        "--data-args-path blend.txt --split 80,10,10",
        "--data-path 2 web 1 code 1 web --split 8,1,1",
        f"{BLEND} --no-mmap-bin-files --num-dataset-builder-threads 2",
        f"{BLEND} --dataloader-type external --num-workers 1",
    ],
)
def test_ways_to_name_one_blend(folder, flags):
    (folder / "blend.txt").write_text("0.75 web\n0.25 code\n")
    assert rows(flags, folder) == scheduled(blend(folder), steps=2)


def test_without_weights_the_blend_follows_the_sizes(folder):
    write(folder, "code", 30)
    sizes = {name: len(sequences(folder / name, 0)) for name in ("web", "code")}
    expected = scheduled(blend(folder, weights=sizes), steps=2)
    assert rows("--data-path web code --split 80,10,10", folder) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--train-data-path 3 web 1 code --valid-data-path math",
        "--per-split-data-args-path all.json",
    ],
)
def test_paths_for_each_split(folder, flags):
    (folder / "all.json").write_text('{"train": "3 web 1 code", "valid": "math", "test": "math"}')
    record = train(1, f"{flags} --eval-iters 1", folder, length=SHORT)
    assert record.rows("training") == scheduled(blend(folder, None), steps=2)
    (held_out,) = scheduled(blend(folder, None, {"math": 1}, shuffle=False), steps=1).values()
    times = 2 if "json" in flags else 1  # The file names test data too.
    assert record.rows("evaluation") == {3: in_order(held_out * times)}


def test_the_seed_chooses_the_order(folder):
    sources = {name: sequences(folder / name, 0, seed=7) for name in ("web", "code")}
    expected = scheduled(shardeck.MixtureSampler(sources, [3, 1], seed=7), steps=2)
    assert rows(f"{BLEND} --seed 7", folder) == expected


def seeded_0(seq_len):
    sources = {name: sequences(name, 0) for name in ("web", "code")}
    return shardeck.MixtureSampler(sources, [3, 1], seed=0)


@pytest.mark.parametrize(("data", "seed"), [(unseeded, 7), (seeded_0, 0)])
def test_a_sampler_follows_the_seed_unless_it_has_its_own(folder, data, seed):
    sources = {name: sequences(folder / name, 0) for name in ("web", "code")}
    expected = scheduled(shardeck.MixtureSampler(sources, [3, 1], seed=seed), steps=2)
    assert rows("--seed 7", folder, data=data) == expected


def test_full_validation_scores_each_sequence_once(folder):
    flags = "--train-data-path web --valid-data-path code math"
    flags += " --full-validation --multiple-validation-sets --eval-interval 1"
    scored = train(2, flags, folder, length=SHORT).rows("evaluation")[2]
    sets = [every_row(sequences(folder / name, shuffle=False)) for name in ("code", "math")]
    assert len(scored) > sum(map(len, sets))
    assert [row for row in scored if any(row["loss_mask"])] == in_order(sets[0] + sets[1])


def test_evaluation_alone_needs_no_training_data(folder):
    flags = "--valid-data-path math --skip-train --eval-iters 1"
    expected = scheduled(blend(folder, None, {"math": 1}, shuffle=False), steps=1)
    assert train(1, flags, folder).rows("evaluation") == expected


def test_resets_reach_the_model_and_its_tensor_parallel_peer(folder):
    flags = f"{BLEND} --reset-position-ids --reset-attention-mask --eod-mask-loss"
    record = train(2, f"{flags} --tensor-model-parallel-size 2", folder, length=SHORT)
    assert record.ranks[0] == record.ranks[1]
    got = record.rows("training", slice(1))
    for row in itertools.chain(*got.values()):
        document = np.cumsum(np.equal(row["position_ids"], 0))
        assert row.pop("attention_mask") == [(~np.tril(document[:, None] == document)).tolist()]
    expected = scheduled(blend(folder, isolate_documents=True), steps=2)
    assert {step: in_order(each) for step, each in got.items()} == expected


@pytest.mark.parametrize(("ranks", "flags"), [(1, ""), (2, "--tensor-model-parallel-size 2")])
def test_documents_boundaries_reach_the_model(folder, ranks, flags):
    flags += f" {BLEND} --dataloader-inter-document-masking --iterations-to-skip 1"
    record = train(ranks, flags, folder, length=SHORT)
    assert record.ranks[0] == record.ranks[-1]
    got = []
    for joined in record.ranks[0]["training"][2]:  # Megatron makes one row of a micro-batch.
        starts = np.flatnonzero(np.equal(joined["position_ids"], 0))
        assert joined.pop("cu_seqlens") == [*starts, 2 * SEQ_LEN]
        got += rows_of({key: np.reshape(each, (2, -1)) for key, each in joined.items()})
    assert in_order(got) == scheduled(blend(folder, isolate_documents="positions"), steps=2)[2]


def test_a_file_with_no_index_is_divided_at_the_tokenizers_end_token(folder):
    np.save(folder / "flat.npy", np.tile(np.array([1, 2, 3, END], np.uint16), 100))
    got = rows("--train-data-path flat.npy --dataloader-inter-document-masking", folder)
    assert {int(np.diff(row["cu_seqlens"]).max()) for row in got[1]} == {4}


def test_a_held_out_part_that_is_too_short_is_left_out(folder):
    write(folder, "code", 10)
    record = train(1, f"{BLEND} --eval-iters 1", folder, "of ['code'] is shorter", length=SHORT)
    assert {t for row in record.rows("evaluation")[3] for t in row["tokens"]} <= {END, *range(1400)}


def test_a_held_out_path_that_is_too_short_is_refused(folder):
    write(folder, "code", 1)
    flags = "--train-data-path web --valid-data-path math code --eval-iters 1"
    assert "the validation part of ['code'] is shorter" in refusal(1, flags, folder)


def test_the_documents_may_keep_their_order(folder):
    expected = scheduled(blend(folder, shuffle="cuts"), steps=2)
    assert rows(BLEND, folder, shuffle="cuts") == expected


def test_the_test_data_may_be_too_short_for_any_sequence(folder):
    warning = "the test part of ['web'] is shorter"
    record = train(1, "--data-path web --eval-iters 1", folder, warning, length=SHORT)
    assert len(record.rows("evaluation")[3]) == 8


def own_data(seq_len, **options):
    held_out = shardeck.Sequences(
        shardeck.Corpus("math"), seq_len, isolate_documents=False, style="megatron"
    )
    return blend(Path(), **options), held_out, None


def bare_corpus(_):
    return shardeck.Corpus("web")


def at_epoch(_):
    mix = blend(Path())
    mix.set_epoch(1)
    return mix


def loaded(_):
    mix = blend(Path())
    mix.load_state_dict(mix.state_dict() | {"position": 8})
    return mix


def used_twice(_):
    mix = blend(Path())
    return mix, mix, None


def test_a_function_gives_the_data(folder):
    data = partial(own_data, shuffle="cuts")
    record = train(2, "--eval-iters 1", folder, length=SHORT, data=data)
    assert record.rows("training") == scheduled(blend(folder, shuffle="cuts"), steps=2)
    order = shardeck.DistributedSampler(held_out := sequences(folder / "math", seed=0), seed=SEED)
    first = next(iter(shardeck.DataLoader(held_out, 8, sampler=order)))
    assert record.rows("evaluation") == {3: rows_of(first)}


REFUSED_TOGETHER = [
    "--dataloader-defer-npy-index-mmap",
    "--mid-level-dataset-surplus 0.5",
    "--no-data-sharding",
    "--dataloader-type cyclic",
    "--rampup-batch-size 2 2 8",
    "--reset-attention-mask",
    "--full-validation",
]


def test_all_refused_flags_are_named_at_once(folder):
    flags = f"{BLEND} {' '.join(REFUSED_TOGETHER)} --no-create-attention-mask-in-dataloader"
    message = refusal(2, f"{flags} --data-cache-path cache --micro-batch-size 1", folder)
    for flag in REFUSED_TOGETHER:
        assert f"shardeck cannot honour {flag.split()[0]}" in message


REFUSALS = {
    "honour --phase-transition-iterations": {
        "flags": f"{BLEND} --phase-transition-iterations 4",
        "length": "--global-batch-size 8 --train-samples 64",
    },
    "honour --sft": {"flags": f"{BLEND} --sft --no-create-attention-mask-in-dataloader"},
    "--train-full-dataset requires": {
        "flags": f"{BLEND} --train-full-dataset",
        "length": "--global-batch-size 8",
    },
    "honour --mock-data": {"flags": "--mock-data"},
    "honour --logits-load-dir": {"flags": f"{BLEND} --logits-load-dir logits"},
    "honour --fim-data": {"flags": f"{BLEND} --fim-data"},
    "honour --dataloader-fast-cache-load": {
        "flags": "--train-data-path web --dataloader-fast-cache-load --data-cache-path cache"
    },
    "honour --per-dataset-sequences-path": {
        "flags": f"{BLEND} --per-dataset-sequences-path n.json"
    },
    "honour --data-path": {"flags": BLEND, "data": own_data},
    "honour --no-mmap-bin-files": {"flags": "--no-mmap-bin-files", "data": own_data},
    "there is no data": {"flags": ""},
    "there is no validation data": {"flags": "--train-data-path web --eval-iters 1"},
    "cannot score test data": {"flags": f"{BLEND} --full-validation --multiple-validation-sets"},
    "training part of ['web'] is shorter": {"flags": "--data-path web --split 1,999,0"},
    "no such file": {"flags": "--train-data-path web absent", "world_size": 2},
    'give Sequences style="megatron"': {"flags": "", "data": partial(own_data, style="plain")},
    "the items have cu_seqlens": {"flags": "", "data": partial(own_data, varlen=True)},
    "--seq-length is 8, but": {"flags": "--seq-length 8", "data": own_data},
    "with isolate_documents=False": {
        "flags": "--dataloader-inter-document-masking",
        "data": own_data,
    },
    "must be a dataset, or a shardeck sampler": {"flags": "", "data": str},
    "the training data is a Corpus": {"flags": "", "data": bare_corpus},
    "set to an epoch": {"flags": "", "data": at_epoch},
    "the training data is a sampler that has been read, loaded": {"flags": "", "data": loaded},
    "the validation data is a sampler that has": {"flags": "--eval-iters 1", "data": used_twice},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(folder, message):
    (folder / "n.json").write_text('{"web": [150, 151], "code": [150, 151]}')
    assert message in refusal(folder=folder, **{"world_size": 1} | REFUSALS[message])


def test_full_validation_alone_fails_with_megatrons_own_loader_too(folder):
    flags = "--data-path web --split 8,2,0 --full-validation --micro-batch-size 1"
    with job(1, flags, folder, length=SHORT, has_own_loader=True) as ranks:
        assert not wait(ranks)
    assert "TypeError: 'int' object is not subscriptable" in logs(folder)
