"""A Trainer's checkpoint from three real processes, taken up by two, and theirs by one."""

import json
import sys
from pathlib import Path

import pytest
from support.processes import run_job
from support.streams import by_step, chunks, global_order

pytestmark = pytest.mark.slow

GLOBAL_BATCH, UPDATES = 12, 16


def test_the_number_of_processes_changes_twice(tmp_path):
    # An epoch of the mixture is 71 draws: five whole updates, and one of 11 that takes padding.
    epochs = [chunks(global_order("mixture", epoch), GLOBAL_BATCH) for epoch in range(3)]
    expected = [update for epoch in epochs for update in epoch]
    # (processes, accumulation, first update, end)
    for size, accumulation, first, end in ((3, 1, 0, 4), (2, 1, 4, 9), (1, 2, 9, UPDATES)):
        run_job(size, ["-m", __name__, accumulation, first, end], tmp_path)
        shares = [json.loads((tmp_path / f"seen{rank}.json").read_text()) for rank in range(size)]
        found = by_step(shares)
        assert len(found) == end - first
        for update, seen in enumerate(found, first):
            padding = list(seen)
            for index in expected[update]:
                padding.remove(index)
            assert len(padding) == -len(expected[update]) % size


def main(accumulation, first, end):
    import os

    from support.streams import SAMPLERS, SIZE, flatten

    from hosts.transformers.parts import Echo, arguments, rows
    from shardeck.integrations.transformers import Trainer

    settings = arguments(
        per_device_train_batch_size=GLOBAL_BATCH // int(os.environ["WORLD_SIZE"]) // accumulation,
        gradient_accumulation_steps=accumulation,
        max_steps=end,
        save_strategy="steps",
    )
    model = Echo()
    trainer = Trainer(
        model, settings, train_dataset=rows(SIZE), train_sampler=SAMPLERS["mixture"]()
    )
    trainer.train(f"run/checkpoint-{first}" if first else None)
    starts = range(0, len(model.trained), accumulation)
    updates = [flatten(model.trained[at : at + accumulation]) for at in starts]
    Path(f"seen{settings.process_index}.json").write_text(json.dumps(updates))
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
