"""Loops that are left, saved and resumed under plain `prepare`."""

import json
from itertools import islice, product
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard
from support.ranks import assert_stream, steps_of, world
from support.streams import LENGTHS
from torch.utils.data import DataLoader as TorchLoader

from hosts.accelerate.parts import accelerator_with
from shardeck import DataLoader, DistributedSampler, Permutation, TokenBatchSampler
from shardeck._implicit.accelerate import loops
from shardeck.integrations.accelerate import prepare

SIZE = 54  # Even, since the dispatcher pads with rows of whichever batch it read first.
FIXTURES = Path(__file__).parents[2] / "fixtures" / "checkpoints" / "accelerate"


def ours(**options):
    return DataLoader(range(SIZE), 6, **{"shuffle": True} | options)


def torchs(**options):
    return TorchLoader(range(SIZE), 6, sampler=DistributedSampler(SIZE), **options)


def tokens():
    batches = TokenBatchSampler(DistributedSampler(LENGTHS), LENGTHS, 60)
    return DataLoader(range(len(LENGTHS)), batch_sampler=batches)


def start(make=ours, **configuration):
    accelerator = accelerator_with(**configuration)
    return accelerator, accelerator.prepare(make())


def rows(batches):
    return [batch.tolist() for batch in batches]


def save(accelerator, folder):
    dist.barrier()
    accelerator.save_state(folder)
    dist.barrier()


def assert_resumes(make, steps=(1, -1), **configuration):
    """From checkpoints after these batches of the second epoch."""
    accelerator, loader = start(make, **configuration)
    rows(loader)
    second, length = [], len(loader)
    for batch in loader:
        second.append(batch.tolist())
        save(accelerator, f"step{len(second)}")
    third = rows(loader)
    for step, skips in product(steps, (False, True)):
        done = range(1, length + 1)[step]
        accelerator, loader = start(make, **configuration)
        accelerator.load_state(f"step{done}")
        if skips and (done < length or not configuration.get("dispatch_batches")):
            rest = accelerator.skip_first_batches(loader, done)
            assert rows(rest) == second[done:], (make, done)
        elif done < length:
            assert rows(loader) == second[done:], (make, done)
        assert rows(loader) == third, (make, done, skips)


def check_a_resume_gives_the_unbroken_runs_batches():
    for make in (ours, torchs):
        assert_resumes(make, (0, 1, -2, -1))
        for option in ("split_batches", "dispatch_batches"):
            assert_resumes(make, **{option: True})
    assert_resumes(lambda: ours(shuffle=False))
    assert_resumes(lambda: torchs(drop_last=True))
    assert_resumes(torchs, data_seed=5)
    assert_resumes(lambda: ours(num_workers=1), [-2])
    assert_resumes(lambda: ours(num_workers=1), [1], dispatch_batches=True)


def check_a_resume_of_token_batches():
    if world() == 1:  # Otherwise ranks take different numbers of steps, and could not all save.
        assert_resumes(tokens, even_batches=False)


def check_a_resume_from_another_number_of_processes():
    accelerator, loader = start()
    state = ours().state_dict() | {"epoch": 1, "position": 7}
    folder = Path(f"other{dist.get_rank()}")
    folder.mkdir()
    (folder / "shardeck.json").write_text(json.dumps({"0": state}))
    accelerator.load_state(folder)
    with pytest.raises(ValueError, match="would skip unseen data: leave it out"):
        rows(accelerator.skip_first_batches(loader, 3))
    assert steps_of(loader)[0] == sorted(Permutation(SIZE, 0, 1)[7 : 7 + 6 * world()])


def check_a_loop_that_was_left_goes_on():
    for make, configuration in (
        (ours, {}),
        (torchs, {}),
        (ours, {"dispatch_batches": True}),
        (lambda: torchs(num_workers=1, persistent_workers=True), {}),
    ):
        _, loader = start(make, **configuration)
        whole = rows(loader) + rows(loader)
        _, loader = start(make, **configuration)
        assert next(iter(loader)).tolist() == whole[0]
        seen = rows(islice(loader, 2))
        while len(seen) < len(whole):
            seen += rows(islice(loader, 2))
        assert seen == whole


def check_a_line_that_keeps_asking_gets_each_batch():
    _, loader = start()
    whole = rows(loader) + rows(loader)
    _, loader = start()
    assert [next(iter(loader)).tolist() for _ in whole] == whole


def check_a_look_at_an_epochs_last_batch_loses_nothing():
    whole, (_, loader) = rows(start()[1]), start()
    rows(islice(loader, len(whole) - 1))
    next(iter(loader))
    assert rows(loader) == whole[-1:]


def check_an_unshuffled_loop_starts_over_and_is_not_saved():
    accelerator, loader = start(lambda: ours(shuffle=False))
    assert rows(islice(loader, 2)) == rows(islice(loader, 2))
    save(accelerator, "validated")
    accelerator, loader = start(lambda: DataLoader(range(6 * world()), 6))
    accelerator.load_state("validated")
    assert steps_of(loader) == [list(range(6 * world()))]


def check_a_rollback_inside_the_loop():
    accelerator, loader = start(lambda: DataLoader(range(SIZE), 2, shuffle=True))
    whole, seen = rows(loader), []
    loader.set_epoch(0)
    for step, batch in enumerate(loader, 1):
        seen.append(batch.tolist())
        if step in (2, 6):
            save(accelerator, f"spike{step}")
        if step == 4:
            accelerator.load_state("spike2")
    assert seen == whole[:4] + whole[2:]
    accelerator.load_state("spike6")
    for step, _ in enumerate(loader, 5):
        if step == len(whole):  # too late for this loop to go back
            accelerator.load_state("spike2")
    assert rows(loader) == whole[2:]
    assert_stream(steps_of(loader), list(Permutation(SIZE, 0, 1)), 2 * world())


def check_a_dispatcher_rolls_back_only_between_loops():
    accelerator, loader = start(lambda: DataLoader(range(SIZE), 2), dispatch_batches=True)
    for step, _ in enumerate(loader, 1):
        if step == 2:
            save(accelerator, "dispatched")
        if step == 3:
            break
    accelerator.load_state("dispatched")
    assert steps_of(loader)[0] == list(range(4 * world(), 6 * world()))
    if world() == 1:  # Otherwise the other processes would wait for the one that refuses.
        next(batches := iter(loader))
        accelerator.load_state("dispatched")
        with pytest.raises(ValueError, match="leave the loop first"):
            next(batches)


def check_other_data_is_refused_unless_it_is_prepared_after_the_load():
    accelerator, loader = start()
    rows(islice(loader, 2))
    save(accelerator, "first")
    other = DataLoader(range(6 * world()), 6, shuffle=True)
    with pytest.raises(ValueError, match=r"not this checkpoint's.*prepare it after load_state"):
        start(lambda: other)[0].load_state("first")
    accelerator = accelerator_with()
    accelerator.load_state("first")
    assert steps_of(accelerator.prepare(other)) == [list(range(6 * world()))]


def check_a_batch_sampler_of_ones_own_is_saved_only_between_epochs():
    class Doubled:
        def __init__(self):
            self.sampler = DistributedSampler(8)

        def __iter__(self):
            return ([index, index] for index in self.sampler)

    if world() == 1:  # Otherwise accelerate would shard it, which is refused.
        accelerator, loader = start(lambda: TorchLoader(range(8), batch_sampler=Doubled()))
        for _ in islice(batches := iter(loader), 1):
            with pytest.raises(ValueError, match="save between epochs"):
                accelerator.save_state("own")
        rows(batches)
        accelerator.save_state("own")
        accelerator, loader = start(lambda: TorchLoader(range(8), batch_sampler=Doubled()))
        accelerator.load_state("own")
        assert [batch[0] for batch in rows(loader)] == list(Permutation(8, 0, 1))


def check_each_releases_checkpoints_resume_under_seed_0():
    releases = sorted(path.parent for path in FIXTURES.glob("*/plain"))
    assert len(releases) == 3
    for release, way in product(releases, ("plain", "helper")):
        accelerator = accelerator_with(use_seedable_sampler=True, data_seed=5)
        accelerator.prepare_model(torch.nn.Linear(1, 1), evaluation_mode=True)
        loader = DataLoader(range(24), 6 // world(), shuffle=True)
        first = loader = (
            prepare(accelerator, loader) if way == "helper" else accelerator.prepare(loader)
        )
        accelerator.load_state(release / way)
        if way == "plain":  # It holds no position, so the script says where it was.
            loader.set_epoch(1)
            first = accelerator.skip_first_batches(loader, 1)
        rest = json.loads((release / way / "rest.json").read_text())
        assert steps_of(first) + steps_of(loader) == rest, (release, way)


def check_the_first_format_of_the_position_file_resumes_under_its_seed():
    folder, accelerator = FIXTURES / "position_v1", accelerator_with()
    accelerator.prepare_model(torch.nn.Linear(1, 1), evaluation_mode=True)
    loader = accelerator.prepare(DataLoader(range(24), 6 // world(), shuffle=True))
    accelerator.load_state(folder)
    assert loader.iteration == 1
    assert_stream(steps_of(loader), Permutation(24, 5, 1)[6:].tolist(), 6)
    assert_stream(steps_of(loader), list(Permutation(24, 5, 2)), 6)


def check_a_loader_that_cannot_be_counted_is_refused():
    ignored = property(lambda _: 0, lambda *_: None)
    loops._check_counting.cache_clear()
    with (
        patch.object(DataLoaderShard, "skip_batches", ignored, create=True),
        pytest.raises(RuntimeError, match="does not ask skip_batches"),
    ):
        rows(start()[1])
