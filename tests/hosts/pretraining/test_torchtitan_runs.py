"""torchtitan's real Trainer on CPU processes, with the example's config."""

import shutil
import signal

import pytest
import torch.distributed.checkpoint as dcp
from support.command import ask
from support.loopback import SECRET_ACCESS_KEY
from support.processes import ROOT, job, logs, python, run_job, wait

import shardeck
from hosts.pretraining import packed_data, titan_recipe
from hosts.pretraining.records import Record, between, in_order, wait_until_stalled

pytestmark = pytest.mark.slow

SEQ_LEN, GLOBAL_BATCH, STEPS = 64, 8, 8
SCRIPT = ["-m", "hosts.pretraining.titan_runs"]
OFFLINE = {"path": ROOT / "examples", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    python(ROOT / "examples/with_torchtitan.py", cwd=folder, **OFFLINE)
    return folder / "tokens"


@pytest.fixture
def folder(tmp_path, tokens):
    (tmp_path / "tokens").symlink_to(tokens)
    yield tmp_path
    shutil.rmtree(tmp_path / "outputs", ignore_errors=True)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tokens):
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "tokens").symlink_to(tokens)
    return Record(train("data_parallel", 2, folder, STEPS))


def train(config, ranks, folder, steps):
    for earlier in folder.glob("rank*"):
        earlier.unlink()
    run_job(ranks, [*SCRIPT, config], folder, STEPS=str(steps), **OFFLINE)
    assert not any("shardeck: " in log.read_text() for log in folder.glob("rank*.log"))
    return folder


def scheduled(tokens, part, steps, rows=None, balance=False, **ranks):
    """The same blend, from shardeck's own classes."""
    weights = {"asyncio": 3, "email": 1}
    corpora = {name: shardeck.Corpus(tokens / name).split("95,5")[part] for name in weights}
    sources = {name: shardeck.Sequences(corpus, SEQ_LEN) for name, corpus in corpora.items()}
    mix = shardeck.MixtureSampler(sources, weights, **ranks)
    batches = shardeck.ScheduledBatchSampler(mix, rows, GLOBAL_BATCH, steps, balance=balance)
    columns = (
        [batch[key].tolist() for key in ("input_ids", "targets", "position_ids")]
        for batch in shardeck.DataLoader(mix.concat(), batch_sampler=batches)
    )
    return {
        step: in_order(map(list, zip(*each, strict=True))) for step, each in enumerate(columns, 1)
    }


def saved_position(folder, step):
    held = {"dataloader": {"position": -1}}
    dcp.load(held, checkpoint_id=folder / f"outputs/checkpoint/step-{step}", no_dist=True)
    return held["dataloader"]["position"]


def test_each_update_is_that_of_a_scheduled_run(unbroken, tokens):
    assert unbroken.rows("training") == scheduled(tokens, 0, STEPS)
    losses = unbroken.logged("loss")
    assert losses[STEPS] < losses[1] - 1


def test_each_validation_scores_the_same_held_out_samples(unbroken, tokens):
    assert unbroken.rows("validation") == dict.fromkeys([1, 4, 8], scheduled(tokens, 1, 1)[1])


def test_no_credential_is_logged_or_saved(unbroken):
    for name in ("rank0.log", "outputs/config.json"):
        text = (unbroken.folder / name).read_text()
        assert "secret_access_key" in text
        assert SECRET_ACCESS_KEY not in text


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_killed_balanced_run_resumes_plain_on_one_process(unbroken, folder, tokens):
    settings = {"STEPS": str(STEPS), "STALL_AT": "6", **OFFLINE}
    with job(2, [*SCRIPT, "balanced"], folder, **settings) as ranks:
        wait_until_stalled(ranks, folder)
    assert [rank.returncode for rank in ranks] == [-signal.SIGKILL] * 2
    killed = Record(folder)
    assert killed.rows("training") == between(1, 5, unbroken.rows("training"))
    losses = between(1, 5, unbroken.logged("loss"))
    assert killed.logged("loss") == pytest.approx(losses, rel=1e-3)
    for rank, own in enumerate(killed.ranks):
        rows = [row for step in range(1, 6) for row in own["training"][step]]
        plain, balanced = (
            [row for (row,) in scheduled(tokens, 0, 5, 1, each, num_replicas=2, rank=rank).values()]
            for each in (False, True)
        )
        assert plain != rows == balanced
    flags = f"--state {folder}/outputs/checkpoint/step-4 -w 2 -b 1 --balance --corpora {tokens}"
    firsts = {}
    for span in ask(f"step 2 {flags}")["documents"]:
        token = shardeck.Corpus(span["file"])[span["row_in_file"]][span["start"]]
        firsts.setdefault((span["rank"], span["batch"]), token)
    assert list(firsts.values()) == [
        row[0][0] for own in killed.ranks for row in own["training"][3]
    ]

    resumed = Record(train("data_parallel", 1, folder, STEPS))
    assert resumed.rows("training") == between(5, STEPS, unbroken.rows("training"))
    assert resumed.rows("validation") == between(8, 8, unbroken.rows("validation"))
    for kind, first in [("loss", 5), ("validation loss", 8)]:
        expected = between(first, STEPS, unbroken.logged(kind))
        assert resumed.logged(kind) == pytest.approx(expected, rel=1e-3)
    assert saved_position(folder, STEPS) == STEPS * GLOBAL_BATCH


def test_a_blend_of_packed_and_concatenated_sources_resumes_on_one_process(folder):
    rows = packed_data.expected(packed_data.write(folder, SEQ_LEN), SEQ_LEN, GLOBAL_BATCH, 4)
    expected = {step: in_order(each) for step, each in rows.items()}
    with job(2, [*SCRIPT, "packed"], folder, STEPS="4", STALL_AT="4", **OFFLINE) as ranks:
        wait_until_stalled(ranks, folder)
    assert [rank.returncode for rank in ranks] == [-signal.SIGKILL] * 2
    killed = Record(folder)
    assert killed.rows("training") == between(1, 3, expected)

    resumed = Record(train("packed", 1, folder, 4))
    assert resumed.rows("training") == between(3, 4, expected)
    assert resumed.logged("loss")[3] == pytest.approx(killed.logged("loss")[3], rel=1e-3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["tensor", "pipeline", "context"])
def test_model_parallel_peers_get_equal_batches(kind, folder, tokens):
    record = Record(train(f"{kind}_parallel", 2, folder, 2))
    first, second = record.ranks
    assert first["training"] == second["training"]
    assert first["validation"][1]
    assert first["validation"] == second["validation"]
    assert record.rows("training", slice(1)) == scheduled(tokens, 0, 2)
    assert saved_position(folder, 2) == 2 * GLOBAL_BATCH


def test_a_recipe_resumes_and_goes_on_into_its_next_stage_on_other_ranks(folder, monkeypatch):
    monkeypatch.chdir(folder)
    titan_recipe.write()
    recipe = shardeck.Recipe("recipe.yaml")
    expected = {step: in_order(rows) for step, rows in titan_recipe.updates(recipe).items()}
    first = Record(train("stage stage_from_its_middle", 1, folder, 2))
    assert first.rows("training") == {1: expected[1], 2: in_order(expected[2] * 2)}
    second = Record(train("stage", 2, folder, 5))
    assert second.rows("training") == between(3, 5, expected)
    for stage, record in zip(recipe.stages(), (first, second), strict=True):
        held_out = [titan_recipe.rows_of(each) for each in stage.validation(1).values()]
        scored = record.rows("validation")[stage.updates.start + 1]
        assert all(any(row in part for part in held_out) for row in scored)
        assert all(any(row in part for row in scored) for part in held_out)


def test_a_checkpoint_of_torchtitans_loader_must_be_adopted(folder, tokens):
    train("with_its_own_loader", 1, folder, 2)
    with job(1, [*SCRIPT, "data_parallel"], folder, STEPS="4", **OFFLINE) as ranks:
        assert not wait(ranks)
    assert "ValueError: the checkpoint was made with another loader" in logs(folder)
    assert "set adopt=True" in logs(folder)

    ours = scheduled(tokens, 0, 2)
    assert Record(train("adopting", 1, folder, 4)).rows("training") == {3: ours[1], 4: ours[2]}
