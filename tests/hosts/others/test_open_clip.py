"""The script of docs/open-clip.md, under open_clip's own training program."""

import io
import json
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from support.pages import blocks_of
from support.processes import ROOT, run_job

from hosts.others.makers import LIBRARIES

pytestmark = pytest.mark.slow

(SCRIPT,) = (code for language, code in blocks_of(ROOT / "docs/open-clip.md") if language == "py")
TOWER = {"layers": 1, "width": 8}
MODEL = {
    "embed_dim": 8,
    "vision_cfg": TOWER | {"image_size": 16, "patch_size": 8, "head_width": 8},
    "text_cfg": TOWER | {"context_length": 8, "heads": 1},
}
# Three uneven shards for two ranks. The last 3 records of an epoch do not fill a global batch.
SHARDS, RECORDS, TRAINED = (range(30), range(30, 32), range(32, 43)), 43, 40
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def write_shard(path, numbers):
    with tarfile.open(path, "w") as tar:
        for number in numbers:
            pixels = np.random.default_rng(number).integers(256, size=(64, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(image := io.BytesIO(), "JPEG")
            for field, content in (("jpg", image.getvalue()), ("txt", b"picture %d" % number)):
                member = tarfile.TarInfo(f"{number:04}.{field}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert (LIBRARIES / "open_clip").exists(), "`make hosts` installs the libraries"
    folder = tmp_path_factory.mktemp("open_clip")
    for name in ("shards", "model"):
        (folder / name).mkdir()
    for number, shard in enumerate(SHARDS):
        write_shard(folder / f"shards/{number}.tar", shard)
    write_shard(folder / "valid.tar", range(100, 108))
    (folder / "model/open_clip_config.json").write_text(json.dumps({"model_cfg": MODEL}))
    (folder / "train.py").write_text(SCRIPT)
    rank = ["-m", f"{__package__}.open_clip_rank"]
    run_job(2, rank, folder, path=str(LIBRARIES), HF_HOME=str(folder), **OFFLINE)
    return folder


def epochs_of(folder, name):
    """For each epoch, the number and the image's checksum of each record, in the global order."""
    ranks = [json.loads(file.read_text()) for file in sorted(folder.glob(f"{name}?.json"))]
    return {
        int(epoch): [
            tuple(record)
            for step in zip(*(rank[epoch] for rank in ranks), strict=True)
            for share in step
            for record in share
        ]
        for epoch in ranks[0]
    }


def test_each_record_comes_once_an_epoch_in_a_new_order(folder):
    epochs = epochs_of(folder, "unbroken").values()
    orders = [tuple(number for number, _ in epoch) for epoch in epochs]
    assert [(len(order), len(set(order))) for order in orders] == [(TRAINED, TRAINED)] * 3
    assert len(set(orders)) == 3
    assert set().union(*orders) == set(range(RECORDS))
    assert len(set().union(*epochs)) > 2 * RECORDS  # The crops change too.


@pytest.mark.parametrize("name", ["resumed", "alone"])
def test_a_resume_goes_on_with_the_same_batches_and_crops(folder, name):
    unbroken = epochs_of(folder, "unbroken")
    assert epochs_of(folder, name) == {epoch: unbroken[epoch] for epoch in (1, 2)}


def test_a_resume_on_the_same_ranks_ends_with_the_same_weights(folder):
    unbroken, resumed = (
        torch.load(folder / f"logs/{name}/checkpoints/epoch_3.pt")
        for name in ("unbroken", "resumed")
    )
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], atol=0, rtol=0)
    assert resumed["samples_seen"] == unbroken["samples_seen"] == 3 * TRAINED


def test_open_clip_still_validates(folder):
    lines = (folder / "logs/unbroken/checkpoints/results.jsonl").read_text().splitlines()
    assert [json.loads(line)["num_samples"] for line in lines] == [8, 8, 8]


def test_the_script_is_short():
    assert len(list(filter(None, SCRIPT.splitlines()))) <= 15
