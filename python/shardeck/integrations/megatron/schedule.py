"""Megatron's batch sizes as a `BatchSchedule`, in which update n is its iteration n + 1."""

from typing import Any

from megatron.core import num_microbatches_calculator as calculators

from shardeck._plans import BatchSchedule


def schedule_of(run: Any, past: BatchSchedule | None, update: int, samples: int) -> BatchSchedule:
    """The sizes that led to an update after so many samples, and the flags' sizes from there on."""
    if run.train.step_batch_size_schedule is None:
        thresholds = [(0, calculators.get_current_running_global_batch_size())]
    else:
        thresholds = calculators._GLOBAL_NUM_MICROBATCHES_CALCULATOR.schedule  # noqa: SLF001 (it has no accessor)
    if past is None or past.samples_before(update) != samples:
        past = BatchSchedule(list(_sizes_from(0, 0, thresholds).items()))
    if past.samples_before(update) != samples:  # only the totals are known
        size, larger = divmod(samples, update)
        past = BatchSchedule([(0, size), (update - larger, size + 1)])
    before = [(first, size) for first, size in past if first < update]
    return BatchSchedule([*before, *_sizes_from(update, samples, thresholds).items()])


def _sizes_from(update: int, samples: int, thresholds: list[tuple[int, int]]) -> dict[int, int]:
    """An update takes the size of the last threshold that the samples before it have reached."""
    sizes: dict[int, int] = {}
    for threshold, size in thresholds:
        if samples < threshold:
            updates = -((samples - threshold) // sizes[update])
            update, samples = update + updates, samples + updates * sizes[update]
        sizes[update] = size
    return sizes


def end_of_launch(run: Any, schedule: BatchSchedule, update: int, samples_in_step: int) -> int:
    """Where this launch must end. A later one, on more ranks, may take a size that it cannot."""
    unfit = (first for first, size in schedule if first > update and size % samples_in_step)
    return max(min([run.train.train_iters, *unfit]), update, 1)
