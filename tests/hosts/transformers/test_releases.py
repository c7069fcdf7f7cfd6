"""Checkpoints that each release's Trainer wrote still resume.

To add a release's, run `python -m hosts.transformers.test_releases NAME` in `tests`, with that
release installed.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import transformers

import shardeck
from hosts.transformers.parts import Echo, rows
from shardeck.integrations.transformers import Trainer

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures/checkpoints/transformers"
STEP = 7  # inside the second epoch
SAMPLERS = {
    "default": lambda: None,
    # These releases ran it under seed 0, whatever data_seed said.
    "unseeded": lambda: shardeck.MixtureSampler([15, 5], [1, 1], 20),
}


def trained(run, folder, resume=None):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "save_only_model": True}
    settings = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, save_steps=STEP, data_seed=3, **quiet
    )
    model = Echo()
    Trainer(model, settings, train_dataset=rows(20), train_sampler=SAMPLERS[run]()).train(resume)
    return model.trained


@pytest.mark.parametrize("run", SAMPLERS)
@pytest.mark.parametrize("release", ["8a5a49b", "77c3821", "09ac931"])
def test_a_releases_checkpoint_resumes(tmp_path, release, run):
    saved = FIXTURES / release / run
    rest = json.loads((saved / "rest.json").read_text())
    assert len(rest) == 15 - STEP
    assert trained(run, tmp_path, str(saved)) == rest


if __name__ == "__main__":
    for run in SAMPLERS:
        (saved := FIXTURES / sys.argv[1] / run).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as folder:
            (saved / "rest.json").write_text(json.dumps(trained(run, folder)[STEP:]) + "\n")
            for name in ("model.safetensors", "trainer_state.json"):
                shutil.copy(Path(folder, f"checkpoint-{STEP}", name), saved)
