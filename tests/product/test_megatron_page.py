"""The recipes in docs/megatron.md give the batch sizes and the run's length that Megatron does."""

import itertools
import random

import pytest
from support.pages import blocks_of
from support.processes import ROOT

PAGE = {}
for _, code in blocks_of(ROOT / "docs/megatron.md"):
    exec(code, PAGE)


def updates_of(size_after):
    """Each update's size and the samples before it, where the size depends on those."""
    taken = 0
    while True:
        yield (size := size_after(taken)), taken
        taken += size


def check_starts(schedule, updates):
    assert [schedule.samples_before(at) for at in range(len(updates))] == [s for _, s in updates]


def ramps():
    yield from [(8, 8, 10_000, 512), (4, 4, 8, 8), (32, 32, 5_859_375, 1536)]
    draw = random.Random(0)
    for _ in range(300):
        start, step = draw.randint(1, 9), draw.randint(1, 4)
        yield start, step, draw.randint(1, 500), start + step * draw.randint(1, 30)


@pytest.mark.slow
def test_a_ramp_is_megatrons():
    import support.megatron  # noqa: F401  (it makes megatron importable)
    from megatron.core import num_microbatches_calculator as calculators

    if not hasattr(calculators, "RampupBatchsizeNumMicroBatchesCalculator"):
        pytest.skip("this megatron-core no longer has --rampup-batch-size")
    for start, step, samples, final in ramps():
        theirs = calculators.RampupBatchsizeNumMicroBatchesCalculator(
            final, 1, 1, False, 1, start, step, samples
        )

        def size_after(taken, theirs=theirs):
            theirs.update(taken, consistency_check=False)
            return theirs.get_current_global_batch_size()

        schedule, end = PAGE["ramped"](start, step, samples, final), 2 * samples + 3 * final
        updates = list(itertools.takewhile(lambda u, end=end: u[1] <= end, updates_of(size_after)))
        check_starts(schedule, updates)
        for n in (samples // 2, samples, samples + 1, samples + final, end):
            # Megatron counts each update that starts within the ramp, and then whole ones.
            run = [at for size, at in updates if at <= min(n, samples) or at + size <= n]
            assert PAGE["ramped_updates"](schedule, n, samples) == len(run)


def test_steps_follow_the_last_threshold_that_was_reached():
    draw = random.Random(0)
    for _ in range(300):
        thresholds = [0, *sorted(draw.sample(range(1, 60), 5))]
        sizes = {samples: draw.randint(1, 20) for samples in thresholds}

        def size_after(taken, sizes=sizes):
            return sizes[max(samples for samples in sizes if samples <= taken)]

        in_tokens = [(7 * samples + draw.randrange(7), size) for samples, size in sizes.items()]
        schedule = PAGE["stepped"](in_tokens, 7)
        updates = list(itertools.islice(updates_of(size_after), 80))
        check_starts(schedule, updates)
        for n in range(1, 80):
            assert PAGE["stepped_updates"](schedule, n) == sum(at < n for _, at in updates)
